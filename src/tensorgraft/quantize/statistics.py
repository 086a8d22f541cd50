"""What calibration keeps of one tensor: fixed in size, and the same however the data was cut or ordered.

Magnitudes are counted by the leading bits of their float32 form. Bins therefore have power-of-two widths
and edges that no data moves: a larger value only pushes the smallest bins into the last one.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]

BINS = 128
BINS_AN_OCTAVE = 8
_BIN_SHIFT = 20  # leaves the exponent and three bits of the fraction
_EXTREME_MASK = (1 << 18) - 1  # the bits of an extreme that are rounded away
_FEW_VALUES = 16


@dataclass(frozen=True, eq=False)
class Statistics:
    """Each array has a row for each channel."""

    low: NDArray[np.float32]  # never above 0
    high: NDArray[np.float32]  # never below 0
    total: NDArray[np.float64]
    histogram: NDArray[np.int64]  # from the largest magnitude down; the last bin reaches 0

    @classmethod
    def measure(cls, values: NDArray[Any], axis: int) -> "Statistics | None":
        """The statistics of a non-empty array with channels along `axis`; None if it is not finite."""
        channels = values.shape[axis]
        values = np.ascontiguousarray(values, np.float32).reshape(
            math.prod(values.shape[:axis]), channels, -1
        )
        low = _round_away(values.min(axis=0).min(axis=1, initial=0))
        high = _round_away(values.max(axis=0).max(axis=1, initial=0))
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            return None
        bins = np.abs(values).view(np.int32)
        bins >>= _BIN_SHIFT
        np.subtract(_top(low, high), bins, out=bins)
        np.minimum(bins, BINS - 1, out=bins)
        bins += np.arange(channels, dtype=np.int32)[:, None] * BINS
        histogram = np.bincount(bins.ravel(), minlength=channels * BINS).reshape(channels, BINS)
        return cls(low, high, values.sum(axis=(0, 2), dtype=np.float64), histogram)

    @property
    def channels(self) -> int:
        return len(self.low)

    @property
    def count(self) -> int:
        """How many values each channel has seen."""
        return int(self.histogram[0].sum())

    @property
    def largest(self) -> float:
        """The largest magnitude in any channel."""
        return float(max(-self.low.min(), self.high.max()))

    @property
    def mean(self) -> NDArray[np.float32]:
        return (self.total / max(self.count, 1)).astype(np.float32)

    @property
    def edges(self) -> NDArray[np.float32]:
        """The edges of the bins, falling to 0."""
        keys = np.maximum(_top(self.low, self.high) + 1 - np.arange(BINS + 1, dtype=np.int32), 0)
        keys[-1] = 0
        return (keys << _BIN_SHIFT).view(np.float32)

    @property
    def centres(self) -> Reals:
        edges = self.edges.astype(np.float64)
        return (edges[:-1] + edges[1:]) / 2

    @property
    def variance(self) -> Reals:
        """An estimate from the histogram, which cannot resolve less than a few percent of the mean square."""
        squares: Reals = self.histogram[:, :-1] @ self.centres[:-1] ** 2 / max(self.count, 1)
        return np.maximum(squares - self.mean.astype(np.float64) ** 2, squares / 16)

    def merge(self, other: "Statistics") -> "Statistics":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        histogram = np.zeros_like(self.histogram)
        for part in (self, other):
            shift = min(_top(low, high) - _top(part.low, part.high), BINS - 1)
            histogram[:, shift:] += part.histogram[:, : BINS - shift]
            histogram[:, -1] += part.histogram[:, BINS - shift :].sum(axis=1)
        return Statistics(low, high, self.total + other.total, histogram)

    def anonymous(self) -> "Statistics":
        """These statistics, or only the whole tensor's extremes if each channel has seen few values.

        A few values say little about a channel, and its statistics would all but spell them out.
        """
        if self.count >= _FEW_VALUES:
            return self
        low, high = np.full_like(self.low, self.low.min()), np.full_like(self.high, self.high.max())
        return Statistics(low, high, np.zeros_like(self.total), np.zeros_like(self.histogram))


def _top(low: NDArray[np.float32], high: NDArray[np.float32]) -> int:
    """The leading bits of the largest magnitude, which name the first bin."""
    return int(np.abs([low.min(), high.max()]).max().view(np.int32)) >> _BIN_SHIFT


def _round_away(extremes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Keep six bits: an extreme is then no sample's own value, and ignores rounding noise in the model."""
    rounded = ((extremes.view(np.uint32) + _EXTREME_MASK) & ~np.uint32(_EXTREME_MASK)).view(np.float32)
    return np.where(np.isfinite(extremes), rounded, extremes)
