"""Sliding-window addressing, and the kernel for pools and depthwise convolutions."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Axis, Image, Output, Rows, Run, Tactic
from tensorgraft.backends.cuda.kernels.division import divide
from tensorgraft.backends.cuda.kernels.dp4a import dp4a, to_word
from tensorgraft.backends.cuda.kernels.numbers import maximum, multiply_each, widen
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, block_number, load_vector, write


@triton.jit
def corner(x: Image, image: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where the window of an output pixel starts: its top, its left, and that pixel's offset."""
    top = down * x.down.stride - x.down.before
    left = across * x.across.stride - x.across.before
    return top, left, ((image * x.down.extent + top) * x.across.extent + left) * x.pitch


@triton.jit
def front_of(deep: Axis, plane: tl.tensor) -> tuple[tl.tensor, ...]:
    """For a plane of a 3-D output, the input plane where its windows start: among all, and in its volume."""
    volume, step = divide(plane, deep.steps, deep.reciprocal)
    front = step * deep.stride - deep.before
    return volume * deep.extent + front, front


@triton.jit
def reach_plane(x: Image, deep: Axis, front: tl.tensor, tap: tl.tensor) -> tuple[tl.tensor, ...]:
    """For a tap of a 3-D window: its plane's offset, whether that is in the volume, and the tap in it."""
    behind = tap // (x.down.size * x.across.size) * deep.dilation
    inside = tl.full(front.shape, True, tl.int1)
    if deep.overhangs:
        inside &= (front + behind).to(tl.uint32) < deep.extent
    return behind * x.down.extent * x.across.extent * x.pitch, inside, tap % (x.down.size * x.across.size)


