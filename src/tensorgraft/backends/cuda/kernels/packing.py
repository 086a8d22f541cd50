"""The index of packed tokens, and the two kernels that write it.

Of each sequence, one span of positions is kept: from its first real token to its last. The spans lie end to
end in a packed tensor. The index is rows of four int32. Row 0 starts with the number of packed tokens. Row
`1 + i` has the first packed token, the first position and the length of sequence `i`, and then the padded
batch's number for packed token `i`.
"""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Rows, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import gather
from tensorgraft.backends.cuda.kernels.tiles import await_inputs


@triton.jit
def span_of(index: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's first packed token, that token's position, and the number of its packed tokens."""
    at = index + 4 * (1 + sequence)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2)


@triton.jit
def within(number: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Rows past the last are masked later, and must only not fault here."""
    return tl.minimum(tl.maximum(number, 0), count - 1)


@triton.jit
def padded_token(index: tl.tensor, packed: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The padded batch's number for a packed token."""
    return within(tl.load(index + 4 * (1 + within(packed, tokens)) + 3), tokens)


@triton.jit
def packed_token(
    index: tl.tensor, sequence: tl.tensor, position: tl.tensor, sequences: tl.tensor
) -> tl.tensor:
    """The number of a token among the packed ones, or -1 if it is not kept."""
    start, first, length = span_of(index, within(sequence, sequences))
    return tl.where((position >= first) & (position < first + length), start + position - first, -1)


@triton.jit
def find_spans(
    mask: Rows, spans: tl.tensor, length: tl.tensor, padding: tl.tensor, real: tl.tensor,
    keeps_first: tl.constexpr, rows: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A block writes one sequence's first position and length.

    A sequence is kept whole if it has a token that is needed but not real, which might attend to padding.
    """
    sequence = tl.program_id(0)
    lane = tl.arange(0, tactic.columns)
    low, high = tl.zeros_like(lane) + length, tl.zeros_like(lane)
    await_inputs(run)
    for start in range(0, length, tactic.columns):
        position = start + lane
        exists = position < length
        value = gather(mask.pointer, sequence * mask.pitch + position, exists)
        needed = value != padding
        plain = needed if real is None else value == real
        if keeps_first:
            needed |= position == 0
        needed &= exists
        low = tl.minimum(low, tl.where(needed, tl.where(plain, position, 0), length))
        high = tl.maximum(high, tl.where(needed, tl.where(plain, position + 1, length), 0))
    end = tl.max(high)
    first = tl.minimum(tl.min(low), end)
    tl.store(spans + 4 * sequence, first)
    tl.store(spans + 4 * sequence + 1, end - first)


@triton.jit
def index_tokens(
    spans: tl.tensor, table: tl.tensor, sequences: tl.tensor, length: tl.tensor, rows: tl.tensor,
    tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A block sums the lengths before its sequence, and writes that sequence's part of the index."""
    sequence = tl.program_id(0)
    lane = tl.arange(0, tactic.columns)
    before = tl.zeros_like(lane)
    await_inputs(run)
    first, count = tl.load(spans + 4 * sequence), tl.load(spans + 4 * sequence + 1)
    for other in range(0, sequences, tactic.columns):
        before += tl.load(spans + 4 * (other + lane) + 1, other + lane < sequence, 0)
    start = tl.sum(before)
    at = table + 4 * (1 + sequence)
    tl.store(at, start)
    tl.store(at + 1, first)
    tl.store(at + 2, count)
    tl.store(table, start + count, sequence == sequences - 1)
    for done in range(0, length, tactic.columns):
        token = done + lane
        tl.store(table + 4 * (1 + start + token) + 3, sequence * length + first + token, token < count)
