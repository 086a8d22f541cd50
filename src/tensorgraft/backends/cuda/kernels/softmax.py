"""The masks and the online softmax that both attention kernels use, so that they give the same bits."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Heads, Scores, Tactic
from tensorgraft.backends.cuda.kernels.bit_masks import needed_keys, row_of, with_bits
from tensorgraft.backends.cuda.kernels.numbers import fma

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(float("-inf"))


@triton.jit
def key_range(
    scores: Scores, sequence: tl.tensor, first_query: tl.tensor, keys: tl.tensor, tactic: Tactic
) -> tuple[tl.tensor, ...]:
    """For a tile of queries: its first step's first key, the first key that may be hidden, and the end.

    The range is never empty.
    """
    first, dense, end = 0, keys, keys
    if scores.bits is not None:
        first, dense, end = needed_keys(scores.bits, sequence, first_query, tactic.rows, keys)
        # The causal mask may hide all of a query's visible keys, and then it needs those before them.
        first = 0 if scores.causal else tl.minimum(first, keys - 1) // tactic.depth * tactic.depth
        end = tl.maximum(end, first + 1)
    if scores.causal:
        dense, end = tl.minimum(dense, first_query + 1), tl.minimum(end, first_query + tactic.rows)
    return first, dense, end


@triton.jit
def load_mask(x: Heads, scores: Scores, place: tl.tuple, key: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The values of a mask that is not a bit mask, or 0."""
    sequence, head, query = place
    mask = 0.0
    if scores.mask is not None:
        line = sequence * x.heads + head if scores.by_head else sequence
        query = tl.minimum(query, x.queries - 1)
        line = line * x.queries + query if scores.by_query else line + key * 0
        vectors = ()  # type: tuple[tl.tensor, ...]
        for index in tl.static_range(len(scores.mask.vectors)):
            vectors += (tl.load(scores.mask.vectors[index] + key),)
        at = sequence, head, query
        mask = scores.mask.function(at, 0.0, vectors, scores.mask.operands, line, key, exists, line >= 0)
    return mask


@triton.jit
def hide(
    scores: Scores, score: tl.tensor, place: tl.tuple, first: tl.tensor, offset: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Apply the bit mask and the causal mask to keys `first + offset`, and hide those that do not exist."""
    sequence, _, query = place
    if scores.bits is not None:
        score = with_bits(scores.bits, row_of(scores.bits, sequence, query), first, offset, score)
    if scores.causal:
        exists &= offset <= query - first
    return tl.where(exists, score, NEVER)


@triton.jit
def softmax_step(
    scores: Scores, score: tl.tensor, highest: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Each query's new maximum and denominator, the keys' weights, and the factor for the earlier sum.

    The scores are already scaled if, and only if, `scores.mask` has been added.
    """
    new_highest = tl.maximum(highest, tl.max(score, 1))
    base = new_highest
    if scores.mask is not None or scores.bits is not None:
        base = tl.where(base == NEVER, 0.0, base)
    if scores.mask is None:
        factor = scores.scale * LOG2_E
        weights = tl.exp2(fma(score, factor, (base * -factor)[:, None]))
        fade = tl.exp2((highest - base) * factor)
    else:  # a huge mask would overflow if it were scaled before the subtraction
        weights, fade = tl.exp2((score - base[:, None]) * LOG2_E), tl.exp2((highest - base) * LOG2_E)
    return new_highest, fma(weight, fade, tl.sum(weights, 1)), weights, fade


@triton.jit
def averaged(scores: Scores, total: tl.tensor, weight: tl.tensor) -> tl.tensor:
    result = total * (1 / weight)[:, None]
    if scores.guarded:
        result = tl.where(weight[:, None] == 0, 0.0, result)  # NaN in the scores has to show
    return result


@triton.jit
def within_head(x: Heads, head: tl.tensor, lane: tl.tensor, exists: tl.tensor, tactic: Tactic) -> tl.tensor:
    """Which elements of a tile to store. The last head also clears the row's padding."""
    if x.value_depth != tactic.columns:
        exists = exists & (lane < tl.where(head == x.heads - 1, tactic.columns, x.value_depth))
    return exists
