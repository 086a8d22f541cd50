"""The bit mask of an attention: the kernel that writes it, and the functions that read it.

It has a row of int32 for each sequence and query. After a header, bit `k % 32` of word `k // 32` is set if
key `k` is visible. The header has three keys that hold for the row's whole block of queries: the first that
one of them needs, the first that one of them cannot see, and the end of those that they need.
"""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import MASK_BLOCK, MASK_HEADER, Bits, Formula, Run, Tactic
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, evaluate

HEADER, QUERIES = tl.constexpr(MASK_HEADER), tl.constexpr(MASK_BLOCK[0])


@triton.jit
def bit_mask(
    mask: Formula, bits: tl.tensor, pitch: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    finite: tl.constexpr, sequences: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A block takes `tactic.rows` queries of one sequence."""
    down = (queries + tactic.rows - 1) // tactic.rows
    query = tl.program_id(0) % down * tactic.rows + tl.arange(0, tactic.rows)[:, None]
    line = tl.program_id(0) // down * queries + tl.minimum(query, queries - 1)
    word = tl.arange(0, tactic.columns // 32)[None, :]
    first = tl.zeros((tactic.rows, tactic.columns // 32), tl.int32) + keys
    dense, end = first, tl.zeros_like(first)
    await_inputs(run)
    for start in range(0, keys, tactic.columns):
        key = start + tl.arange(0, tactic.columns)[None, :]
        vectors = [tl.load(vector + key) for vector in mask.vectors]
        visible = (evaluate(mask, 0.0, 0.0, vectors, line, key, key < keys) == 0) & (key < keys) & (line >= 0)
        spread = tl.reshape(visible.to(tl.int32) << key % 32, (tactic.rows, tactic.columns // 32, 32))
        words, place = tl.sum(spread, 2), start + 32 * word
        tl.store(bits + (line * pitch + HEADER + start // 32 + word), words, query < queries)
        first = tl.minimum(first, tl.where(words != 0, place, keys))
        dense = tl.minimum(dense, tl.where(words != -1, place, keys))
        end = tl.where(words != 0, place + 32, end)
    low, high = tl.min(first, 1), tl.max(end, 1)
    if finite:
        low, high = tl.where(high == 0, 0, low), tl.where(high == 0, keys, high)
    field = tl.arange(0, HEADER)[None, :]
    header = tl.where(field == 0, tl.min(low), tl.where(field == 1, tl.min(dense), tl.max(high)))
    tl.store(bits + (line * pitch + field), tl.minimum(header, keys), query < queries)


@triton.jit
def row_of(bits: Bits, sequence: tl.tensor, query: tl.tensor) -> tl.tensor:
    line = tl.minimum(query, bits.queries - 1) + (sequence * bits.queries if bits.by_sequence else 0)
    return bits.pointer + line * bits.pitch


@triton.jit
def load_key(at: tl.tensor, keys: tl.tensor, default: tl.tensor) -> tl.tensor:
    """The noise that autotuning runs on then stands for a mask that hides nothing."""
    key = tl.load(at)
    return tl.where((key >= 0) & (key <= keys), key, default)


@triton.jit
def needed_keys(
    bits: Bits, sequence: tl.tensor, first_query: tl.tensor, count: tl.constexpr, keys: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The header's three keys, for `count` queries."""
    first, dense, end = keys, keys, 0
    for offset in tl.static_range(0, count, QUERIES):
        at = row_of(bits, sequence, first_query + offset)
        first = tl.minimum(first, load_key(at, keys, 0))
        dense = tl.minimum(dense, load_key(at + 1, keys, keys))
        end = tl.maximum(end, load_key(at + 2, keys, keys))
    return first, dense, end


@triton.jit
def with_bits(bits: Bits, row: tl.tensor, first: tl.tensor, offset: tl.tensor, score: tl.tensor) -> tl.tensor:
    """Add the fill to the hidden scores of keys `first + offset`. `first` is a multiple of their number."""
    at = row + (HEADER + first // 32)
    words = tl.load(at)
    for word in tl.static_range(1, score.shape[1] // 32):
        words = tl.where(offset >= 32 * word, tl.load(at + word), words)
    place = (first + offset) & 31 if score.shape[1] < 32 else offset & 31
    return tl.where((words & (1 << place)) != 0, score, score + bits.fill)
