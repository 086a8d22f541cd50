"""Normalisation rows that are held whole in registers, as a few parts of `tactic.columns` channels."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Formula, NormOperand, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import fma, widen
from tensorgraft.backends.cuda.kernels.tiles import await_rows, block_number, evaluate, write


@triton.jit
def channels_of(part: tl.constexpr, tactic: Tactic) -> tl.tensor:
    """The channel indices of one part, for every row. Vectors loaded with them have the tile's layout.

    Each thread holds eight adjacent channels in any type, so that 8-bit stores need no layout conversion.
    """
    channel = part * tactic.columns + tl.max_contiguous(tl.arange(0, tactic.columns), 8)
    return tl.broadcast_to(channel[None, :], (tactic.rows, tactic.columns))


@triton.jit
def vectors_at(x: NormOperand, formula: Formula, channel: tl.tensor) -> tl.tuple:
    mask = channel < (x.length + 15) // 16 * 16
    return [tl.load(vector + channel, mask, 0.0) for vector in formula.vectors]


@triton.jit
def both_vectors(
    x: NormOperand, out: Output, again: Output, twice: tl.constexpr, channel: tl.tensor
) -> tl.tuple:
    first = vectors_at(x, out.epilogue, channel)
    return first, vectors_at(x, again.epilogue, channel) if twice else first


@triton.jit
def clipped(x: NormOperand, value: tl.tensor, part: tl.constexpr, tactic: Tactic) -> tl.tensor:
    if (part + 1) * tactic.columns > x.length:
        value = tl.where(channels_of(part, tactic) < x.length, value, 0.0)
    return value


@triton.jit
def load_part(
    x: NormOperand, part: tl.constexpr, row: tl.tensor, exists: tl.tensor, tactic: Tactic
) -> tl.tensor:
    channel = channels_of(part, tactic)
    vectors = vectors_at(x, x.operand, channel)
    value = evaluate(x.operand, 0.0, 0.0, vectors, row, channel, exists & (channel < x.length))
    return clipped(x, tl.broadcast_to(value, channel.shape), part, tactic)


@triton.jit
def normalise(
    x: NormOperand, out: Output, again: Output, twice: tl.constexpr, rows: tl.tensor, tactic: Tactic, run: Run
) -> None:
    """With `twice`, `again` is a second output computed from what `out` stored, usually its 8-bit form."""
    first_row = block_number(run) * tactic.rows
    row = first_row + tl.arange(0, tactic.rows)[:, None]
    early = ()  # type: tuple[tl.tuple, ...]
    for part in tl.static_range(x.parts if tactic.preload else 0):
        early += (both_vectors(x, out, again, twice, channels_of(part, tactic)),)
    rows = await_rows(out, rows * run.batch, run)
    if out.packing is not None and first_row >= rows:
        return
    exists = row < rows
    parts = ()  # type: tuple[tl.tensor, ...]
    for part in tl.static_range(x.parts):
        parts += (load_part(x, part, row, exists, tactic),)

    if x.centred:
        total = parts[0]
        for part in tl.static_range(1, x.parts):
            total += parts[part]
        mean = tl.sum(total, 1)[:, None] * (1 / x.length)
        centred = ()  # type: tuple[tl.tensor, ...]
        for part in tl.static_range(x.parts):
            centred += (clipped(x, parts[part] - mean, part, tactic),)
        parts = centred
    squares = parts[0] * parts[0]
    for part in tl.static_range(1, x.parts):
        squares = fma(parts[part], parts[part], squares)
    factor = tl.rsqrt(tl.sum(squares, 1)[:, None] * (1 / x.length) + x.epsilon)

    for part in tl.static_range(x.parts):
        channel = channels_of(part, tactic)
        first, second = early[part] if tactic.preload else both_vectors(x, out, again, twice, channel)
        stored = write(out, parts[part] * factor, first, row, channel, exists, tactic)
        if twice:
            write(again, widen(stored), second, row, channel, exists, tactic)
