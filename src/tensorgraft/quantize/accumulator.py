"""Gathering one tensor's `Statistics` from many arrays, in place and on several threads."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgraft.quantize import histograms, sketches
from tensorgraft.quantize.histograms import BIN_SHIFT, BINS
from tensorgraft.quantize.statistics import MOST_PAIRED, Floats, Reals, Statistics, extremes, is_sketched

_EXTREME_MASK = (1 << 18) - 1  # the bits of an extreme that are rounded away
_INFINITE = int(np.float32(np.inf).view(np.int32)) >> BIN_SHIFT
_MOST_UNSORTED = 32  # arrays


class Sums(NamedTuple):
    """What an array adds beside its histogram. These round, so they are added in the data's order."""

    lows: Floats  # a row for each sample
    highs: Floats
    total: Reals
    products: Reals | None


class Accumulator:
    """Any thread may `count` an array. One thread then passes each result to `add`."""

    def __init__(self) -> None:
        self._counts: histograms.Counts | None = None
        self._top = 0
        self._lock = threading.Lock()
        self._lows, self._highs = list[Floats](), list[Floats]()
        self._total: Reals | float = 0.0
        self._products: Reals | None = None

    def count(
        self,
        values: NDArray[Any],
        axis: int,
        *,
        factor: bool = False,
        samples: int | None = None,
        counted: NDArray[np.bool_] | None = None,
    ) -> Sums | None:
        """Count a non-empty array with channels along `axis`. None if it is not finite or differs in width.

        The axes before that hold so many `samples` in turn, by default as many as the first is long.
        `counted` has the shape of those axes, and is False where there is only padding.
        """
        rows, channels = math.prod(values.shape[:axis]), values.shape[axis]
        tokens = values.ndim > 2 and axis == values.ndim - 1
        samples = math.gcd(samples or len(values), rows)
        values = np.ascontiguousarray(values, np.float32).reshape(samples, rows // samples, channels, -1)
        where = True if counted is None else counted.reshape(samples, -1, 1, 1)
        lows = values.min(axis=(1, 3), initial=0, where=where)
        highs = values.max(axis=(1, 3), initial=0, where=where)
        largest = np.abs([lows.min(), highs.max()]).max()
        if (top := (int(largest.view(np.uint32)) + _EXTREME_MASK) >> BIN_SHIFT) >= _INFINITE:
            return None
        values = values.reshape(rows, channels, -1)[slice(None) if counted is None else counted.ravel()]
        with self._lock:
            if self._counts is None:
                self._counts, self._top = np.zeros((channels, 2, BINS), np.int64), top
            elif len(self._counts) != channels:
                return None
            elif top > self._top:
                self._counts, self._top = histograms.shifted(self._counts, top - self._top), top
            histograms.count(np.ascontiguousarray(values), self._top, self._counts)
        total = values.sum(axis=(0, 2), dtype=np.float64)
        return Sums(lows, highs, total, _products(values, tokens=tokens) if factor else None)

    def add(self, sums: Sums) -> None:
        if not self._lows:
            self._products = sums.products
        elif self._products is not None and sums.products is not None:
            self._products += sums.products
        else:
            self._products = None
        self._total = self._total + sums.total
        self._lows.append(sums.lows)
        self._highs.append(sums.highs)
        if len(self._lows) > _MOST_UNSORTED:
            low, high, next_low, next_high = self._extremes()
            self._lows, self._highs = [low[None], next_low[None]], [high[None], next_high[None]]

    def statistics(self) -> Statistics:
        """Once all that was counted has been added."""
        assert self._counts is not None
        positive, negative = self._counts.swapaxes(0, 1)
        total = np.asarray(self._total)
        return Statistics(*self._extremes(), total, positive + negative, positive - negative, self._products)

    def _extremes(self) -> tuple[Floats, Floats, Floats, Floats]:
        return extremes(_round_away(np.concatenate(self._lows)), _round_away(np.concatenate(self._highs)))


def _products(values: Floats, *, tokens: bool) -> Reals | None:
    if tokens and is_sketched(values.shape[1]):
        rows = values[..., 0].astype(np.float64)
        return rows.T @ (rows @ sketches.probes(values.shape[1]))
    if values.shape[1] > MOST_PAIRED:
        return None
    rows = values.transpose(1, 0, 2).astype(np.float64, order="C").reshape(values.shape[1], -1)
    return rows @ rows.T


def _round_away(values: Floats) -> Floats:
    """Keep six bits: an extreme is then no sample's own value, and ignores rounding noise in the model."""
    return ((values.view(np.uint32) + _EXTREME_MASK) & ~np.uint32(_EXTREME_MASK)).view(np.float32)
