"""Outputs that are decisions: labels, masks, and the indices of what was selected."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.compiler.checking.tasks.task import Answers, Arrays, Limits, Measure, OfOneOutput, Reals
from tensorgraft.compiler.checking.tasks.values import Errors

_CHANGED = Limits(0.05, 0.01, 0.002)
_FOREGROUND = Limits(0.05, 0.02, 0.01)
_CLASS = 0.08
_LONE_CLASS = 0.25  # added for a class that one sample shows, and less for more
_FEW_DECISIONS, _FEW_PIXELS = 4, 5e-4  # a class is taken to have so many more, and such a share of a sample
_NEAR_TIE = 0.2  # of the usual margin, under which a changed decision counts in part


@dataclass(frozen=True)
class Labels(OfOneOutput):
    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        wanted, found = (_flat(self.arrays(answers)) for answers in (expected, actual))
        yield Measure("changed labels", self.noise(expected, actual), _CHANGED, len(wanted))
        ones = np.ones(len(wanted))
        yield from overlaps(wanted, found, owners(expected, self.name), ones, ones)

    def noise(self, expected: Answers, actual: Answers) -> float:
        wanted, found = (_flat(self.arrays(answers)) for answers in (expected, actual))
        return np.count_nonzero(wanted != found) / max(1, len(wanted))


@dataclass(frozen=True)
class Masks(OfOneOutput):
    """Independent probabilities or logits for each pixel, which a threshold turns into masks."""

    logits: bool = False

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        wanted, found = (self._probabilities(answers) for answers in (expected, actual))
        # Each channel has a mask of its own, which is a class here. 0 is the background of all.
        classes = _flat([np.broadcast_to(_channels(array), array.shape) for array in wanted])
        wanted_flat, found_flat = _flat(wanted), _flat(found)
        margins = decisive(np.abs(2 * wanted_flat - 1), 1)
        labels = (classes * (wanted_flat > 0.5), classes * (found_flat > 0.5))
        yield from overlaps(*labels, owners(expected, self.name), margins, margins)
        yield Measure("relative error", Errors(wanted, found).whole(), Limits(0.25, 0.05, 0.002))

    def noise(self, expected: Answers, actual: Answers) -> float:
        return Errors(self._probabilities(expected), self._probabilities(actual)).whole() ** 2

    def _probabilities(self, answers: Answers) -> Arrays:
        arrays = [array.astype(np.float32) for array in self.arrays(answers)]
        return [(1 + np.tanh(array / 2)) / 2 for array in arrays] if self.logits else arrays


@dataclass(frozen=True)
class Selection(OfOneOutput):
    """Indices whose order, and perhaps number, is incidental: those of TopK, NonZero or NMS."""

    operator: str = "TopK"

    @property
    def aligned(self) -> bool:
        return False

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        count = sum(len(self._members(array)) for array in self.arrays(expected))
        yield Measure("changed members", self.noise(expected, actual), Limits(0.1, 0.02, 0.005), count)

    def noise(self, expected: Answers, actual: Answers) -> float:
        changed = total = 0
        for pair in zip(self.arrays(expected), self.arrays(actual), strict=True):
            wanted, found = map(self._members, pair)
            changed, total = changed + len(wanted ^ found), total + len(wanted) + len(found)
        return changed / max(1, total)

    def _members(self, array: NDArray[Any]) -> set[tuple[int, ...]]:
        if self.operator == "TopK" or array.ndim != 2:
            return {(*place[:-1], int(index)) for place, index in np.ndenumerate(array)}
        # A row of NMS, or a column of NonZero, gives the coordinates of one element.
        return set(map(tuple, (array.T if self.operator == "NonZero" else array).tolist()))


def decisive(margins: Reals, usual: float) -> Reals:
    """How much decisions count, from 0 for a tie to 1."""
    return np.minimum(margins / (_NEAR_TIE * usual), 1) if usual > 0 else np.ones_like(margins)


def owners(answers: Answers, name: str, axis: int | None = None) -> NDArray[np.intp]:
    """The sample that each element of an output belongs to, or each vector along `axis`."""
    found, first = [], 0
    for answer in answers:
        array = answer[name]
        count = array.size // (1 if axis is None else array.shape[axis])
        found.append(first + np.arange(count) * answer.samples // max(1, count))
        first += answer.samples
    return np.concatenate(found)


def overlaps(
    wanted: NDArray[Any], found: NDArray[Any], samples: NDArray[np.intp], margins: Reals, costs: Reals
) -> Iterator[Measure]:
    """1 - IoU of the worst class, and of all but the commonest together, which is often the background.

    A decision counts by its entry in `margins`, and a change of it by that in `costs`.
    """
    if not len(wanted):
        return
    classes, inverse = np.unique(np.concatenate([wanted, found]), return_inverse=True)
    wanted, found = np.split(inverse, 2)

    def by_class(labels: NDArray[Any], weights: Reals) -> Reals:
        return np.bincount(labels, weights, len(classes)).astype(float)

    costs = costs * (wanted != found)
    lost, gained, sizes = by_class(wanted, costs), by_class(found, costs), by_class(wanted, margins)
    count = int(samples.max()) + 1
    prior = _FEW_DECISIONS + _FEW_PIXELS * len(wanted) / count
    union = np.maximum(sizes, lost) + gained + prior
    if len(wanted) > count:  # with one decision a sample, the share that changed says the same
        others = np.arange(len(classes)) != sizes.argmax()
        error = costs.sum() / (sizes[others].sum() + gained[others].sum() + prior)
        yield Measure("1 - IoU of the foreground", error, _FOREGROUND, sizes[others].sum() + prior)

    shown = np.bincount(np.unique(wanted * count + samples) // count, minlength=len(classes))
    errors, allowed = (lost + gained) / union, _CLASS + _LONE_CLASS / np.maximum(shown, 1)
    worst = int(np.argmax(errors / allowed))
    limits = Limits(*[allowed[worst]] * 3)
    yield Measure("1 - IoU of a class", errors[worst], limits, where=f"class {classes[worst]}")


def _flat(arrays: Arrays) -> NDArray[Any]:
    return np.concatenate([array.ravel() for array in arrays])


def _channels(array: NDArray[Any]) -> NDArray[np.intp]:
    """1, 2, ... along the shorter of the two axes that may hold a map's channels."""
    if array.ndim < 4:
        return np.ones((), np.intp)
    axis = 1 if array.shape[1] <= array.shape[-1] else array.ndim - 1
    return np.arange(1, array.shape[axis] + 1).reshape(-1, *(1,) * (array.ndim - axis - 1))
