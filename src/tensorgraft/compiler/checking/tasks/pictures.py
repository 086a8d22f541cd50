"""Outputs that are images to look at, judged by their peak signal-to-noise ratio."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorgraft.compiler.checking.tasks.task import (
    Answers,
    Arrays,
    Limits,
    Measure,
    OfOneOutput,
    is_real,
    ratio,
)
from tensorgraft.compiler.checking.tasks.values import Errors, Values

METRIC = "RMS error over peak"
_SMALLEST_SIDE = 8
_FEWEST_LEVELS = 32  # a map of labels has fewer
_RANGES = ((0, 1), (-1, 1), (0, 255))
_OVERSHOOT = 0.25  # of a range, by which a network's pictures may leave it


def error_at(decibels: float) -> float:
    """The RMS error, as a share of the peak, at this PSNR."""
    return math.pow(10, -decibels / 20)


@dataclass(frozen=True)
class Pictures(OfOneOutput):
    varied: bool = True

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        wanted, found = self.arrays(expected), self.arrays(actual)
        # The range that the pictures use, so that dim ones get no allowance for levels that they lack.
        finite = [array[np.isfinite(array)].astype(float) for array in wanted]
        peak = max(f.max(initial=-np.inf) for f in finite) - min(f.min(initial=np.inf) for f in finite)
        error = ratio(Errors(wanted, found).rms(), max(peak, 0))
        where = f"PSNR {-20 * math.log10(error):.1f} dB" if 0 < error < math.inf else ""
        yield Measure(METRIC, error, Limits(*map(error_at, (40, 50, 54))), where=where)
        # A dark sky would lend its PSNR to ruined stars.
        yield from self._values.measures(expected, actual)

    def noise(self, expected: Answers, actual: Answers) -> float:
        return self._values.noise(expected, actual)

    @property
    def _values(self) -> Values:
        return Values(self.name, varied=self.varied, slack=2)


def look_like_pictures(arrays: Arrays) -> bool:
    """Grey, RGB or RGBA in uint8, or RGB floats that fill one of the usual ranges."""
    first = arrays[0]
    channels = (3,) if is_real(first) else (1, 3, 4)

    def laid_out(shape: tuple[int, ...]) -> bool:
        layouts = (shape[-3:], (*shape[-1:], *shape[-3:-1]))
        return len(shape) > 2 and any(c in channels and min(sides) >= _SMALLEST_SIDE for c, *sides in layouts)

    if not all(array.size and laid_out(array.shape) for array in arrays):
        return False
    if not is_real(first):
        return first.dtype == np.uint8 and len(np.unique(first)) >= _FEWEST_LEVELS
    least, most = float(min(a.min() for a in arrays)), float(max(a.max() for a in arrays))
    return any(
        max(low - least, most - high) <= _OVERSHOOT * (high - low) and most - least > (high - low) / 2
        for low, high in _RANGES
    )
