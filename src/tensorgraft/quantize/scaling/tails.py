"""Extrapolates each channel's tail, to estimate how far values that calibration has not seen will reach.

Tails are taken to be of Weibull type: the value that one draw in N exceeds grows as `log(N) ** shape`. The
shape is about 0.5 for normal values, 1 for exponential ones, and more for log-normal ones such as amounts.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tensorgraft.quantize.statistics import Reals, Statistics

_DRAWS = 1e7  # as a fit near the bulk falls short, this holds the largest of some 20,000 samples
_LARGEST = 12  # values of a channel, from which its shape is estimated
_LIGHT = 0.15  # the mean log ratio of a channel's two largest values, up to which the usual headroom does
_MOST_ROOM = 16  # times the largest value seen. More would leave too few levels for the rest
_STANDING_OUT = 0.7  # of a shape
_LONG, _SKEWED = 1.1, 2  # a shape and a skewness. An exponential tail has 1 and 2


def reach(statistics: Statistics, sign: int, samples: int) -> Reals:
    """For each channel, the magnitude that values of this sign should be expected to reach."""
    both = (statistics.high, statistics.next_high) if sign > 0 else (statistics.low, statistics.next_low)
    largest, second = np.abs(both, dtype=np.float64)
    # No tail is taken to be lighter than a normal one. Channels that keep far from 0 grow from their mean.
    start = np.maximum(sign * statistics.mean, 0)
    found = start + (largest - start) * max(1, math.sqrt(math.log(_DRAWS) / math.log(statistics.count + 16)))
    if statistics.count > samples and second.any():
        # A sample's many values rise together, so only the extremes of different samples show the tail.
        spacing = np.log(largest[second > 0] / second[second > 0]).mean()
        found = np.maximum(found, largest * min(math.exp(4 * (spacing - _LIGHT)), _MOST_ROOM / 4))
    elif (fit := _fit(statistics, sign))[1].any():
        shapes, threshold, rarity = fit
        # One channel's estimate is rough, so it counts only where it stands out.
        usual = np.median(shapes[threshold > 0])
        shapes = np.where(shapes > usual + _STANDING_OUT, shapes, usual)
        found = np.maximum(found, threshold * (math.log(_DRAWS) / rarity) ** shapes)
    return np.asarray(found.clip(max=largest.max() if statistics.is_capped(sign) else _MOST_ROOM * largest))


def long_tailed(statistics: Statistics) -> NDArray[np.bool_]:
    """The channels with a tail heavier than an exponential one. The fit alone is often wrong by chance."""
    if not statistics.count:
        return np.zeros(statistics.channels, bool)
    found, mean = [], statistics.mean[:, None].astype(np.float64)
    sides = {
        sign: _counts(statistics, sign) * (sign * statistics.centres[:-1] - mean) ** 3 for sign in (-1, 1)
    }
    zeros = statistics.histogram[:, -1] * -(mean[:, 0] ** 3)
    third = (sides[-1].sum(axis=1) + sides[1].sum(axis=1) + zeros) / statistics.count
    # Zeros alone skew a column. Where there are few, any tail that is not cut short will do.
    dense = statistics.histogram[:, -1] < statistics.count / 4
    for sign in sides:
        skewed = sign * third > _SKEWED * statistics.variance**1.5
        shapes, threshold, _ = _fit(statistics, sign)
        largest = np.abs(statistics.high if sign > 0 else statistics.low)
        lone = largest > 1.1 * np.abs(statistics.next_high if sign > 0 else statistics.next_low)
        spread = dense & (lone | (largest > 2 * threshold) & (threshold > 0) & (shapes > 0.5))
        found.append(skewed & (spread | (shapes > _LONG)) & (not statistics.is_capped(sign)))
    return np.asarray(found[0] | found[1])


def _counts(statistics: Statistics, sign: int) -> Reals:
    return (statistics.histogram + sign * statistics.signs)[:, :-1] / 2


def _fit(statistics: Statistics, sign: int) -> tuple[Reals, Reals, Reals]:
    """By channel: the shape, the threshold that the largest values exceed, and the log of its rarity.

    This is Hill's estimator, on the histogram. The threshold is 0 where a channel has too few values.
    """
    counts = _counts(statistics, sign)
    present, above = counts.sum(axis=1), np.cumsum(counts, axis=1)
    taken = np.minimum(_LARGEST, present // 4)
    centres = np.maximum(statistics.centres[:-1], np.finfo(np.float32).tiny)
    threshold = centres[(above > taken[:, None]).argmax(axis=1)]
    excess = (counts * np.log(np.maximum(centres / threshold[:, None], 1))).sum(axis=1)
    usable = taken >= _LARGEST // 2
    rarity = np.log(np.maximum(present, 4) / np.maximum(taken, 1))
    # For such a tail, the mean log excess is about shape / (rarity + 0.9). But this near the bulk, a normal
    # tail looks heavier than it is further out, at 0.8, and a log-normal one lighter.
    local = excess / np.maximum(taken, 1) * (rarity + 0.9)
    return usable * np.maximum(0.5 + 1.5 * (local - 0.8), 0.5), usable * threshold, rarity
