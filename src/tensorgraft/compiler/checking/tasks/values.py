"""Numbers of no known meaning. Each part is judged on its own scale, so that none can hide another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tensorgraft.compiler.checking.tasks.task import (
    Answers,
    Arrays,
    Limits,
    Measure,
    OfOneOutput,
    Reals,
    is_real,
    ratio,
    steady_axes,
)

WHOLE = Limits(0.05, 0.01, 0.002)
_PARTS = Limits(0.05, 0.05, 0.01)
_HIDDEN = Limits(0.5, 0.05, 0.002)

_ENOUGH = 8  # values, to take a mean of
_ULPS = 2  # of the output's own type, which are no error
_FILL = 1000  # times the usual magnitude, from which a repeated extreme is a mask's fill value
_PEAKS = 0.002  # the share of values that count as peaks
_AT_REST = 0.25  # of its neighbours' peak, under which a channel behind an activation never fired

Ending = Literal["linear", "activation", "probability"]


@dataclass(frozen=True)
class Values(OfOneOutput):
    ending: Ending = "linear"
    varied: bool = True  # whether the samples differ as real ones do, so that what they share is no signal
    slack: float = 1  # a factor on the tolerances

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        errors = Errors(self.arrays(expected), self.arrays(actual))
        yield Measure("relative error", errors.whole(), WHOLE.times(self.slack))
        limits = _PARTS.times(self.slack)
        if (peaks := errors.peaks()) is not None:
            yield Measure("relative error of a part", peaks, limits.times(2), where="the largest values")
        for axis, (parts, counts) in self._parts(errors, expected).items():
            where = f"the mean over axis {axis}"
            yield Measure("relative error of a part", math.sqrt(np.mean(parts**2)), limits, where=where)
            # The worst of many parts lies far above their mean, and one that few values carry is noisy.
            least = 3 if self.ending != "linear" and len(parts) >= _ENOUGH else 1.2  # some seldom fire
            allowed = np.clip(math.sqrt(len(parts) / 4), least, 5) * (1 + 2 / counts)
            worst = int(np.argmax(parts / allowed))
            where = f"index {worst} of axis {axis}"
            yield Measure("relative error of a part", parts[worst], limits.times(allowed[worst]), where=where)

    def noise(self, expected: Answers, actual: Answers) -> float:
        errors = Errors(self.arrays(expected), self.arrays(actual))
        parts = [float(np.mean(parts**2)) for parts, _ in self._parts(errors, expected).values()]
        return float(np.mean([errors.whole() ** 2, *parts]))

    def _parts(self, errors: "Errors", expected: Answers) -> dict[int, tuple[Reals, Reals]]:
        arrays = self.arrays(expected)
        by_sample = all(a.shape[:1] == (answer.samples,) for a, answer in zip(arrays, expected, strict=True))
        total = sum(array.size for array in arrays)
        return {
            axis: errors.along(axis, self.ending, centred=self.varied, by_sample=by_sample)
            for axis in steady_axes(arrays)
            if (axis or not by_sample) and total >= _ENOUGH * arrays[0].shape[axis]
        }


@dataclass(frozen=True)
class HiddenState(OfOneOutput):
    """Features beside the outputs of a task. They must not be ruined, and the task decides the rest."""

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        error = Errors(self.arrays(expected), self.arrays(actual)).whole()
        yield Measure("relative error, as a hidden state", error, _HIDDEN)

    def noise(self, expected: Answers, actual: Answers) -> float:
        return Errors(self.arrays(expected), self.arrays(actual)).whole() ** 2


class Errors:
    """The differences between two sets of arrays, at the places where the expected value is a real number."""

    def __init__(self, expected: Arrays, actual: Arrays) -> None:
        self._counted, self._values, self._squares = [], [], []
        for wanted, found in zip(expected, actual, strict=True):
            rounding = _ULPS * float(np.spacing(np.ones((), wanted.dtype))) if is_real(wanted) else 0
            e, a = wanted.astype(float), found.astype(float)
            counted = np.isfinite(e) & ~_kept_fill(e, a)
            e, a = np.where(counted, e, 0), np.where(counted, a, 0)
            self._counted.append(counted)
            self._values.append(e)
            self._squares.append(np.square(np.maximum(np.abs(a - e) - rounding * np.abs(e), 0)))
        self._count = int(sum(map(np.count_nonzero, self._counted)))
        self._mean = _total(self._values) / self._count if self._count >= _ENOUGH else 0.0

    def rms(self) -> float:
        return math.sqrt(_total(self._squares) / max(1, self._count))

    def whole(self) -> float:
        """The norm of the error over that of the values' deviation from their mean."""
        signal = _total([np.square(d) for d in self._deviations(self._mean)])
        return math.sqrt(ratio(_total(self._squares), signal or _total([v * v for v in self._values])))

    def peaks(self) -> float | None:
        """The same over the few values that deviate most, which clipping would cut."""
        deviations = np.abs(np.concatenate([d.ravel() for d in self._deviations(self._mean)]))
        if (count := int(_PEAKS * len(deviations))) < _ENOUGH or not deviations.any():
            return None
        chosen = np.argpartition(deviations, -count)[-count:]
        squares = np.concatenate([s.ravel() for s in self._squares])
        return math.sqrt(squares[chosen].sum() / np.square(deviations[chosen]).sum())

    def along(self, axis: int, ending: Ending, *, centred: bool, by_sample: bool) -> tuple[Reals, Reals]:
        """For each index of the axis, the relative error and how many values carry its signal."""

        def reduced(arrays: Arrays, operation: np.ufunc = np.add) -> Reals:
            flat = (np.moveaxis(a, axis, 0).reshape(a.shape[axis], -1) for a in arrays if a.size)
            found: Reals = operation.reduce([operation.reduce(a, axis=1, dtype=float) for a in flat])
            return found

        mean: Reals | float = 0.0
        alike = by_sample and len({values.shape[1:] for values in self._values}) == 1
        if centred and alike and sum(map(len, self._values)) >= _ENOUGH:
            mean = sum(v.sum(0) for v in self._values) / np.maximum(sum(c.sum(0) for c in self._counted), 1)
        elif centred:
            mean = reduced(self._values) / np.maximum(reduced(self._counted), 1)
            mean = mean.reshape(-1, *(1,) * (self._values[0].ndim - axis - 1))
        powers = [np.square(deviation) for deviation in self._deviations(mean)]
        signal, energy = reduced(powers), reduced([v * v for v in self._values])
        counts = np.maximum(signal**2 / np.maximum(reduced([p * p for p in powers]), 1e-300), 1)

        # A constant part has no scale of its own but its value, or else that of its least neighbour.
        varies = signal > 1e-12 * energy
        signal = np.where(varies, signal, energy)
        signal[signal == 0] = signal[signal > 0].min() if signal.any() else 1e-300
        if ending != "linear":
            low, peak = reduced(self._values, np.minimum), reduced(self._values, np.maximum)
            signal = np.maximum(signal, _resting_floor(signal, low, peak, ending))
        return np.sqrt(reduced(self._squares) / signal), counts

    def _deviations(self, mean: Reals | float) -> Arrays:
        return [
            (values - mean) * counted for values, counted in zip(self._values, self._counted, strict=True)
        ]


def _resting_floor(signal: Reals, low: Reals, peak: Reals, ending: Ending) -> Reals:
    """A channel that never left the flat end of its activation is judged on its neighbours' scale."""
    floor = np.zeros_like(signal)
    if ending == "probability" and (group := (low >= 0) & (peak <= 1)).any():
        floor[group & (peak < _AT_REST * peak[group].max())] = 0.01 * signal[group].mean()
    if ending != "probability" and len(signal) >= _ENOUGH:
        floor[peak < _AT_REST * np.quantile(peak, 0.75)] = 0.1 * np.quantile(signal, 0.75)
    return floor


def _kept_fill(expected: Reals, actual: Reals) -> NDArray[np.bool_]:
    """Where both hold a mask's huge fill value, which would swamp every other."""
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    extreme: NDArray[np.bool_] = sizes == sizes.max(initial=0)
    others = sizes[~extreme]
    if np.count_nonzero(extreme) < 2 or not others.any() or sizes.max() < _FILL * max(others.max(), 10):
        return np.zeros_like(extreme)
    return extreme & np.isclose(actual, expected, rtol=0.01)


def _total(arrays: list[NDArray[Any]]) -> float:
    return float(sum(array.sum() for array in arrays))
