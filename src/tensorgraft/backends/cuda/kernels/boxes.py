"""Where the tiles of the TMA GEMM lie. For Gluon.

A convolution's row tile is a box of output pixels, which may span images. For each tap, one TMA load fetches
the box of input pixels under it, with zeros for padding, as the A operand of an implicit GEMM. A plain GEMM
is the case with no spatial axes. Each phase of a transposed convolution has column tiles of its own.

INT8 padding should hold the zero point. What that would add to a sum depends only on which taps fall outside,
so the accumulator starts from a row of a table.
"""

# Triton 3.6 cannot unpack into a tuple.
# ruff: noqa: RUF005

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from tensorgraft.backends.cuda.arguments import BoxAxis, GemmOperands, Tactic


@gluon.jit
def box_count(operands: GemmOperands, leading: gl.tensor) -> gl.tensor:
    """`leading` counts the images, or a plain GEMM's rows."""
    count = (leading + operands.leading - 1) // operands.leading
    for index in gl.static_range(len(operands.axes)):
        count *= operands.axes[index].count
    return count


@gluon.jit
def start_along(axis: BoxAxis, box: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, ...]:
    """The input coordinate of a box's first tap, its output coordinate, and what is left of both numbers."""
    offset = phase % axis.spread - axis.shift
    step = box % axis.count * axis.box + (offset < 0).to(gl.int32)
    return (
        step * axis.stride - axis.before,
        step * axis.spread + offset,
        box // axis.count,
        phase // axis.spread,
    )


@gluon.jit
def locate(operands: GemmOperands, box: gl.tensor, column: gl.tensor, tactic: Tactic) -> tuple[gl.tuple, ...]:
    """The TMA coordinates of a tile's first input and of its output, and its first row of weights."""
    phase, channel = column // operands.across, column % operands.across * tactic.columns
    weights = phase * operands.channels + channel
    first = channel * 0 if operands.group_width == 0 else channel // operands.group_width * operands.span
    source = (first,)  # type: gl.tuple
    target = (channel // 2 if operands.gated else channel,)  # type: gl.tuple
    for index in gl.static_range(len(operands.axes) - 1, -1, -1):
        read, written, box, phase = start_along(operands.axes[index], box, phase)
        source, target = (read,) + source, (written,) + target
    return (box * operands.leading,) + source, (box * operands.leading,) + target, weights


@gluon.jit
def at_step(
    operands: GemmOperands, source: gl.tuple, step: gl.tensor, tactic: Tactic
) -> tuple[gl.tuple, ...]:
    """The TMA coordinates of one K step's input, and its first column of weights."""
    tap, within = step // operands.chunks, step % operands.chunks * tactic.depth
    column = tap * operands.span + within
    at = (source[len(source) - 1] + within,)  # type: gl.tuple
    for index in gl.static_range(len(operands.axes) - 1, -1, -1):
        at = (source[index + 1] + tap % operands.axes[index].size * operands.axes[index].dilation,) + at
        tap //= operands.axes[index].size
    return (source[0],) + at, column


@gluon.jit
def border_case(axis: BoxAxis, first: gl.tensor) -> gl.tensor:
    """The numbers of taps before and after the input, as one index, for windows that start at `first`."""
    excess = first + (axis.size - 1) * axis.dilation - (axis.length - 1)
    before = (gl.maximum(-first, 0) + axis.dilation - 1) // axis.dilation
    after = (gl.maximum(excess, 0) + axis.dilation - 1) // axis.dilation
    return gl.minimum(before, axis.leading) * (axis.trailing + 1) + gl.minimum(after, axis.trailing)


@gluon.jit
def padding_sums(operands: GemmOperands, source: gl.tuple, first: gl.tensor, like: gl.tensor) -> gl.tensor:
    """What padding adds to an accumulator whose weights start at row `first`."""
    width: gl.constexpr = operands.border_pitch
    layout: gl.constexpr = like.type.layout
    lane = gl.arange(0, like.shape[0], gl.SliceLayout(1, layout))[:, None]
    row, pitch = lane * 0, 1
    for index in gl.static_range(len(operands.axes) - 1, -1, -1):
        start = source[index + 1] + lane % operands.axes[index].box * operands.axes[index].stride
        row += border_case(operands.axes[index], start) * pitch
        pitch *= (operands.axes[index].leading + 1) * (operands.axes[index].trailing + 1)
        lane //= operands.axes[index].box
    column = first + gl.arange(0, like.shape[1], gl.SliceLayout(0, layout))[None, :]
    return gl.load(operands.border + (row * width + column), row > 0, 0)


@gluon.jit
def output_rows(
    operands: GemmOperands, target: gl.tuple, lane: gl.tensor, leading: gl.tensor
) -> tuple[gl.tensor, ...]:
    """The output row that each of a tile's rows holds, and whether it exists."""
    row, pitch, exists = lane * 0, 1, lane < operands.pixels
    for index in gl.static_range(len(operands.axes) - 1, -1, -1):
        at = target[index + 1] + lane % operands.axes[index].box * operands.axes[index].spread
        exists &= at < operands.axes[index].extent
        row, pitch, lane = (
            row + at * pitch,
            pitch * operands.axes[index].extent,
            lane // operands.axes[index].box,
        )
    return row + (target[0] + lane) * pitch, exists & (target[0] + lane < leading)
