"""Kernels that work on each channel apart: pooling and depthwise convolution."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Axis, Image, Output, Rows, Tactic
from tensorgraft.backends.cuda.kernels.numbers import maximum, multiply_each, widen
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, block_places, write


@triton.jit
def corner(x: Image, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the window of each output row starts: its top, its left, and that pixel's offset."""
    top = row // x.across.steps % x.down.steps * x.down.stride - x.down.before
    left = row % x.across.steps * x.across.stride - x.across.before
    if x.direct:
        pixel = row
    else:
        pixel = (row // (x.down.steps * x.across.steps) * x.down.extent + top) * x.across.extent + left
    return top, left, pixel * x.pitch


@triton.jit
def reach(x: Image, top: tl.tensor, left: tl.tensor, tap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tap's offset from the corner, and whether it lies inside the image."""
    down = tap // x.across.size * x.down.dilation
    across = tap % x.across.size * x.across.dilation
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
def accumulate(total: tl.tensor, value: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    one = tl.full(value.shape, 1, tl.int8)
    if kind != "max":
        total = multiply_each(value, one, total)
    elif value.dtype == tl.int8:  # the product is the quickest way to unpack bytes
        total = maximum(total, multiply_each(value, one, tl.zeros_like(total)))
    else:
        total = maximum(total, value.to(tl.float32))
    return total


@triton.jit
def start_total(
    dtype: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr, kind: tl.constexpr
) -> tl.tensor:  # fmt: skip
    if dtype == tl.int8:
        total = tl.full((rows, columns), -128 if kind == "max" else 0, tl.int32)
    else:
        total = tl.full((rows, columns), float("-inf") if kind == "max" else 0.0, tl.float32)
    return total


@triton.jit
def window(
    x: Image, padding: tl.tensor, weights: Rows, kind: tl.constexpr, count_padding: tl.constexpr, out: Output,
    rows: tl.tensor, tactic: Tactic, overlap: tl.constexpr, batch: tl.tensor,
) -> None:  # fmt: skip
    """`kind` is max, average or depthwise. `padding` holds each channel's stored value outside the image."""
    rows = rows * batch
    row, channel = block_places(out, tactic)
    top, left, start = corner(x, tl.minimum(row, rows - 1))
    outside = tl.load(padding + channel)[None, :]
    total = start_total(outside.dtype, tactic.rows, tactic.columns, kind)
    taps: tl.constexpr = x.down.size * x.across.size
    await_inputs(overlap)
    for tap in tl.range(taps, loop_unroll_factor=tactic.depth):
        offset, inside = reach(x, top, left, tap)
        at = x.pointer + (start + offset + channel[None, :])
        value = tl.load(at, inside & (channel < x.pitch)[None, :], outside)
        if kind == "depthwise":
            weight = tl.load(weights.pointer + tap * weights.pitch + channel)[None, :]
            total = multiply_each(value, weight, total)
        else:
            total = accumulate(total, value, kind)
    result = total.to(tl.float32)
    if kind == "average":
        count = count_taps(x.down, top, count_padding) * count_taps(x.across, left, count_padding)
        result = (result - taps * widen(outside)) / count.to(tl.float32)
    write(out, result, row, channel, rows, tactic)


@triton.jit
def global_pool(
    x: Rows, pixels: tl.tensor, kind: tl.constexpr, out: Output,
    rows: tl.tensor, tactic: Tactic, overlap: tl.constexpr, batch: tl.tensor,
) -> None:  # fmt: skip
    """Each block reduces some channels of one image."""
    image, channel = block_places(out, tactic)
    total = start_total(x.pointer.dtype.element_ty, tactic.depth, tactic.columns, kind)
    await_inputs(overlap)
    first = 0
    while first < pixels:
        pixel = first + tl.arange(0, tactic.depth)[:, None]
        if kind == "max":
            pixel = tl.minimum(pixel, pixels - 1)
        at = x.pointer + ((image * pixels + pixel) * x.pitch + channel[None, :])
        total = accumulate(total, tl.load(at, (pixel < pixels) & (channel < x.pitch)[None, :], 0.0), kind)
        first += tactic.depth
    if kind == "max":
        result = tl.reduce(total, 0, maximum).to(tl.float32)
    else:
        result = tl.sum(total, 0).to(tl.float32) / pixels
    write(out, result[None, :], image, channel, rows * batch, tactic)
