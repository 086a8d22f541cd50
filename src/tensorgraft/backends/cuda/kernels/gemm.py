"""The portable tensor-core kernels: convolution as an implicit GEMM, and batched GEMM."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import (
    BORDER_COPIES,
    Filter,
    Image,
    MatMulOperands,
    Output,
    Run,
    Tactic,
)
from tensorgraft.backends.cuda.kernels.division import divide, pixel_of
from tensorgraft.backends.cuda.kernels.numbers import multiply_add
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    await_rows,
    block_number,
    finish,
    load_side,
    load_vectors,
    permute_channels,
    places,
    store,
    write,
)
from tensorgraft.backends.cuda.kernels.windows import corner, front_of, reach, reach_plane

COPIES = tl.constexpr(BORDER_COPIES)


@triton.jit
def zeros(weights: Filter, rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    return tl.zeros((rows, columns), tl.int32 if weights.pointer.dtype.element_ty == tl.int8 else tl.float32)


@triton.jit
def load_weights(
    weights: Filter, channel: tl.tensor, real: tl.tensor, first: tl.tensor, depth: tl.constexpr
) -> tl.tensor:
    # Channels that are not real are masked, not clamped: many loads of one address queue up in the cache.
    k = first + tl.arange(0, depth)[:, None]
    mask = real if weights.pitch % depth == 0 else real & (k < weights.pitch)
    return tl.load(weights.pointer + (channel[None, :] * weights.pitch + k), mask, 0.0)


@triton.jit
def implicit_gemm(
    x: Image,
    weights: Filter,
    group: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    real: tl.tensor,
    tactic: Tactic,
) -> tl.tensor:
    """The main loop: the im2col rows of a tile of output pixels times the weights of some channels."""
    row = first_row + tl.arange(0, tactic.rows)[:, None]
    if x.direct:
        top, left, start = row, row, row * x.pitch
    else:
        image, line, column = pixel_of(row, x.down, x.across)
        if x.deep is not None:
            image, front = front_of(x.deep, image)
        top, left, start = corner(x, image, line, column)
    start += group * weights.span
    # A thread's rows lie a multiple of 16 apart, so it needs one address in the border for them all.
    copy = first_row // tactic.rows % (COPIES // 16) * 16 + tl.arange(0, tactic.rows)[:, None] % 16
    depth: tl.constexpr = (1 if x.deep is None else x.deep.size) * x.down.size * x.across.size * weights.span
    total = zeros(weights, tactic.rows, channel.shape[0])
    for step in range((depth + tactic.depth - 1) // tactic.depth):
        k = tl.arange(0, tactic.depth)[None, :]
        if weights.span % tactic.depth == 0:
            tap = step // (weights.span // tactic.depth)
            within = step % (weights.span // tactic.depth) * tactic.depth + k
        else:
            tap = (step * tactic.depth + k) // weights.span
            within = (step * tactic.depth + k) % weights.span
        if x.deep is not None:
            plane, in_volume, tap = reach_plane(x, x.deep, front, tap)
        offset, inside = reach(
            x, top, left, tap // x.across.size * x.down.dilation, tap % x.across.size * x.across.dilation
        )
        if x.deep is not None:
            offset, inside = offset + plane, inside & in_volume
        inside &= row < rows
        if depth % tactic.depth != 0:
            inside = inside & (step * tactic.depth + k < depth)
        at = x.pointer + (start + (offset + within))
        if weights.border is None:
            patch = tl.load(at, inside, 0.0)
        else:
            border = weights.border + ((copy * weights.groups + group) * weights.span + within)
            patch = tl.load(tl.where(inside, at, border))
        filters = load_weights(weights, channel, real, step * tactic.depth, tactic.depth)
        total = multiply_add(patch, filters, total, weights.tf32)
    return total.to(tl.float32)


@triton.jit
def output_rows(cells: tl.tuple, phase: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """The output row of each GEMM row, and whether it exists. Transposed convolutions scatter by phase."""
    exists = row < rows
    if len(cells) > 0:
        down, across = cells[len(cells) - 2], cells[len(cells) - 1]
        # The assignment made tensors of their sizes, and constants are cheaper to divide by.
        image, line, column = pixel_of(row, cells[len(cells) - 2], cells[len(cells) - 1])
        if len(cells) == 3:
            volume, step = divide(image, cells[0].steps, cells[0].reciprocal)
            z = step * cells[0].stride - cells[0].before + phase // (down.stride * across.stride)
            exists &= z.to(tl.uint32) < cells[0].extent
            image, phase = volume * cells[0].extent + z, phase % (down.stride * across.stride)
        y = line * down.stride - down.before + phase // across.stride
        x = column * across.stride - across.before + phase % across.stride
        exists &= (y.to(tl.uint32) < down.extent) & (x.to(tl.uint32) < across.extent)
        row = tl.where(exists, (image * down.extent + y) * across.extent + x, 0)
    return row, exists


@triton.jit
def convolution(
    x: Image, weights: Filter, out: Output, cells: tl.tuple, rows: tl.tensor, tactic: Tactic,
    run: Run,
) -> None:  # fmt: skip
    rows = rows * run.batch
    planar: tl.constexpr = cells[0].stride * cells[1].stride if len(cells) > 0 else 1
    phases: tl.constexpr = planar * cells[2].stride if len(cells) == 3 else planar
    width: tl.constexpr = out.width if weights.groups == 1 else weights.channels
    channels: tl.constexpr = weights.groups * weights.channels
    ragged: tl.constexpr = width % tactic.columns != 0
    across: tl.constexpr = (width + tactic.columns - 1) // tactic.columns
    block = block_number(run)
    group = block // across % weights.groups
    phase = block // (across * weights.groups) % phases
    first_row = block // (across * weights.groups * phases) * tactic.rows
    first_channel = group * width + block % across * tactic.columns
    consecutive = first_channel + tl.arange(0, tactic.columns)
    channel = permute_channels(out, consecutive, tactic)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row, inside = output_rows(cells, phase, first_row + at_row, rows)
    at_channel += first_channel

    early: tl.constexpr = tactic.preload and not out.epilogue.supplied
    if early:
        vectors = load_vectors(out, consecutive, tactic)
    rows = await_rows(out, rows, run)
    if out.packing is not None:
        if first_row >= rows:
            return
        inside &= at_row < rows
    side = load_side(out, at_row, at_channel, inside, ragged or weights.channels < width)
    real = (
        True if weights.channels % tactic.columns == 0 else channel[None, :] < (group + 1) * weights.channels
    )
    result = implicit_gemm(x, weights, group, first_row, rows, phase * channels + channel, real, tactic)
    if not early:
        vectors = load_vectors(out, consecutive, tactic)
    row, exists = output_rows(cells, phase, first_row + tl.arange(0, tactic.rows)[:, None], rows)
    tile = finish(out, result, side, vectors, row, channel[None, :], exists, tactic)
    if ragged:
        inside = inside & (at_channel < (group + 1) * width)
    store(out, tile, at_row, at_channel, inside, tactic)


@triton.jit
def matmul(x: MatMulOperands, out: Output, stack: tl.tensor, tactic: Tactic, run: Run) -> None:
    across = (out.width + tactic.columns - 1) // tactic.columns
    down = (x.height + tactic.rows - 1) // tactic.rows
    block = block_number(run)
    matrix = block // (across * down)
    line = block // across % down * tactic.rows + tl.arange(0, tactic.rows)[:, None]
    row, exists = matrix * x.height + line, line < x.height
    if x.period > 0:
        matrix %= x.period
    consecutive = block % across * tactic.columns + tl.arange(0, tactic.columns)
    channel = consecutive[None, :]
    total = tl.zeros((tactic.rows, tactic.columns), tl.float32)
    await_inputs(run)
    for first in range(0, x.depth, tactic.depth):
        k = first + tl.arange(0, tactic.depth)
        left = tl.load(
            x.left.pointer + (row * x.left.pitch + k[None, :]), exists & (k < x.left.width)[None, :], 0.0
        )
        if x.transposed:
            at = (matrix * out.channels + channel) * x.right.pitch + k[:, None]
            inside = (channel < out.channels) & (k < x.right.width)[:, None]
        else:
            at = (matrix * x.depth + k[:, None]) * x.right.pitch + channel
            inside = (channel < x.right.width) & (k < x.depth)[:, None]
        total = multiply_add(left, tl.load(x.right.pointer + at, inside, 0.0), total, x.tf32)
    write(out, total, load_vectors(out, consecutive, tactic), row, channel, exists, tactic)
