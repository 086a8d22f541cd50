"""Range methods: how much of a tensor's range to keep, so that the rest is stored in finer steps."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tensorgraft.quantize.statistics import BINS, BINS_AN_OCTAVE, Statistics

Method = Literal["auto", "minmax", "percentile", "entropy", "mse"]
Counts = NDArray[np.float64]  # of magnitudes, in equal bins from 0 to the whole range

PERCENTILE = 99.99
_EVEN_BINS = 2048


def kept_fraction(statistics: Statistics, reach: NDArray[np.float32], levels: int, method: Method) -> float:
    """The share of `reach` to keep: one number for the tensor, though each channel has its own reach.

    `reach` is the largest magnitude that a channel can store, and `levels` the steps from 0 to there.
    """
    if method == "minmax" or not statistics.histogram[:, :-1].any():
        return 1.0
    return _METHODS[method](_pooled(statistics, reach), levels) / _EVEN_BINS


def _pooled(statistics: Statistics, reach: NDArray[np.float32]) -> Counts:
    """The magnitudes of all channels as shares of their reach. Zeros are left out: every range holds them."""
    # Bins are close to even in the logarithm, so dividing a channel by its reach slides its counts along.
    octaves = np.log2(reach.max() / reach)
    bins = np.maximum(np.arange(BINS - 1) - np.rint(BINS_AN_OCTAVE * octaves).astype(int)[:, None], 0)
    counts = np.bincount(bins.ravel(), statistics.histogram[:, :-1].ravel(), BINS - 1)
    edges = np.minimum(statistics.edges[BINS - 1 :: -1] / reach.max(), 1)
    below = np.interp(np.arange(_EVEN_BINS) / _EVEN_BINS, edges, np.cumsum([0, *counts[::-1]]))
    return np.diff(below, append=counts.sum())


def _percentile(counts: Counts, levels: int) -> int:
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * PERCENTILE / 100)) + 1


def _squared_errors(counts: Counts, levels: int) -> tuple[Counts, Counts]:
    """The error of rounding and that of clipping, when the first 1, 2, ... bins are kept."""
    limits = np.arange(1.0, len(counts) + 1)
    centres = limits - 0.5
    beyond, first, second = (
        np.cumsum((counts * centres**p)[::-1])[::-1] - counts * centres**p for p in range(3)
    )
    rounding = (counts.sum() - beyond) * (limits / levels) ** 2 / 12
    return rounding, second - 2 * limits * first + limits**2 * beyond


def _least_error(counts: Counts, levels: int) -> int:
    return int(np.argmin(sum(_squared_errors(counts, levels)))) + 1


_CLIPPING_WEIGHT = 16
_WORTHWHILE = 0.5


def _automatic(counts: Counts, levels: int) -> int:
    """Clip only far outliers. Large values carry more than their share, and new data brings larger ones."""
    rounding, clipping = _squared_errors(counts, levels)
    errors = rounding + _CLIPPING_WEIGHT * clipping
    return int(np.argmin(errors)) + 1 if errors.min() < _WORTHWHILE * errors[-1] else len(counts)


def _entropy(counts: Counts, levels: int) -> int:
    """The range whose levels lose the least information (Kullback-Leibler divergence), as in TensorRT."""

    def divergence(kept: int) -> float:
        level = np.arange(kept) * levels // kept
        real = counts[:kept].copy()
        filled = real > 0
        stored = filled * (np.bincount(level, real) / np.maximum(np.bincount(level, filled), 1))[level]
        real[-1] += counts[kept:].sum()
        present = real > 0
        if not stored[present].all():
            return np.inf
        real, stored = real[present] / real.sum(), stored[present] / stored.sum()
        return float(real @ np.log(real / stored))

    return min(range(len(counts), levels - 1, -16), key=divergence)


_METHODS: Mapping[Method, Callable[[Counts, int], int]] = {
    "auto": _automatic,
    "percentile": _percentile,
    "entropy": _entropy,
    "mse": _least_error,
}
