"""FlashAttention: one pass over the keys with an online softmax. The scores never leave the registers."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Heads, Output, Rows, Run, Scores, Tactic
from tensorgraft.backends.cuda.kernels.numbers import INTERPRETING, fma, multiply_add
from tensorgraft.backends.cuda.kernels.packing import span_of
from tensorgraft.backends.cuda.kernels.softmax import (
    NEVER,
    averaged,
    hide,
    key_range,
    load_mask,
    softmax_step,
    within_head,
)
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, block_number, load_vectors, write


@triton.jit
def prefetch(at: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [at], tl.int32, False, pack=1
    )


@triton.jit
def load_head(
    tensor: Rows, row: tl.tensor, exists: tl.tensor, head: tl.tensor, depth: tl.constexpr, lanes: tl.constexpr
) -> tl.tensor:
    lane = tl.arange(0, lanes)[None, :]
    mask = exists if depth == lanes else exists & (lane < depth)
    return tl.load(tensor.pointer + (row * tensor.pitch + head * depth + lane), mask, 0.0)


@triton.jit
def key_count(x: Heads, span: tl.tuple) -> tl.tensor:
    return x.keys if x.packing is None else span[2]


@triton.jit
def load_keys(
    x: Heads, place: tl.tuple, first: tl.tensor, count: tl.constexpr, ragged: tl.constexpr, tactic: Tactic
) -> tuple[tl.tensor, ...]:
    """Load `count` keys and their values."""
    _, head, _, span = place
    key = first + tl.arange(0, count)[:, None]
    row, exists = span[0] + key, (key < key_count(x, span)) if ragged else True
    keys = load_head(x.key, row, exists, head // x.group, x.depth, x.lanes)
    return keys, load_head(x.value, row, exists, head // x.group, x.value_depth, tactic.columns)


@triton.jit
def attend(
    x: Heads, scores: Scores, state: tl.tuple, queries: tl.tensor, place: tl.tuple, first: tl.tensor,
    loaded: tl.tuple, ragged: tl.constexpr, tactic: Tactic,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One online-softmax step: update each query's running maximum, denominator and weighted sum."""
    highest, weight, total = state
    sequence, head, query, span = place
    keys, values = loaded
    count: tl.constexpr = keys.shape[0]
    score = multiply_add(queries, tl.trans(keys), tl.zeros((tactic.rows, count), tl.float32), x.tf32)

    offset = tl.arange(0, count)[None, :]
    exists = offset < key_count(x, span) - first if ragged else offset >= 0
    if x.packing is not None:
        first += span[1]  # masks go by a token's position in the padded sequence
    if scores.mask is not None:
        score = fma(
            score, scores.scale, load_mask(x, scores, (sequence, head, query), first + offset, exists)
        )
    if ragged or scores.causal or scores.bits is not None:
        score = hide(scores, score, (sequence, head, query), first, offset, exists)
    highest, weight, weights, fade = softmax_step(scores, score, highest, weight)
    return highest, weight, multiply_add(weights.to(values.dtype), values, total * fade[:, None], x.tf32)


@triton.jit
def attention(x: Heads, scores: Scores, out: Output, sequences: tl.tensor, tactic: Tactic, run: Run) -> None:
    """A block takes `tactic.rows` queries of one head, `tactic.depth` keys at a time.

    Packed sequences have lengths of their own, as in FlashAttention's varlen form.
    """
    down = (x.queries + tactic.rows - 1) // tactic.rows
    block = block_number(run)
    sequence, head, first_query = (
        block // (down * x.heads),
        block // down % x.heads,
        block % down * tactic.rows,
    )
    query = first_query + tl.arange(0, tactic.rows)[:, None]
    row, exists = sequence * x.queries + query, query < x.queries
    lane = tl.arange(0, tactic.columns)
    channel = head * x.value_depth + lane
    vectors = load_vectors(out, channel, tactic)
    span = sequence * x.keys, 0, x.keys
    await_inputs(run)
    if x.packing is not None:
        span = span_of(x.packing, sequence)
    if out.packing is not None:
        if first_query >= span[2]:
            return
        row, exists = span[0] + query, query < span[2]
        query += span[1]
    place = sequence, head, query, span

    # Blocks are short-lived, so keys and values are prefetched into L2 before the first load stalls.
    if not INTERPRETING:
        early = span[0] + tl.minimum(tl.arange(0, 32 * tactic.warps), key_count(x, span) - 1)
        prefetch(x.key.pointer + (early * x.key.pitch + head // x.group * x.depth))
        prefetch(x.value.pointer + (early * x.value.pitch + head // x.group * x.value_depth))
    queries = load_head(x.query, row, exists, head, x.depth, x.lanes)
    end = key_count(x, span)
    if x.last_keys > 0:
        end = x.keys // tactic.depth * tactic.depth
        last = load_keys(x, place, end, x.last_keys, True, tactic)

    highest = tl.full((tactic.rows,), NEVER, tl.float32)
    state = highest, tl.zeros_like(highest), tl.zeros((tactic.rows, tactic.columns), tl.float32)
    start, _, seen = key_range(scores, sequence, first_query, key_count(x, span), tactic)
    stop = tl.minimum(seen, end) if scores.causal or scores.bits is not None else end
    for first in range(0 if INTERPRETING else start, x.keys if INTERPRETING else stop, tactic.depth):
        # Triton 3.6's interpreter takes no computed bound.
        if (first >= start and first < stop) if INTERPRETING else True:
            loaded = load_keys(x, place, first, tactic.depth, x.ragged, tactic)
            state = attend(x, scores, state, queries, place, first, loaded, x.ragged, tactic)
    if x.last_keys > 0:
        state = attend(x, scores, state, queries, place, end, last, True, tactic)

    _, weight, total = state
    exists = within_head(x, head, lane[None, :], exists, tactic)
    write(out, averaged(scores, total, weight), vectors, row, channel[None, :], exists, tactic)
