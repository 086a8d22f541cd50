"""A shallow convolution fused with a max pool or a depthwise convolution over its output.

Each row of a tile is a *strip*: `tactic.depth` final pixels, one below the other. Each position of the window
is a GEMM of its own, so the window is applied elementwise, in registers. Going down, a strip keeps the lines
that the next window shares. Neighbouring strips each recompute the columns that they share.
"""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Axis, Filter, Image, Output, Rows, Run, Tactic
from tensorgraft.backends.cuda.kernels.division import divide
from tensorgraft.backends.cuda.kernels.dp4a import dp4a, round_to_word
from tensorgraft.backends.cuda.kernels.gemm import load_weights, zeros
from tensorgraft.backends.cuda.kernels.numbers import fma, maximum, multiply_add, narrow, widen
from tensorgraft.backends.cuda.kernels.operands import line_to_operand, side_by_side
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    block_number,
    finish,
    load_vectors,
    permute_channels,
    places,
    store,
)


@triton.jit
def block_start(weights: Filter, tactic: Tactic, run: Run) -> tuple[tl.tensor, ...]:
    """This block's first strip and first channel."""
    across: tl.constexpr = (weights.channels + tactic.columns - 1) // tactic.columns
    return block_number(run) // across * tactic.rows, block_number(run) % across * tactic.columns


