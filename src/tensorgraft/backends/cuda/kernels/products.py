"""Kernels on the tensor cores: convolution as a matrix product, alone or in a chain."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Filter, Image, Output, Tactic
from tensorgraft.backends.cuda.kernels.numbers import multiply_add
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    finish,
    load_side,
    load_vectors,
    places,
    store,
    tile_channels,
)
from tensorgraft.backends.cuda.kernels.windows import corner, reach


@triton.jit
def zeros(weights: Filter, rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    return tl.zeros((rows, columns), tl.int32 if weights.pointer.dtype.element_ty == tl.int8 else tl.float32)


@triton.jit
def load_weights(weights: Filter, channel: tl.tensor, first: tl.tensor, depth: tl.constexpr) -> tl.tensor:
    k = first + tl.arange(0, depth)[:, None]
    at = weights.pointer + (channel[None, :] * weights.pitch + k)
    return tl.load(at) if weights.pitch % depth == 0 else tl.load(at, k < weights.pitch, 0.0)


@triton.jit
def correlate(
    x: Image, weights: Filter, group: tl.tensor, row: tl.tensor, channel: tl.tensor, tactic: Tactic
) -> tl.tensor:
    """Multiply the windows of some output rows by the weights of some channels."""
    top, left, start = corner(x, row[:, None])
    start += group * weights.span
    depth: tl.constexpr = x.down.size * x.across.size * weights.span
    total = zeros(weights, tactic.rows, channel.shape[0])
    for step in range((depth + tactic.depth - 1) // tactic.depth):
        k = tl.arange(0, tactic.depth)[None, :]
        if weights.span % tactic.depth == 0:
            tap = step // (weights.span // tactic.depth)
            within = step % (weights.span // tactic.depth) * tactic.depth + k
        else:
            tap = (step * tactic.depth + k) // weights.span
            within = (step * tactic.depth + k) % weights.span
        offset, inside = reach(x, top, left, tap)
        if depth % tactic.depth != 0:
            inside = inside & (step * tactic.depth + k < depth)
        patch = tl.load(x.pointer + (start + (offset + within)), inside, 0.0)
        filters = load_weights(weights, channel, step * tactic.depth, tactic.depth)
        total = multiply_add(patch, filters, total, weights.tf32)
    return total.to(tl.float32)


@triton.jit
def convolution(
    x: Image,
    weights: Filter,
    out: Output,
    rows: tl.tensor,
    tactic: Tactic,
    overlap: tl.constexpr,
    batch: tl.tensor,
) -> None:
    rows = rows * batch
    width: tl.constexpr = out.pitch if weights.groups == 1 else weights.channels
    ragged: tl.constexpr = width % tactic.columns != 0
    across: tl.constexpr = (width + tactic.columns - 1) // tactic.columns
    block = tl.program_id(0)
    group = block // across % weights.groups
    first_row = block // (across * weights.groups) * tactic.rows
    first_channel = group * width + block % across * tactic.columns
    row = tl.minimum(first_row + tl.arange(0, tactic.rows), rows - 1)
    channel = first_channel + tile_channels(out, tactic.columns, tactic.dealt)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row += first_row
    at_channel += first_channel

    if tactic.early:
        vectors = load_vectors(out, channel)
    await_inputs(overlap)
    side = load_side(out, at_row, at_channel, rows, ragged or weights.channels < width)
    last: tl.constexpr = weights.groups * weights.channels - 1
    real = channel if weights.channels % tactic.columns == 0 else tl.minimum(channel, last)
    result = correlate(x, weights, group, row, real, tactic)
    if not tactic.early:
        vectors = load_vectors(out, channel)
    tile = finish(out, result, side, vectors, row[:, None], channel[None, :], tactic)
    inside = at_row < rows
    if ragged:
        inside = inside & (at_channel < (group + 1) * width)
    store(out, tile, at_row, at_channel, inside, tactic)


@triton.jit
def to_operand(tile: tl.tensor) -> tl.tensor:
    """A finished tile as the left side of the next product, without leaving its registers.

    For 8-bit products that reorders each 16 columns: see `operand_order`.
    """
    if tile.dtype == tl.int8:
        split = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 16, 2, 4, 2))
        tile = tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), tile.shape)
    return tile


@triton.jit
def chain(
    x: Image, first: Filter, hidden: Output, second: Filter, out: Output, third: Filter, last: Output,
    rows: tl.tensor, tactic: Tactic, overlap: tl.constexpr, batch: tl.tensor,
) -> None:  # fmt: skip
    """A convolution and one or two 1x1 convolutions after it. The first one's output is never stored."""
    rows = rows * batch
    first_row = tl.program_id(0) * tactic.rows
    row = tl.minimum(first_row + tl.arange(0, tactic.rows), rows - 1)
    channel = tl.arange(0, first.channels)
    if x.pointer.dtype.element_ty == tl.int8:  # so that `to_operand` leaves the channels in order
        channel = channel // 16 * 16 + channel // 2 % 4 * 4 + channel // 8 % 2 * 2 + channel % 2
    await_inputs(overlap)
    result = correlate(x, first, 0, row, channel, tactic)
    vectors = load_vectors(hidden, channel)
    operand = to_operand(finish(hidden, result, 0.0, vectors, row[:, None], channel[None, :], tactic))

    if third is not None:
        last_channel = tile_channels(last, third.channels, tactic.dealt)
        total = zeros(third, tactic.rows, third.channels)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row += first_row
    for start in range(0, second.channels, tactic.columns):
        column = start + tile_channels(out, tactic.columns, tactic.dealt)
        side = load_side(out, at_row, start + at_channel, rows, False)
        filters = load_weights(second, column, 0, first.channels)
        wide = multiply_add(operand, filters, zeros(second, tactic.rows, tactic.columns), second.tf32)
        wide = wide.to(tl.float32)
        tile = finish(out, wide, side, load_vectors(out, column), row[:, None], column[None, :], tactic)
        store(out, tile, at_row, start + at_channel, at_row < rows, tactic)
        if third is not None:
            next_filters = load_weights(third, last_channel, start, tactic.columns)
            total = multiply_add(to_operand(tile), next_filters, total, third.tf32)

    if third is not None:
        vectors = load_vectors(last, last_channel)
        ending = finish(last, total.to(tl.float32), 0.0, vectors, row[:, None], last_channel[None, :], tactic)
        at_row, at_channel = places(last, third.channels, tactic)
        store(last, ending, first_row + at_row, at_channel, first_row + at_row < rows, tactic)
