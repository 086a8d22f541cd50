"""Class scores, for each sample, token or pixel. In doubt an output is not taken for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorgraft.compiler.checking.tasks.labels import decisive, overlaps, owners
from tensorgraft.compiler.checking.tasks.task import (
    Answers,
    Arrays,
    Limits,
    Measure,
    OfOneOutput,
    Reals,
    ratio,
    rows,
    steady_axes,
)

_TOP1_LOSS = Limits(0.015, 0.005, 0.002)
# Top classes survive errors that a float engine has only through a fault.
_SCORES = Limits(0.5, 0.05, 0.002)
_ENOUGH_DECISIONS = 512
_MOST_NEIGHBOURS = 4  # on each side
_MOST_SCORES = 1 << 22  # of a map, beyond which evenly spaced pixels stand for all


@dataclass(frozen=True)
class ClassScores(OfOneOutput):
    axis: int
    probabilities: bool

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        wanted, found = self._logits(expected), self._logits(actual)
        yield Measure("top-1 loss", top1_loss(wanted, found), _TOP1_LOSS, len(wanted))

        belief, labels = softmax(wanted), found.argmax(1)
        second, first = np.partition(belief, -2, axis=1)[:, -2:].T
        usual = float(np.mean(first - second))
        costs = decisive(first - belief[np.arange(len(labels)), labels], usual)
        samples = owners(expected, self.name, self.axis)[:: _stride(self.arrays(expected))]
        yield from overlaps(wanted.argmax(1), labels, samples, decisive(first - second, usual), costs)
        yield Measure("relative error of the logits", math.sqrt(_centred_noise(wanted, found)), _SCORES)

    def noise(self, expected: Answers, actual: Answers) -> float:
        return _centred_noise(self._logits(expected), self._logits(actual))

    def _logits(self, answers: Answers) -> Reals:
        """A row of scores for each decision."""
        scores = _sampled_rows(self.arrays(answers), self.axis)
        # Smaller probabilities underflow in 16 bits, and masked logits would swamp every mean.
        return np.log(scores.clip(min=1e-7)) if self.probabilities else np.nan_to_num(scores).clip(min=-1e4)


def recognise(name: str, head: str | None, expected: Arrays) -> ClassScores | None:
    """How to read the output as class scores, if its last operator and its values show it to be that."""
    for axis in _class_axes(expected):
        scores = _sampled_rows(expected, axis)
        if len(np.unique(scores.argmax(1))) < 2:
            continue  # agreeing on an answer that never changes proves nothing
        if head in ("Softmax", "LogSoftmax", "Log"):
            if sums_to_one(scores if head == "Softmax" else np.exp(scores.clip(max=1))):
                return ClassScores(name, axis, probabilities=head == "Softmax")
        elif head in ("Gemm", "MatMul", "Conv") and np.isfinite(scores).all():
            # A detector's map peaks too, and has boxes among its channels.
            is_map = head == "Conv" and len(scores) > sum(map(len, expected))
            if _balanced(scores) or (not is_map and _peaked(scores)):
                return ClassScores(name, axis, probabilities=False)
    return None


def assume(name: str, expected: Arrays) -> ClassScores | None:
    """How to read an output that the caller says is class scores, if it has an axis that could be."""
    axes = _class_axes(expected)
    for axis in axes:
        if sums_to_one(_sampled_rows(expected, axis)):
            return ClassScores(name, axis, probabilities=True)
    return ClassScores(name, axes[0], probabilities=False) if axes else None


def top1_loss(expected: Reals, actual: Reals) -> float:
    """Top-1 disagreement, each changed answer weighted by the probability that the float model loses by it.

    It is 0 for full agreement and about 1 for guessing. Swapping two classes that the float model could
    hardly tell apart costs next to nothing. Few samples would give a count that is mostly luck, so each then
    also meets the errors made on the samples nearest to it in confidence, class for class by rank.
    """
    ranking = np.argsort(-expected, axis=1)
    scores, errors = (np.take_along_axis(each, ranking, 1) for each in (expected, actual - expected))
    by_margin = np.argsort(scores[:, 0] - scores[:, 1])
    scores, errors = scores[by_margin], errors[by_margin]
    belief = softmax(scores)

    places = np.arange(len(scores))
    reach = min(_MOST_NEIGHBOURS, _ENOUGH_DECISIONS // len(places), len(places) // 4)
    lost = []
    for shift in range(-reach, reach + 1):
        answers = (scores + errors[(places + shift).clip(0, places[-1])]).argmax(1)
        lost.append((belief[:, 0] - belief[places, answers]).sum())
    lost_by_guessing = (belief[:, 0] - belief.mean(1)).sum()
    return float(np.mean(lost) / lost_by_guessing) if lost_by_guessing else 0.0


def softmax(logits: Reals) -> Reals:
    powers: Reals = np.exp(logits - logits.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    return powers


def _centred_noise(expected: Reals, actual: Reals) -> float:
    return ratio((actual - expected).var(1).sum(), expected.var(1).sum())


def _stride(arrays: Arrays) -> int:
    return sum(array.size for array in arrays) // _MOST_SCORES | 1


def _sampled_rows(arrays: Arrays, axis: int) -> Reals:
    return rows(arrays, axis)[:: _stride(arrays)]


def _class_axes(arrays: Arrays) -> list[int]:
    rank, steady = arrays[0].ndim, steady_axes(arrays)
    if any(array.size == 0 for array in arrays):
        return []
    # Of a map's two outer axes, one that is as long as the middle axis is likelier to be a side.
    ends = (
        sorted([1, rank - 1], key=lambda axis: arrays[0].shape[axis] == arrays[0].shape[2])
        if rank > 3
        else []
    )
    return [axis for axis in ends or [rank - 1, 1][: 1 + (rank == 3)] if axis in steady]


def sums_to_one(scores: Reals) -> bool:
    return bool((scores >= 0).all() and np.allclose(scores.sum(1), 1, atol=0.02))


def _peaked(scores: Reals) -> bool:
    """Whether rows stand out upwards only, as logits do. Embeddings and residuals are symmetric."""
    if len(scores) < 3:
        return False
    departures = scores - np.median(scores, axis=0)
    low, middle, high = np.quantile(departures, [0, 0.5, 1], axis=1)
    tiny = 1e-3 * departures.std()
    lean = np.log((high - middle + tiny) / (middle - low + tiny)).mean()
    by_chance = 1.3 / (math.log(scores.shape[1]) * math.sqrt(len(scores)))  # its deviation for normal noise
    return bool(lean > max(math.log(1.3), 4 * by_chance))


def _balanced(scores: Reals) -> bool:
    """Whether rows are decisive and have a steady sum: cross-entropy's gradients add up to zero."""
    steady = scores.sum(1).var() < 0.05 * scores.var(0).sum()
    return bool(len(scores) >= 8 and steady and softmax(scores).max(1).mean() > 0.75)
