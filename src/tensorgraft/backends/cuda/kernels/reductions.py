"""Kernels that reduce a formula along some axes. `kind` is sum, prod, max or argmax."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Output, Reduction, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import INTERPRETING, maximum
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    await_rows,
    block_places,
    evaluate,
    first_row,
    load_vectors,
    write,
)


@triton.jit
def begin(kind: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The running totals, and for argmax their places."""
    neutral: tl.constexpr = 0.0 if kind == "sum" else 1.0 if kind == "prod" else float("-inf")
    return tl.full((rows, columns), neutral, tl.float32), tl.zeros((rows, columns), tl.int32)


@triton.jit
def combine(
    kind: tl.constexpr,
    total: tl.tensor,
    places: tl.tensor,
    value: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
) -> tuple[tl.tensor, ...]:
    if kind == "sum":
        combined = total + value
    elif kind == "prod":
        combined = total * value
    else:
        places = tl.where(mask & (value > total), place, places)
        combined = maximum(total, value)
    return tl.where(mask, combined, total), places


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def conclude(kind: tl.constexpr, total: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Reduce the running totals along their second axis."""
    if kind == "sum":
        result = tl.sum(total, 1)
    elif kind == "prod":
        result = tl.reduce(total, 1, multiply)
    elif INTERPRETING:  # where `tl.reduce` goes element by element, and `tl.max` drops NaN
        result = tl.max(total, 1) + tl.sum(tl.where(total == total, 0.0, total), 1)
    else:
        result = tl.reduce(total, 1, maximum)
    if kind == "argmax":
        result = tl.min(tl.where(total < tl.expand_dims(result, 1), 2**31 - 1, places), 1).to(tl.float32)
    return result


@triton.jit
def across_channels(
    x: Reduction, kind: tl.constexpr, out: Output, rows: tl.tensor, tactic: Tactic, run: Run
) -> None:
    row, out_channel, _ = block_places(out, rows, tactic, run)
    total, places = begin(kind, tactic.rows, tactic.depth)
    rows = await_rows(out, rows * run.batch, run)
    if out.packing is not None and first_row(out, tactic, run) >= rows:
        return
    exists = row < rows
    for first in range(0, x.length, tactic.depth):
        channel = first + tl.arange(0, tactic.depth)[None, :]
        vectors = [tl.load(vector + channel) for vector in x.operand.vectors]
        value = evaluate(x.operand, 0.0, 0.0, vectors, row, channel, exists & (channel < x.length))
        total, places = combine(kind, total, places, value, channel, channel < x.length)
    result = tl.broadcast_to(conclude(kind, total, places)[:, None], (tactic.rows, tactic.columns))
    write(out, result, load_vectors(out, out_channel, tactic), row, out_channel[None, :], exists, tactic)


@triton.jit
def down_rows(
    x: Reduction, kind: tl.constexpr, out: Output, rows: tl.tensor, tactic: Tactic, run: Run
) -> None:
    """Each output has `tactic.depth` running totals, and each turn adds `x.unroll` values to each."""
    out_row, out_channel, exists = block_places(out, rows, tactic, run)
    channel = out_channel[None, :]
    lane = tl.arange(0, tactic.rows * tactic.depth)[:, None]
    target = tl.minimum(first_row(out, tactic, run) + lane // tactic.depth, rows * run.batch - 1)
    start = target // x.inner * x.length * x.inner + target % x.inner
    vectors = [tl.load(vector + channel) for vector in x.operand.vectors]
    total, places = begin(kind, tactic.rows * tactic.depth, tactic.columns)
    await_inputs(run)
    for first in range(0, x.length, tactic.depth * x.unroll):
        for part in tl.static_range(x.unroll):
            place = first + part * tactic.depth + lane % tactic.depth
            mask = (place < x.length) & (channel < out.channels)
            value = evaluate(x.operand, 0.0, 0.0, vectors, start + place * x.inner, channel, mask)
            total, places = combine(kind, total, places, value, place, mask)
    shape: tl.constexpr = tactic.rows, tactic.depth, tactic.columns
    result = conclude(kind, tl.reshape(total, shape), tl.reshape(places, shape))
    write(out, result, load_vectors(out, out_channel, tactic), out_row, channel, exists, tactic)
