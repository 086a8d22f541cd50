"""Consecutive convolutions in one kernel, each multiplying the last one's tile where it lies in registers."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Filter, Image, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import multiply_add, narrow
from tensorgraft.backends.cuda.kernels.products import correlate, load_weights, zeros
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    block_number,
    deal,
    finish,
    load_side,
    load_vectors,
    places,
    store,
)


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
    length: tl.constexpr, rows: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A convolution and one or two 1x1 convolutions after it. The first one's output is never stored."""
    dtype: tl.constexpr = x.pointer.dtype.element_ty
    rows = rows * run.batch
    first_row = block_number(run) * tactic.rows
    row = first_row + tl.arange(0, tactic.rows)[:, None]
    consecutive = tl.arange(0, first.channels)
    channel = before_operand(consecutive, dtype)
    await_inputs(run)
    result = correlate(x, first, 0, first_row, rows, channel, True, tactic)
    vectors = [
        before_operand(tl.load(vector + consecutive), dtype)[None, :] for vector in hidden.epilogue.vectors
    ]
    result = finish(hidden, result, 0.0, vectors, row, channel[None, :], row < rows, tactic)
    operand = narrow(to_operand(result, dtype), dtype, False)

    if length == 3:
        last_consecutive = tl.arange(0, third.channels)
        last_channel = deal(last, last_consecutive, tactic)
        total = zeros(third, tactic.rows, third.channels)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row += first_row
    for start in range(0, second.channels, tactic.columns):
        column = start + deal(out, tl.arange(0, tactic.columns), tactic)
        side = load_side(out, at_row, start + at_channel, at_row < rows, False)
        filters = load_weights(second, column, True, 0, first.channels)
        wide = multiply_add(operand, filters, zeros(second, tactic.rows, tactic.columns), False)
        scales = load_vectors(out, start + tl.arange(0, tactic.columns), tactic)
        tile = finish(out, wide.to(tl.float32), side, scales, row, column[None, :], row < rows, tactic)
        stored = store(out, tile, at_row, start + at_channel, at_row < rows, tactic)
        if length == 3:
            next_filters = load_weights(third, last_channel, True, start, tactic.columns)
            total = multiply_add(to_operand(stored, dtype), next_filters, total, False)

    if length == 3:
        vectors = load_vectors(last, last_consecutive, tactic)
        ending = finish(
            last, total.to(tl.float32), 0.0, vectors, row, last_channel[None, :], row < rows, tactic
        )
        at_row, at_channel = places(last, third.channels, tactic)
        store(last, ending, first_row + at_row, at_channel, first_row + at_row < rows, tactic)
