"""What calibration keeps of one tensor: fixed in size, and the same however the data was cut or ordered."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.quantize import sketches
from tensorgraft.quantize.histograms import BIN_SHIFT, BINS, shifted

Reals = NDArray[np.float64]
Floats = NDArray[np.float32]

_FEW_VALUES = 16
_PILE = 64  # values in the highest bin, which no thinning tail would put there
MOST_PAIRED = 256  # channels; wider tensors would cost much time and space for little
_MOST_SKETCHED = 1024  # channels of a token; rounding the weights of more would take seconds a layer


@dataclass(frozen=True, eq=False)
class Statistics:
    """Each array has a row for each channel."""

    low: NDArray[np.float32]  # never above 0
    high: NDArray[np.float32]  # never below 0
    # The extremes once the sample that set each is left out. They show how far new data may go beyond.
    next_low: NDArray[np.float32]
    next_high: NDArray[np.float32]
    total: NDArray[np.float64]
    histogram: NDArray[np.int64]  # from the largest magnitude down; the last bin reaches 0
    signs: NDArray[np.int64]  # the histogram with each negative value counted as -1
    # If weights multiply them, the sum of each channel times each other; or that times `sketches.probes`.
    products: Reals | None = None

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
        return (keys << BIN_SHIFT).view(np.float32)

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
    def is_sketched(self) -> bool:
        return self.products is not None and self.products.shape != (self.channels, self.channels)

    @property
    def covariance(self) -> Reals | None:
        if self.products is None:
            return None
        mean = self.total / self.count
        if not self.is_sketched:
            return self.products / self.count - np.outer(mean, mean)
        sketch = self.products / self.count - np.outer(mean, mean @ sketches.probes(self.channels))
        return sketches.covariance(sketch, self.variance)

    def is_capped(self, sign: int) -> bool:
        """Whether values of this sign pile up at the tensor's extreme, as they do at a clamp."""
        counts = np.trim_zeros((self.histogram + sign * self.signs)[:, :-1].sum(axis=0) // 2, "f")
        return bool(len(counts) and counts[0] >= max(4, min(counts[1:2].sum(), _PILE)))

    def noise(self, steps: NDArray[np.float32]) -> Reals:
        """The mean squared error of rounding each channel to its step. No value loses more than itself."""
        squares = np.minimum(self.centres[:-1] ** 2, steps[:, None].astype(np.float64) ** 2 / 12)
        return np.asarray((self.histogram[:, :-1] * squares).sum(axis=1) / max(self.count, 1))

    def drift(self, steps: NDArray[np.float32]) -> NDArray[np.float32]:
        """The mean error of rounding each channel to its step, with values spread evenly over each bin.

        It matters where most values lie within a step or so of 0, as they do behind a gate.
        """
        edges = self.edges[:-1].astype(np.float64) / steps[:, None]
        area = -np.square(edges - np.rint(edges)) / 2  # under the error, from 0 to each edge
        width = np.diff(edges)
        error = np.divide(np.diff(area), width, out=np.zeros_like(width), where=width != 0)
        return np.asarray((self.signs[:, :-1] * error).sum(axis=1) * steps / max(self.count, 1), np.float32)

    def merge(self, other: "Statistics") -> "Statistics":
        low, high, *_ = found = extremes(
            np.array([self.low, self.next_low, other.low, other.next_low]),
            np.array([self.high, self.next_high, other.high, other.next_high]),
        )
        ours, theirs = (_top(low, high) - _top(part.low, part.high) for part in (self, other))
        histogram = shifted(self.histogram, ours) + shifted(other.histogram, theirs)
        signs = shifted(self.signs, ours) + shifted(other.signs, theirs)
        products = None if self.products is None or other.products is None else self.products + other.products
        return Statistics(*found, self.total + other.total, histogram, signs, products)

    def is_sound(self) -> bool:
        """Whether some data could have given these arrays, as those of a damaged file may not."""
        rows = len(self.low)
        forms: list[tuple[NDArray[Any] | None, Any, tuple[int, ...]]] = [
            (self.low, np.float32, (rows,)),
            (self.high, np.float32, (rows,)),
            (self.next_low, np.float32, (rows,)),
            (self.next_high, np.float32, (rows,)),
            (self.total, np.float64, (rows,)),
            (self.histogram, np.int64, (rows, BINS)),
            (self.signs, np.int64, (rows, BINS)),
            (self.products, np.float64, (rows, sketches.WIDTH if is_sketched(rows) else rows)),
        ]
        if not rows or any(a is not None and (a.dtype, a.shape) != (kind, shape) for a, kind, shape in forms):
            return False
        if not (0 <= self.histogram.min() <= self.histogram.max() < 2**55):
            return False
        most = 2 * self.count * self.largest  # of any sum, with room for rounding
        most_product = most * self.largest * (rows if self.is_sketched else 1)
        return bool(
            math.isfinite(most)
            and (
                np.diff([self.low, self.next_low, np.zeros(rows), self.next_high, self.high], axis=0) >= 0
            ).all()
            and (self.histogram.sum(axis=1) == self.count).all()
            and (np.abs(self.total) <= most).all()
            and ((-self.histogram <= self.signs) & (self.signs <= self.histogram)).all()
            and (self.products is None or (self.count and (np.abs(self.products) <= most_product).all()))
        )

    def anonymous(self) -> "Statistics":
        """These statistics, or only the whole tensor's extremes if each channel has seen few values.

        A few values say little about a channel, and its statistics would all but spell them out. So would
        the products of channels, unless there are many more values than products for each.
        """
        if self.count >= _FEW_VALUES:
            enough = self.products is None or self.count >= _FEW_VALUES * self.products.shape[1]
            return self if enough else replace(self, products=None)
        low, high = np.full_like(self.low, self.low.min()), np.full_like(self.high, self.high.max())
        nothing = np.zeros_like(self.histogram)
        return Statistics(low, high, low, high, np.zeros_like(self.total), nothing, nothing)


def extremes(lows: Floats, highs: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """From a row for each sample: the lowest, the highest, the next lowest and the next highest."""
    lows, highs = (np.sort(np.concatenate([rows, np.zeros_like(rows[:1])]), axis=0) for rows in (lows, highs))
    return lows[0].copy(), highs[-1].copy(), lows[1].copy(), highs[-2].copy()


def is_sketched(channels: int) -> bool:
    return MOST_PAIRED < channels <= _MOST_SKETCHED


def _top(low: NDArray[np.float32], high: NDArray[np.float32]) -> int:
    """The leading bits of the largest magnitude, which name the first bin."""
    return int(np.abs([low.min(), high.max()]).max().view(np.int32)) >> BIN_SHIFT