@triton.jit
def locate(strip: tl.tensor, down: Axis, across: Axis, tactic: Tactic) -> tuple[tl.tensor, ...]:
    """A strip's image, its first output row, and the top and the left of its first window."""
    band, column = divide(strip, across.steps, across.reciprocal)
    image, band = divide(band, (down.steps + tactic.depth - 1) // tactic.depth)
    # The last band moves up to end with the image, and writes some pixels a second time.
    line = tl.minimum(band * tactic.depth, down.steps - tactic.depth)
    if isinstance(down.steps, tl.tensor):
        line = tl.maximum(line, 0)
    row = (image * down.steps + line) * across.steps + column
    return image, row, line * down.stride - down.before, column * across.stride - across.before


@triton.jit
def step_exists(inside: tl.tensor, step: tl.tensor, down: Axis) -> tl.tensor:
    """An image of a free height may be lower than a strip."""
    return inside & (step < down.steps) if isinstance(down.steps, tl.tensor) else inside


@triton.jit
def within(position: tl.tensor, axis: Axis) -> tl.tensor:
    return tl.minimum(tl.maximum(position, 0), axis.extent - 1)


@triton.jit
def load_taps(
    x: Image, weights: Filter, start: tl.tensor, k: tl.tensor, count: tl.constexpr, tactic: Tactic
) -> tl.tuple:
    """Load the convolution's taps in `count` input lines, as A operands. `k` indexes a loaded line."""
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(count):
        parts = ()  # type: tuple[tl.tensor, ...]
        for first in tl.static_range(0, weights.span, k.shape[1]):
            at = x.pointer + (start + k) + (tap * x.across.extent * x.pitch + first)
            part = tl.load(at) if first + k.shape[1] <= x.width else tl.load(at, k < x.width - first, 0.0)
            parts += (line_to_operand(part, tactic),)
        taps += (side_by_side(parts, 0, len(parts)),)
    return taps


@triton.jit
def lowest(weights: Filter, tactic: Tactic) -> tl.tensor:
    total = zeros(weights, tactic.rows, tactic.columns)
    return tl.full(total.shape, -(2**31) if total.dtype == tl.int32 else float("-inf"), total.dtype)


@triton.jit
def raise_maxima(
    x: Image, weights: Filter, across: Axis, place: tl.tuple, top: tl.tensor, maxima: tl.tuple, tactic: Tactic
) -> tl.tuple:
    """Convolve at each column of the pool's window, and update the running maximum of each line."""
    filters, image_start, left, k = place
    for column in tl.range(across.size):
        # A column outside the image repeats its neighbour, which changes no maximum.
        pixel = top * x.down.stride * x.across.extent + within(left + column, across) * x.across.stride
        count: tl.constexpr = (len(maxima) - 1) * x.down.stride + x.down.size
        taps = load_taps(x, weights, image_start + pixel * x.pitch, k, count, tactic)
        raised = ()  # type: tuple[tl.tensor, ...]
        for line in tl.static_range(len(maxima)):
            patch = side_by_side(taps, line * x.down.stride, x.down.size)
            total = multiply_add(patch, filters, zeros(weights, tactic.rows, tactic.columns), False)
            raised += (maximum(maxima[line], total),)
        maxima = raised
    return maxima


@triton.jit
def conv_max_pool(
    x: Image, weights: Filter, length: tl.constexpr, hidden: Output, down: Axis, across: Axis, out: Output,
    converts: tl.constexpr, images: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """Convolution and a max pool of vertical stride 2. The pool is applied before the monotonic epilogue.

    `length` is that of a loaded line. `converts` says that the pool has an epilogue of its own.
    """
    images = images * run.batch
    first_strip, first_channel = block_start(weights, tactic, run)
    consecutive = first_channel + tl.arange(0, tactic.columns)
    channel = permute_channels(out, consecutive, tactic)[None, :]
    filters = load_weights(weights, permute_channels(out, consecutive, tactic), True, 0, weights.pitch)
    strip, k = places(x, length, tactic)
    image, _, top, left = locate(first_strip + strip, down, across, tactic)
    place = filters, tl.minimum(image, images - 1) * (x.down.extent * x.across.extent * x.pitch), left, k
    at_strip, at_channel = places(out, tactic.columns, tactic)
    at_image, at_row, _, _ = locate(first_strip + at_strip, down, across, tactic)
    await_inputs(run)

    carried = lowest(weights, tactic)
    if down.size == 3:
        carried = raise_maxima(x, weights, across, place, tl.maximum(top, 0), (carried,), tactic)[0]
    for step in tl.range(tactic.depth):
        line, maxima = top + (down.size - 2 + 2 * step), (carried, lowest(weights, tactic))
        if down.overhangs:  # the last window takes its last two lines from one higher, and so repeats a line
            line = tl.minimum(line, down.extent - 2)
        upper, lower = raise_maxima(x, weights, across, place, line, maxima, tactic)
        if down.size == 3:
            carried = lower
        result = maximum(upper, lower).to(tl.float32)
        result = finish(
            hidden, result, 0.0, load_vectors(hidden, consecutive, tactic), 0, channel, True, tactic
        )
        if converts:
            result = widen(narrow(result, x.pointer.dtype.element_ty, False))
            result = finish(
                out, result, 0.0, load_vectors(out, consecutive, tactic), 0, channel, True, tactic
            )
        store(
            out,
            result,
            at_row + step * across.steps,
            first_channel + at_channel,
            step_exists(at_image < images, step, down),
            tactic,
        )


@triton.jit
def expand_lines(
    x: Image, weights: Filter, hidden: Output, down: Axis, place: tl.tuple, first: tl.tensor,
    count: tl.constexpr, tactic: Tactic,
) -> tl.tuple:  # fmt: skip
    """The convolution's stored values in some lines under the window. In int8, each line is one word."""
    filters, vectors, starts, k, top, tile_top, columns_inside, outside = place
    patches = ()  # type: tuple[tl.tensor, ...]
    for line in tl.static_range(count):
        offset = within(top + first + line, down) * (x.down.stride * x.across.extent * x.pitch)
        for column in tl.static_range(len(starts)):
            taps = load_taps(x, weights, starts[column] + offset, k, x.down.size, tactic)
            patches += (side_by_side(taps, 0, x.down.size),)
    found = ()  # type: tuple[tl.tensor, ...]
    for line in tl.static_range(count):
        inside = tl.where((tile_top + first + line).to(tl.uint32) < down.extent, columns_inside, 0)
        values = ()  # type: tuple[tl.tensor, ...]
        for column in tl.static_range(len(starts)):
            total = zeros(weights, tactic.rows, tactic.columns)
            total = multiply_add(patches[line * len(starts) + column], filters, total, False)
            value = finish(hidden, total.to(tl.float32), 0.0, vectors, 0, 0, True, tactic)
            if filters.dtype != tl.int8:
                value = tl.where(
                    (inside >> 8 * column & 1) != 0, widen(narrow(value, filters.dtype, False)), 0.0
                )
            values += (value,)
        if filters.dtype == tl.int8:
            values = (round_to_word(values) & inside | outside & ~inside,)
        found += values
    return found


@triton.jit
def conv_depthwise(
    x: Image, weights: Filter, length: tl.constexpr, hidden: Output, down: Axis, across: Axis, out: Output,
    padding: tl.tensor, depthwise: Rows, images: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """Convolution and a 3x3 depthwise convolution.

    In INT8, `padding` and each line of the depthwise weights are packed as dp4a words.
    """
    images = images * run.batch
    first_strip, first_channel = block_start(weights, tactic, run)
    consecutive = first_channel + tl.arange(0, tactic.columns)
    channel = permute_channels(out, consecutive, tactic)
    filters = load_weights(weights, channel, channel[None, :] < weights.channels, 0, weights.pitch)
    outside = permute_channels(out, tl.load(padding + consecutive), tactic)[None, :]
    hidden_vectors = load_vectors(hidden, consecutive, tactic)

    strip, k = places(x, length, tactic)
    image, _, top, left = locate(first_strip + strip, down, across, tactic)
    _, _, tile_top, tile_left = locate(first_strip + tl.arange(0, tactic.rows)[:, None], down, across, tactic)
    image_start = tl.minimum(image, images - 1) * (x.down.extent * x.across.extent * x.pitch)
    starts = ()  # type: tuple[tl.tensor, ...]
    columns_inside = tl.zeros_like(tile_left)  # a byte of ones for each
    for column in tl.static_range(across.size):
        starts += (image_start + within(left + column, across) * (x.across.stride * x.pitch),)
        columns_inside |= tl.where((tile_left + column).to(tl.uint32) < across.extent, 255 << 8 * column, 0)
    place = filters, hidden_vectors, starts, k, top, tile_top, columns_inside, outside
    at_strip, at_channel = places(out, tactic.columns, tactic)
    at_image, at_row, _, _ = locate(first_strip + at_strip, down, across, tactic)
    at_channel += first_channel
    inside = (at_image < images) & (at_channel < out.width)
    await_inputs(run)

    shared: tl.constexpr = down.size - down.stride
    carried = expand_lines(x, weights, hidden, down, place, 0, shared, tactic)
    for step in tl.range(tactic.depth):
        first = step * down.stride + shared
        values = carried + expand_lines(x, weights, hidden, down, place, first, down.stride, tactic)
        total = zeros(weights, tactic.rows, tactic.columns)
        # Weights and vectors are loaded at each step: holding them would take too many registers.
        vectors = load_vectors(out, consecutive, tactic)
        for tap in tl.static_range(len(values)):
            factor = permute_channels(
                out, tl.load(depthwise.pointer + tap * depthwise.pitch + consecutive), tactic
            )[None, :]
            if filters.dtype == tl.int8:
                total = dp4a(values[tap], factor, total)
            else:
                total = fma(values[tap], widen(factor), total)
        result = finish(out, total.to(tl.float32), 0.0, vectors, 0, channel[None, :], True, tactic)
        store(out, result, at_row + step * across.steps, at_channel, step_exists(inside, step, down), tactic)
        carried = values[len(values) - len(carried) :]
