"""A 1x1 convolution that computes its input, a pointwise layer, as it loads it."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Filter, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.gemm import load_weights, zeros
from tensorgraft.backends.cuda.kernels.numbers import multiply_add, narrow, widen
from tensorgraft.backends.cuda.kernels.operands import line_to_operand, side_by_side
from tensorgraft.backends.cuda.kernels.tiles import (
    along_line,
    await_inputs,
    block_number,
    evaluate,
    finish,
    load_side,
    load_vectors,
    permute_channels,
    places,
    store,
)


@triton.jit
def compute_operand(source: Output, row: tl.tensor, k: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The pointwise layer's values as it would store them, with floats cleared beyond its channels."""
    dtype: tl.constexpr = source.pointer.dtype.element_ty
    side = widen(load_side(source, row, k, exists, True))
    vectors = [tl.load(vector + k) for vector in source.epilogue.vectors]
    value = evaluate(source.epilogue, 0.0, side, vectors, row, k, exists & (k < source.channels))
    return narrow(value if dtype == tl.int8 else tl.where(k < source.channels, value, 0.0), dtype, False)


@triton.jit
def with_prologue(
    source: Output, weights: Filter, out: Output, rows: tl.tensor, tactic: Tactic, run: Run
) -> None:
    rows = rows * run.batch
    across: tl.constexpr = (out.width + tactic.columns - 1) // tactic.columns
    first_row = block_number(run) // across * tactic.rows
    first_channel = block_number(run) % across * tactic.columns
    row, consecutive = (
        first_row + tl.arange(0, tactic.rows)[:, None],
        first_channel + tl.arange(0, tactic.columns),
    )
    channel = permute_channels(out, consecutive, tactic)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row, at_channel = first_row + at_row, first_channel + at_channel
    await_inputs(run)
    side = load_side(out, at_row, at_channel, at_row < rows, True)
    total = zeros(weights, tactic.rows, tactic.columns)
    for first in range(0, weights.pitch, tactic.depth):
        filters = load_weights(weights, channel, channel[None, :] < weights.channels, first, tactic.depth)
        if filters.dtype == tl.int8:
            line = first_row + places(source, tactic.depth, tactic)[0]
            values = compute_operand(source, line, first + along_line(source, tactic.depth), line < rows)
            operand = line_to_operand(values, tactic)
        else:
            # Floats keep their order. In one tile, each load would pass through shared memory.
            k = first + tl.arange(0, tactic.depth // 2)[None, :]
            left = compute_operand(source, row, k, row < rows)
            operand = side_by_side(
                (left, compute_operand(source, row, k + tactic.depth // 2, row < rows)), 0, 2
            )
        total = multiply_add(operand, filters, total, False)
    vectors = load_vectors(out, consecutive, tactic)
    tile = finish(out, total.to(tl.float32), side, vectors, row, channel[None, :], row < rows, tactic)
    store(out, tile, at_row, at_channel, (at_row < rows) & (at_channel < out.width), tactic)
