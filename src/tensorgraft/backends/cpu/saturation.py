"""Exact int8 products on x86 without VNNI, at the speed of its saturating instruction.

`vpmaddubsw` adds each two products of an unsigned and a signed byte in 16 bits. That cannot saturate if the
two weights sum to at most 128 in magnitude. Where they do not, the second is taken out of the matrix, and an
extra step multiplies it afterwards. Two things spare most such steps: the inputs are shuffled into pairs that
seldom need one, and complementing an input negates its weights.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.gemm import Rows
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.runtime.cpu.builder import I8, Int

RUN = 32  # inputs that are shuffled among themselves: a ymm register
_MOST_EXTRA = 0.25  # steps for each regular one. Beyond that, 16-bit factors are faster
_MOST_SAMPLED = 64  # vectors of columns that the pairs are chosen by
_SHUFFLE = "llvm.x86.avx2.pshuf.b"


@dataclass(frozen=True)
class Split:
    weights: NDArray[np.int8]  # as the shuffled inputs meet them. No pair can saturate
    complemented: NDArray[np.bool_]  # by group and input
    # By group and run: `vpshufb`'s indices into the same 128 bits and the other ones, and the bits to flip.
    controls: NDArray[np.int8]
    # The extra steps of all vectors of columns, in order: where each vector's start, and then for each step
    # the word of the depth that it multiplies, and its weights.
    starts: NDArray[np.int32]
    words: NDArray[np.int32]
    extra: NDArray[np.int8]

    def shuffle(self, k: KernelWriter, rows: Rows, group: Int) -> None:
        """Turn staged int8 rows into the unsigned factors of `weights`. Their pitch must hold whole runs."""
        runs = self.controls.shape[1]
        for run in k.range(0, runs):
            controls = k.constant(self.controls) + (group * runs + run) * (3 * RUN)
            near, far, flips = ((controls + part * RUN).load(RUN) for part in range(3))
            for row in k.range(0, rows.count):
                place = rows.start + (row * rows.pitch * 4 + run * RUN)
                values = place.load(RUN)
                swapped = values.shuffled([lane ^ RUN // 2 for lane in range(RUN)])
                ours, theirs = (k.call(_SHUFFLE, x, I8, RUN) for x in ([values, near], [swapped, far]))
                place.store(ours ^ theirs ^ flips)


def split(matrices: NDArray[Any], lanes: int) -> Split | None:
    """For weights of shape (phases, groups, columns, depth). None if it would take too many extra steps."""
    phases, groups, columns, depth = matrices.shape
    padded = np.pad(matrices, ((0, 0), (0, 0), (0, -columns % lanes), (0, -depth % RUN)))
    used = depth + -depth % 4  # the places in whole words
    order = _pairing(padded, lanes, used)
    padded = np.stack([padded[:, group].take(own[:used], -1) for group, own in enumerate(order)], 1)
    pairs = padded.reshape(phases, groups, -1, lanes, used // 2, 2)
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
    flipped, complemented = np.zeros((2, *order.shape), bool)
    flipped[:, 1:used:2] = better
    np.put_along_axis(complemented, order, flipped, 1)
    return Split(
        padded[:, :, :columns],
        complemented[:, :depth],
        _controls(order, flipped),
        np.cumsum([0, *steps.sum(1)], dtype=np.int32),
        words.astype(np.int32),
        extra,
    )


def _pairing(padded: NDArray[np.int8], lanes: int, used: int) -> NDArray[np.intp]:
    """By group, the input for each place. The inputs that clash most choose their partners first."""
    groups, depth = padded.shape[1], padded.shape[3]
    clashes = _clashes(padded, lanes)
    places, runs = np.tile(np.arange(depth).reshape(-1, RUN), (groups, 1)), np.arange(len(clashes))
    totals, unused = clashes.sum(2), places >= used
    costs = clashes - totals[:, None] / (totals.max() + 1)  # among equals, the one that is hardest to pair
    costs[unused[:, :, None] != unused[:, None]] = np.inf
    taken, order = np.zeros(places.shape), np.empty_like(places)
    for pair in range(0, RUN, 2):
        first = (taken - totals + unused * (totals.max() + 1)).argmin(1)
        taken[runs, first] = np.inf
        second = (taken + costs[runs, first]).argmin(1)
        taken[runs, second] = np.inf
        order[:, pair], order[:, pair + 1] = places[runs, first], places[runs, second]
    return order.reshape(groups, depth)


def _clashes(padded: NDArray[np.int8], lanes: int) -> NDArray[np.intp]:
    """For each two inputs of each run: how many vectors they could saturate, with the better sign."""
    phases, groups, _, depth = padded.shape
    vectors = padded.reshape(phases, groups, -1, lanes, depth // RUN, RUN)
    sample = vectors[:, :, :: -(-vectors.shape[2] // _MOST_SAMPLED)].transpose(3, 5, 0, 2, 1, 4)
    weights = np.ascontiguousarray(sample, np.int16).reshape(lanes, RUN, -1, groups * depth // RUN)
    around, inputs = np.concatenate([weights, weights[:, : RUN // 2]], 1), np.arange(RUN)
    clashes = np.zeros((weights.shape[-1], RUN, RUN), np.intp)
    for apart in range(1, RUN // 2 + 1):
        sums = (sign(weights, around[:, apart : apart + RUN]) for sign in (np.add, np.subtract))
        counts = np.minimum(*((np.abs(each, out=each).max(0) > 128).sum(1) for each in sums)).T
        clashes[:, inputs, (inputs + apart) % RUN] = clashes[:, (inputs + apart) % RUN, inputs] = counts
    return clashes


def _controls(order: NDArray[np.intp], complemented: NDArray[np.bool_]) -> NDArray[np.int8]:
    half = RUN // 2
    near = order // half == np.arange(order.shape[1]) // half
    flips = np.where(complemented, 127, -128)  # the sign bit makes an input unsigned, the others negate it
    parts = np.where(near, order % half, -1), np.where(near, -1, order % half), flips  # -1 gives zero
    return np.stack([part.reshape(len(order), -1, RUN) for part in parts], 2).astype(np.int8)
