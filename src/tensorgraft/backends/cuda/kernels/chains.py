"""Back-to-back GEMM fusion: each convolution's result stays in registers as the next one's A operand."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Axis, Filter, Image, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.division import divide, pixel_of
from tensorgraft.backends.cuda.kernels.gemm import implicit_gemm, load_weights, zeros
from tensorgraft.backends.cuda.kernels.numbers import multiply_add, narrow
from tensorgraft.backends.cuda.kernels.operands import before_operand, to_operand
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    block_number,
    finish,
    load_side,
    load_vectors,
    permute_channels,
    places,
    store,
    to_lines,
)
from tensorgraft.backends.cuda.kernels.windows import corner


@triton.jit
def row_start(x: Image, row: tl.tensor) -> tl.tensor:
    """The offset of the pixel that a 1x1 convolution reads for each of these output rows."""
    if x.direct:
        start = row * x.pitch
    else:
        image, line, column = pixel_of(row, x.down, x.across)
        _, _, start = corner(x, image, line, column)
    return start


@triton.jit
def is_sampled(row: tl.tensor, down: Axis, across: Axis) -> tl.tensor:
    """Whether a strided 1x1 window reads this row."""
    line, column = divide(row, across.extent)
    _, line = divide(line, down.extent)
    return (line % down.stride == 0) & (column % across.stride == 0)


@triton.jit
def multiply_columns(
    operand: tl.tensor, weights: Filter, out: Output, side: tl.tensor, start: tl.tensor, row: tl.tensor,
    exists: tl.tensor, tactic: Tactic,
) -> tl.tensor:  # fmt: skip
    """One N tile of a 1x1 convolution, from channel `start`, with its epilogue. Its vectors come permuted."""
    column = start + permute_channels(out, tl.arange(0, tactic.columns), tactic)
    filters = load_weights(weights, column, True, 0, weights.pitch)
    result = multiply_add(operand, filters, zeros(weights, tactic.rows, tactic.columns), False)
    vectors = [
        tl.load(vector + start + tl.arange(0, tactic.columns))[None, :] for vector in out.epilogue.vectors
    ]
    return finish(out, result.to(tl.float32), side, vectors, row, column[None, :], exists, tactic)


@triton.jit
def chain(
    x: Image, first: Filter, hidden: Output, second: Filter, out: Output, third: Filter, last: Output,
    length: tl.constexpr, shortcut: tl.constexpr, y: Image, bypass: Filter, bypassed: Output,
    sampled: tl.tuple, rows: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A convolution and one or two 1x1 convolutions after it. The first one's output is never stored.

    With a `shortcut`, the second one's side input is itself a 1x1 convolution, of `y` by `bypass`.
    If `sampled` holds the two axes of a strided 1x1 window, `out` is stored only under that window.
    """
    dtype: tl.constexpr = x.pointer.dtype.element_ty
    rows = rows * run.batch
    first_row = block_number(run) * tactic.rows
    row = first_row + tl.arange(0, tactic.rows)[:, None]
    consecutive = tl.arange(0, first.channels)
    channel = before_operand(consecutive, dtype)
    await_inputs(run)
    result = implicit_gemm(x, first, 0, first_row, rows, channel, True, tactic)
    vectors = [
        before_operand(tl.load(vector + consecutive), dtype)[None, :] for vector in hidden.epilogue.vectors
    ]
    result = finish(hidden, result, 0.0, vectors, row, channel[None, :], row < rows, tactic)
    operand = narrow(to_operand(result, dtype), dtype, False)

    if length == 3:
        last_consecutive = tl.arange(0, third.channels)
        last_channel = permute_channels(last, last_consecutive, tactic)
        total = zeros(third, tactic.rows, third.channels)
    at_row, at_channel = places(out, tactic.columns, tactic)
    at_row += first_row
    wanted = at_row < rows
    if len(sampled) > 0:
        wanted &= is_sampled(at_row, *sampled)
    if shortcut:
        pixels = tl.load(
            y.pointer + (row_start(y, row) + tl.arange(0, bypass.pitch)[None, :]), row < rows, 0.0
        )
    for start in range(0, second.channels, tactic.columns):
        if shortcut:
            side = multiply_columns(pixels, bypass, bypassed, 0.0, start, row, row < rows, tactic)
            side = narrow(to_lines(out, side, tactic), dtype, False)
        else:
            side = load_side(out, at_row, start + at_channel, at_row < rows, False)
        tile = multiply_columns(operand, second, out, side, start, row, row < rows, tactic)
        stored = store(out, tile, at_row, start + at_channel, wanted, tactic)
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
