"""Kernels on the tensor cores: convolution as a matrix product, alone or in a chain."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Filter, Image, Output, Tactic
from tensorgraft.backends.cuda.kernels.numbers import multiply_add, narrow
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    deal,
    finish,
    load_side,
    load_vectors,
    places,
    store,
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
    x: Image,
    weights: Filter,
    group: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    tactic: Tactic,
) -> tl.tensor:
    """Multiply the windows of some output rows by the weights of some channels."""
    row = first_row + tl.arange(0, tactic.rows)[:, None]
    top, left, start = corner(x, row)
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
        inside &= row < rows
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
    consecutive = first_channel + tl.arange(0, tactic.columns)
    channel = deal(out, consecutive, tactic)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row += first_row
    at_channel += first_channel

    if tactic.early:
        vectors = load_vectors(out, consecutive, tactic)
    await_inputs(overlap)
    side = load_side(out, at_row, at_channel, rows, ragged or weights.channels < width)
    last: tl.constexpr = weights.groups * weights.channels - 1
    real = channel if weights.channels % tactic.columns == 0 else tl.minimum(channel, last)
    result = correlate(x, weights, group, first_row, rows, real, tactic)
    if not tactic.early:
        vectors = load_vectors(out, consecutive, tactic)
    tile = finish(out, result, side, vectors, row[:, None], channel[None, :], tactic)
    inside = at_row < rows
    if ragged:
        inside = inside & (at_channel < (group + 1) * width)
    store(out, tile, at_row, at_channel, inside, tactic)


@triton.jit
def to_operand(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A tile as the left side of the next product, in the same registers. In 8 bits its columns move."""
    if dtype == tl.int8:
        split = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 16, 2, 4, 2))
        tile = tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), tile.shape)
    return tile


@triton.jit
def before_operand(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values for consecutive channels, in the order that `to_operand` undoes."""
    if dtype == tl.int8:
        split = tl.reshape(values, (values.shape[0] // 16, 4, 2, 2))
        values = tl.reshape(tl.permute(split, (0, 2, 1, 3)), values.shape)
    return values


@triton.jit
def chain(
    x: Image, first: Filter, hidden: Output, second: Filter, out: Output, third: Filter, last: Output,
    rows: tl.tensor, tactic: Tactic, overlap: tl.constexpr, batch: tl.tensor,
) -> None:  # fmt: skip
    """A convolution and one or two 1x1 convolutions after it. The first one's output is never stored."""
    dtype: tl.constexpr = x.pointer.dtype.element_ty
    rows = rows * batch
    first_row = tl.program_id(0) * tactic.rows
    row = tl.minimum(first_row + tl.arange(0, tactic.rows), rows - 1)
    consecutive = tl.arange(0, first.channels)
    channel = before_operand(consecutive, dtype)
    await_inputs(overlap)
    result = correlate(x, first, 0, first_row, rows, channel, tactic)
    vectors = [before_operand(tl.load(vector + consecutive), dtype)[None, :] for vector in hidden.vectors]
    result = finish(hidden, result, 0.0, vectors, row[:, None], channel[None, :], tactic)
    operand = narrow(to_operand(result, dtype), dtype, False)

    if third is not None:
        last_consecutive = tl.arange(0, third.channels)
        last_channel = deal(last, last_consecutive, tactic)
        total = zeros(third, tactic.rows, third.channels)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row += first_row
    for start in range(0, second.channels, tactic.columns):
        column = start + deal(out, tl.arange(0, tactic.columns), tactic)
        side = load_side(out, at_row, start + at_channel, rows, False)
        filters = load_weights(second, column, 0, first.channels)
        wide = multiply_add(operand, filters, zeros(second, tactic.rows, tactic.columns), False)
        scales = load_vectors(out, start + tl.arange(0, tactic.columns), tactic)
        tile = finish(out, wide.to(tl.float32), side, scales, row[:, None], column[None, :], tactic)
        stored = store(out, tile, at_row, start + at_channel, at_row < rows, tactic)
        if third is not None:
            next_filters = load_weights(third, last_channel, start, tactic.columns)
            total = multiply_add(to_operand(stored, dtype), next_filters, total, False)

    if third is not None:
        vectors = load_vectors(last, last_consecutive, tactic)
        ending = finish(last, total.to(tl.float32), 0.0, vectors, row[:, None], last_channel[None, :], tactic)
        at_row, at_channel = places(last, third.channels, tactic)
        store(last, ending, first_row + at_row, at_channel, first_row + at_row < rows, tactic)
