"""Exact int8 products on x86 without VNNI, at the speed of its saturating instruction.

`vpmaddubsw` adds each two products of an unsigned and a signed byte in 16 bits. That cannot saturate if the
two weights sum to at most 128 in magnitude. Where they do not, the second is taken out of the matrix, and an
extra step multiplies it afterwards. Complementing an input negates its weights, which spares many such steps.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_EXTRA = 0.3  # steps for each regular one. Beyond that, 16-bit factors are faster


@dataclass(frozen=True)
class Split:
    weights: NDArray[np.int8]  # as they were given, in which no pair can saturate
    complemented: NDArray[np.bool_]  # by group and input
    # The extra steps of all vectors of columns, in order: where each vector's start, and then for each step
    # the word of the depth that it multiplies, and its weights.
    starts: NDArray[np.int32]
    words: NDArray[np.int32]
    extra: NDArray[np.int8]


def split(matrices: NDArray[Any], lanes: int) -> Split | None:
    """For weights of shape (phases, groups, columns, depth). None if it would take too many extra steps."""
    phases, groups, columns, depth = matrices.shape
    padded = np.pad(matrices, ((0, 0), (0, 0), (0, -columns % lanes), (0, -depth % 4)))
    pairs = padded.reshape(phases, groups, -1, lanes, padded.shape[-1] // 2, 2)
    first, second = pairs[..., 0].astype(np.int16), pairs[..., 1].astype(np.int16)
    plain, negated = np.abs(first + second) > 128, np.abs(first - second) > 128
    better = negated.any(3).sum((0, 2)) < plain.any(3).sum((0, 2))
    better &= second.min((0, 2, 3)) > -128  # which has no negative
    chosen = better[:, None, None]
    saturating = (negated & chosen) | (plain & ~chosen)
    steps = saturating.any(3).reshape(-1, pairs.shape[-2] // 2, 2).any(-1)
    if steps.mean() > _MOST_EXTRA:
        return None
    pairs[..., 1] *= np.where(chosen, -1, 1).astype(np.int8)
    vectors, words = np.nonzero(steps)
    extra = np.zeros((len(words), lanes, 2, 2), np.int8)
    moved = saturating.reshape(len(steps), lanes, -1, 2)[vectors, :, words]
    extra[..., 1] = pairs.reshape(len(steps), lanes, -1, 2, 2)[vectors, :, words, :, 1] * moved
    pairs[..., 1] *= ~saturating
    return Split(
        padded[:, :, :columns, :depth],
        np.stack([np.zeros_like(better), better], -1).reshape(groups, -1)[:, :depth],
        np.cumsum([0, *steps.sum(1)], dtype=np.int32),
        words.astype(np.int32),
        extra,
    )
