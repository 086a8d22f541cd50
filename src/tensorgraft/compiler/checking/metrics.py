"""Distances between the float model's answers and an engine's. Less is better."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.compiler.checking.classes import Rows, softmax

Arrays = Sequence[NDArray[Any]]

_ENOUGH_DECISIONS = 512
_MOST_NEIGHBOURS = 4  # on each side


def comparable(expected: Arrays, actual: Arrays) -> bool:
    """Whether the shapes agree, and nothing that was finite has overflowed."""
    return all(
        e.shape == a.shape and (not is_real(e) or (np.isfinite(a) | ~np.isfinite(e)).all())
        for e, a in zip(expected, actual, strict=True)
    )


def is_real(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name


def relative_error(expected: Arrays, actual: Arrays) -> float:
    """The norm of the difference over the norm of the expected values, where those are finite."""
    noise = signal = 0.0
    for e, a in zip(expected, actual, strict=True):
        finite = np.isfinite(e)
        wanted = e[finite].astype(float)
        noise += np.square(a[finite].astype(float) - wanted).sum()
        signal += np.square(wanted).sum()
    return math.sqrt(noise / signal) if signal else math.inf if noise else 0.0


def mismatch(expected: Arrays, actual: Arrays) -> float:
    """The share of labels that differ."""
    wrong = sum(np.count_nonzero(e != a) for e, a in zip(expected, actual, strict=True))
    return float(wrong / max(1, sum(e.size for e in expected)))


def top1_loss(expected: Rows, actual: Rows) -> float:
    """Top-1 disagreement, each changed answer weighted by the probability that the float model loses by it.

    It is 0 for full agreement and about 1 for guessing. Swapping two classes that the float model could
    hardly tell apart costs next to nothing. Few samples would give a count that is mostly luck, so each then
    also meets the errors made on the samples nearest to it in confidence, class for class by rank.
    """
    ranking = np.argsort(-expected, axis=1)
    scores, errors = (np.take_along_axis(rows, ranking, 1) for rows in (expected, actual - expected))
    by_margin = np.argsort(scores[:, 0] - scores[:, 1])
    scores, errors = scores[by_margin], errors[by_margin]
    belief = softmax(scores)

    rows = np.arange(len(scores))
    reach = min(_MOST_NEIGHBOURS, _ENOUGH_DECISIONS // len(rows), len(rows) // 4)
    lost = []
    for shift in range(-reach, reach + 1):
        answers = (scores + errors[(rows + shift).clip(0, rows[-1])]).argmax(1)
        lost.append((belief[:, 0] - belief[rows, answers]).sum())
    lost_by_guessing = (belief[:, 0] - belief.mean(1)).sum()
    return float(np.mean(lost) / lost_by_guessing) if lost_by_guessing else 0.0
