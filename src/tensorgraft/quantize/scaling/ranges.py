"""Range methods: how much of a tensor's range to keep, so that the rest is stored in finer steps."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np

from tensorgraft.quantize.histograms import BINS, BINS_AN_OCTAVE
from tensorgraft.quantize.statistics import Reals, Statistics

Method = Literal["auto", "minmax", "percentile", "entropy", "mse"]

PERCENTILE = 99.99
_EVEN_BINS = 2048


def kept_fraction(statistics: Statistics, reach: Reals, levels: int, method: Method) -> float:
    """The share of `reach` to keep: one number for the tensor, though each channel has its own reach.

    `reach` is the largest magnitude that a channel can store, and `levels` the steps from 0 to there.
    """
    if method in ("auto", "minmax") or not statistics.histogram[:, :-1].any():
        return 1.0
    return min(_METHODS[method](_pooled(statistics, reach), levels) / _EVEN_BINS, 1.0)


def _pooled(statistics: Statistics, reach: Reals) -> Reals:
    """Counts of all channels' magnitudes, in equal bins from 0 to their reach. Zeros fit any range."""
    centres = np.maximum(statistics.centres[:-1], np.finfo(np.float32).tiny)
    octaves = np.log2(reach)[:, None] - np.log2(centres)
    bins = np.clip(BINS_AN_OCTAVE * octaves, 0, BINS - 1).astype(np.intp)
    counts = np.bincount(bins.ravel(), statistics.histogram[:, :-1].ravel(), BINS)
    edges = 2 ** (np.arange(-BINS, 1) / BINS_AN_OCTAVE)
    below: Reals = np.interp(np.linspace(0, 1, _EVEN_BINS + 1), edges, np.cumsum([0, *counts[::-1]]))
    return below[1:] - below[:-1]


def _percentile(counts: Reals, levels: int) -> int:
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * PERCENTILE / 100)) + 1


def _least_error(counts: Reals, levels: int) -> int:
    """The range with the least squared error from rounding and clipping together."""
    limits = np.arange(1.0, len(counts) + 1)
    moments = (counts * (limits - 0.5) ** power for power in range(3))
    clipped, first, second = (moment.sum() - np.cumsum(moment) for moment in moments)
    rounding = (counts.sum() - clipped) * (limits / levels) ** 2 / 12
    return int(np.argmin(rounding + second - 2 * limits * first + limits**2 * clipped)) + 1


def _entropy(counts: Reals, levels: int) -> int:
    """The range whose levels lose the least information (Kullback-Leibler divergence)."""

    def divergence(kept: int) -> float:
        level = np.arange(kept) * levels // kept
        real = counts[:kept].copy()
        filled = real > 0
        stored = filled * (np.bincount(level, real) / np.maximum(np.bincount(level, filled), 1))[level]
        real[-1] += counts[kept:].sum()
        present = real > 0
        # Clipped values may land in a bin that was empty; the floor keeps their cost finite.
        return float(real[present] @ np.log(real[present] / np.maximum(stored[present], 1e-4)))

    return min(range(len(counts), levels - 1, -16), key=divergence)


# Each takes counts in equal bins and the number of levels, and says how many bins to keep.
_METHODS: Mapping[Method, Callable[[Reals, int], int]] = {
    "percentile": _percentile,
    "entropy": _entropy,
    "mse": _least_error,
}
