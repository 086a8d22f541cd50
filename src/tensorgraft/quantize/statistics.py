"""What calibration keeps of one tensor: fixed in size, and the same however the data was cut or ordered.

Magnitudes are counted by the leading bits of their float32 form. Bins therefore have power-of-two widths
and edges that no data moves: a larger value only pushes the smallest bins into the last one.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]

BINS = 128
BINS_AN_OCTAVE = 8
_BIN_SHIFT = 20  # leaves the exponent and three bits of the fraction
_EXTREME_MASK = (1 << 18) - 1  # the bits of an extreme that are rounded away
_FEW_VALUES = 16
_MOST_PAIRED = 256  # channels; wider tensors would cost much time and space for little


@dataclass(frozen=True, eq=False)
class Statistics:
    """Each array has a row for each channel."""

    low: NDArray[np.float32]  # never above 0
    high: NDArray[np.float32]  # never below 0
    total: NDArray[np.float64]
    histogram: NDArray[np.int64]  # from the largest magnitude down; the last bin reaches 0
    # Only for a tensor that is multiplied by weights:
    signs: NDArray[np.int64] | None = None  # the histogram with each negative value counted as -1
    products: Reals | None = None  # the sum of each channel times each other

    @classmethod
    def measure(cls, values: NDArray[Any], axis: int, *, factor: bool = False) -> "Statistics | None":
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
        total = values.sum(axis=(0, 2), dtype=np.float64)
        if not factor:
            return cls(low, high, total, _counts(bins, channels))
        if low.any():
            bins += (values < 0) * np.int32(channels * BINS)
        positive, negative = np.split(_counts(bins, 2 * channels), 2)
        return cls(low, high, total, positive + negative, positive - negative, _products(values))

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

    @property
    def covariance(self) -> Reals | None:
        mean = self.total / max(self.count, 1)
        return None if self.products is None else self.products / self.count - np.outer(mean, mean)

    def noise(self, steps: NDArray[np.float32]) -> Reals:
        """The mean squared error of rounding each channel to its step. No value loses more than itself."""
        squares = np.minimum(self.centres[:-1] ** 2, steps[:, None].astype(np.float64) ** 2 / 12)
        return np.asarray((self.histogram[:, :-1] * squares).sum(axis=1) / max(self.count, 1))

    def drift(self, steps: NDArray[np.float32]) -> NDArray[np.float32]:
        """The mean error of rounding each channel to its step, with values spread evenly over each bin.

        It matters where most values lie within a step or so of 0, as they do behind a gate.
        """
        if self.signs is None:
            return np.zeros_like(steps)
        edges = self.edges[:-1].astype(np.float64) / steps[:, None]
        area = -np.square(edges - np.rint(edges)) / 2  # under the error, from 0 to each edge
        width = np.diff(edges)
        error = np.divide(np.diff(area), width, out=np.zeros_like(width), where=width != 0)
        return np.asarray((self.signs[:, :-1] * error).sum(axis=1) * steps / self.count, np.float32)

    def merge(self, other: "Statistics") -> "Statistics":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)

        def joined(*counts: NDArray[np.int64]) -> NDArray[np.int64]:
            both = np.zeros_like(self.histogram)
            for part, own in zip((self, other), counts, strict=True):
                shift = min(_top(low, high) - _top(part.low, part.high), BINS - 1)
                both[:, shift:] += own[:, : BINS - shift]
                both[:, -1] += own[:, BINS - shift :].sum(axis=1)
            return both

        signs = None if self.signs is None or other.signs is None else joined(self.signs, other.signs)
        products = None if self.products is None or other.products is None else self.products + other.products
        histogram = joined(self.histogram, other.histogram)
        return Statistics(low, high, self.total + other.total, histogram, signs, products)

    def is_sound(self) -> bool:
        """Whether some data could have given these arrays, as those of a damaged file may not."""
        rows = len(self.low)
        forms: list[tuple[NDArray[Any] | None, Any, tuple[int, ...]]] = [
            (self.low, np.float32, (rows,)),
            (self.high, np.float32, (rows,)),
            (self.total, np.float64, (rows,)),
            (self.histogram, np.int64, (rows, BINS)),
            (self.signs, np.int64, (rows, BINS)),
            (self.products, np.float64, (rows, rows)),
        ]
        if not rows or any(a is not None and (a.dtype, a.shape) != (kind, shape) for a, kind, shape in forms):
            return False
        if not (0 <= self.histogram.min() <= self.histogram.max() < 2**55):
            return False
        most = 2 * self.count * self.largest  # of any sum, with room for rounding
        return bool(
            math.isfinite(most)
            and self.low.max() <= 0 <= self.high.min()
            and (self.histogram.sum(axis=1) == self.count).all()
            and (np.abs(self.total) <= most).all()
            and (
                self.signs is None or ((-self.histogram <= self.signs) & (self.signs <= self.histogram)).all()
            )
            and (
                self.products is None or (self.count and (np.abs(self.products) <= most * self.largest).all())
            )
        )

    def anonymous(self) -> "Statistics":
        """These statistics, or only the whole tensor's extremes if each channel has seen few values.

        A few values say little about a channel, and its statistics would all but spell them out. So would
        the products of channels, unless there are many more values than channels.
        """
        if self.count >= _FEW_VALUES:
            return self if self.count >= _FEW_VALUES * self.channels else replace(self, products=None)
        low, high = np.full_like(self.low, self.low.min()), np.full_like(self.high, self.high.max())
        return Statistics(low, high, np.zeros_like(self.total), np.zeros_like(self.histogram))


def _counts(bins: NDArray[np.int32], rows: int) -> NDArray[np.int64]:
    return np.bincount(bins.ravel(), minlength=rows * BINS).reshape(rows, BINS)


def _products(values: NDArray[np.float32]) -> Reals | None:
    if values.shape[1] > _MOST_PAIRED:
        return None
    rows = values.transpose(1, 0, 2).astype(np.float64, order="C").reshape(values.shape[1], -1)
    return rows @ rows.T


def _top(low: NDArray[np.float32], high: NDArray[np.float32]) -> int:
    """The leading bits of the largest magnitude, which name the first bin."""
    return int(np.abs([low.min(), high.max()]).max().view(np.int32)) >> _BIN_SHIFT


def _round_away(extremes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Keep six bits: an extreme is then no sample's own value, and ignores rounding noise in the model."""
    rounded = ((extremes.view(np.uint32) + _EXTREME_MASK) & ~np.uint32(_EXTREME_MASK)).view(np.float32)
    return np.where(np.isfinite(extremes), rounded, extremes)