@triton.jit
def reach(
    x: Image, top: tl.tensor, left: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The offset of the pixel `down` and `across` from a window's corner, and whether it is in the image."""
    inside = tl.full(top.shape, True, tl.int1)
    if x.down.overhangs:
        inside &= (top + down).to(tl.uint32) < x.down.extent
    if x.across.overhangs:
        inside &= (left + across).to(tl.uint32) < x.across.extent
    return (down * x.across.extent + across) * x.pitch, inside


@triton.jit
def count_taps(axis: Axis, start: tl.tensor, with_padding: tl.constexpr) -> tl.tensor:
    if with_padding:
        first, end = 0, axis.extent + axis.after
    else:
        first, end = (tl.maximum(-start, 0) + axis.dilation - 1) // axis.dilation, axis.extent
    return tl.minimum((end - start + axis.dilation - 1) // axis.dilation, axis.size) - first


@triton.jit
def load_weight(weights: Rows, kind: tl.constexpr, channel: tl.tensor, tap: tl.tensor) -> tl.tensor:
    weight = tl.full(channel.shape, 1, tl.int8)
    if kind == "depthwise":
        weight = tl.load(weights.pointer + channel + tap * weights.pitch)
    return weight


@triton.jit
def load_tap(x: Image, place: tl.tuple, line: tl.constexpr, tap: tl.tensor) -> tl.tensor:
    top, left, start, channel, readable, outside, front = place
    if x.deep is not None:
        plane, within, tap = reach_plane(x, x.deep, front, tap)
        start, readable = start + plane, within & readable
    down = line * x.down.stride + tap // x.across.size * x.down.dilation
    offset, inside = reach(x, top, left, down, tap % x.across.size * x.across.dilation)
    return tl.load(x.pointer + (start + channel) + offset, inside & readable, outside)


@triton.jit
def add_tap(
    x: Image, weights: Rows, kind: tl.constexpr, place: tl.tuple, totals: tl.tuple, tap: tl.tensor
) -> tl.tuple:
    """Take one more tap into the totals of outputs that lie one below the other."""
    weight = load_weight(weights, kind, place[3], tap)
    updated = ()  # type: tuple[tl.tensor, ...]
    for line in tl.static_range(len(totals)):
        value = load_tap(x, place, line, tap)
        total = totals[line]
        if kind != "max":
            total = multiply_each(value, weight, total)
        elif value.dtype == tl.int8:  # the product is the quickest way to unpack bytes
            total = maximum(total, multiply_each(value, weight, tl.zeros_like(total)))
        else:
            total = maximum(total, value.to(tl.float32))
        updated += (total,)
    return updated


@triton.jit
def add_taps(
    x: Image, weights: Rows, kind: tl.constexpr, place: tl.tuple, totals: tl.tuple, first: tl.constexpr,
    count: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `add_tap`, for up to four int8 taps side by side. Outputs below one another share their words."""
    if count < 3:
        for tap in tl.static_range(first, first + count):
            totals = add_tap(x, weights, kind, place, totals, tap)
    else:
        factors = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(4):
            factors += (load_weight(weights, kind, place[3], first + i) if i < count else factors[0] * 0,)
        factor = to_word(factors)
        updated = ()  # type: tuple[tl.tensor, ...]
        for line in tl.static_range(len(totals)):
            values = ()  # type: tuple[tl.tensor, ...]
            for tap in tl.static_range(first, first + count):
                values += (load_tap(x, place, line, tap),)
            updated += (dp4a(to_word(values), factor, totals[line]),)
        totals = updated
    return totals


@triton.jit
def window(
    x: Image, padding: tl.tensor, weights: Rows, kind: tl.constexpr, count_padding: tl.constexpr, out: Output,
    images: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """`kind` is max, average or depthwise. `padding` holds each channel's stored value outside the image.

    Each row of a tile is a run of channels in `tactic.depth` pixels, one below the other. Their windows
    overlap, and the compiler loads what they share once. In 3-D, `images` counts the output's planes.
    """
    runs: tl.constexpr = (out.width + tactic.columns - 1) // tactic.columns
    taps: tl.constexpr = x.down.size * x.across.size * (1 if x.deep is None else x.deep.size)
    index = block_number(run) * tactic.rows + tl.arange(0, tactic.rows)[:, None]
    channel = index % runs * tactic.columns + tl.arange(0, tactic.columns)[None, :]
    band, across = divide(index // runs, x.across.steps, x.across.reciprocal)
    image, band = divide(band, (x.down.steps + tactic.depth - 1) // tactic.depth)
    down = band * tactic.depth
    exists = image < images * run.batch
    image = tl.minimum(image, images * run.batch - 1)
    plane, front = image, image
    if x.deep is not None:
        plane, front = front_of(x.deep, image)
    top, left, start = corner(x, plane, down, across)
    outside = tl.load(padding + channel)
    place = (
        top,
        left,
        start,
        channel,
        (channel < x.width) if runs * tactic.columns > x.width else True,
        outside,
        front,
    )
    await_inputs(run)

    if outside.dtype == tl.int8:
        empty = tl.full(channel.shape, -128 if kind == "max" else 0, tl.int32)
    else:
        empty = tl.full(channel.shape, float("-inf") if kind == "max" else 0.0, tl.float32)
    totals = ()  # type: tuple[tl.tensor, ...]
    for _ in tl.static_range(tactic.depth):
        totals += (empty,)
    if taps <= 49 and outside.dtype == tl.int8 and kind != "max":
        for first in tl.static_range(0, x.across.size, 4):
            for tap in tl.static_range(first, taps, x.across.size):
                totals = add_taps(x, weights, kind, place, totals, tap, min(x.across.size - first, 4))
    elif taps <= 49:
        for tap in tl.static_range(taps):
            totals = add_tap(x, weights, kind, place, totals, tap)
    else:
        for tap in range(taps):
            totals = add_tap(x, weights, kind, place, totals, tap)

    vectors = [load_vector(out, vector, channel) for vector in out.epilogue.vectors]
    for line in tl.static_range(tactic.depth):
        result = totals[line].to(tl.float32)
        if kind == "average":
            count = count_taps(x.down, top + line * x.down.stride, count_padding)
            count *= count_taps(x.across, left, count_padding)
            if x.deep is not None:
                count *= count_taps(x.deep, front, count_padding)
            result = (result - taps * widen(outside)) / count.to(tl.float32)
        row = (image * x.down.steps + down + line) * x.across.steps + across
        write(out, result, vectors, row, channel, exists & (down + line < x.down.steps), tactic)
