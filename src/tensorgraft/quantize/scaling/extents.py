"""The values that each channel must be able to hold: more than calibration saw, less what nothing notices."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tensorgraft.ir import reference
from tensorgraft.ir.expression import Constant, Count, walk
from tensorgraft.ir.layer import Pointwise
from tensorgraft.quantize.scaling import tails
from tensorgraft.quantize.statistics import Reals, Statistics

# A channel's extreme is multiplied by a factor, and gains a margin in units of the typical extreme.
_FACTORS = (1, 1.1, 1.25, 1.5, 2)
_MARGINS = (0, *np.geomspace(1 / 16, 4, 13))
_CAUTIOUS = 1.25, 0.5  # for samples that cannot test each other
_MOSTLY = 0.75
_COMMON_FACTOR, _COMMON_QUANTILE = 1.25, 0.95
_COMMON_COST = 2  # how many times the error on calibration's own samples may grow for a common reach
_CLIPPING_WEIGHT = 1.5  # against rounding, whose errors cancel over pixels and tokens
_MOST_UNIT = 64  # times the largest value of any channel
_FEW_VALUES = 1024  # a channel
_ROUNDING_WEIGHT = 8  # against clipping, which headroom mostly undoes where it does harm
_USUAL_PIXELS, _GROWTH = 784, 0.5
_LEAST_KEPT = 0.4  # of an extreme that two samples reached
_TABLE_POINTS = 65


@dataclass(frozen=True, eq=False)
class Extent:
    """For each channel, `low <= 0 <= high`."""

    low: Reals
    high: Reals

    def within(self, limit: Reals) -> "Extent":
        return Extent(np.maximum(self.low, -limit), np.minimum(self.high, limit))


def expected(statistics: Statistics, gain: Reals, *, averaged_over: float = 0, alike: bool = False) -> Extent:
    """The extent to expect of new data, given how strongly the readers weigh each channel.

    Late in a network a channel answers to a few kinds of input, which calibration may have lacked. So all
    extremes are widened by one rule: that with the least error from rounding and clipping, when each sample
    in turn is taken for new data. Where each sample's values are `averaged_over` many pixels before
    any output, the rarest of them are given up first.

    The channels of a transformer may be `alike`: a neuron that calibration left silent fires as strongly as
    the others do once its word comes. Each then gets a common reach at least, unless the samples refute that.
    """
    limit = _worthwhile(statistics, averaged_over) if averaged_over else np.inf
    below, above = sides = [_Side(statistics, sign, gain, limit) for sign in (-1, 1)]
    rounded = statistics.histogram[:, :-1].sum(axis=1)

    def error(*rule: float) -> float:
        step = (below.widened(*rule) + above.widened(*rule)) / 255
        clipped = below.clipped(*rule) + above.clipped(*rule)
        return float(gain**2 @ (rounded * step**2 / 12 + _CLIPPING_WEIGHT * clipped))

    repeated = np.concatenate([side.repeated for side in sides])
    untested = not statistics.count or repeated.sum() > _MOSTLY * len(repeated)
    rule: tuple[float, ...] = _CAUTIOUS if untested else _best_rule(functools.cache(error))
    common = _COMMON_FACTOR, 0, 1
    if alike and not untested and error(*common) < _COMMON_COST * error(*rule):
        rule = common
    return Extent(-below.widened(*rule), above.widened(*rule))


def with_tails(extent: Extent, statistics: Statistics, samples: int) -> Extent:
    """The extent with room for the rare large values that so few samples have not shown."""
    below, above = (tails.reach(statistics, sign, samples) for sign in (-1, 1))
    return Extent(np.minimum(extent.low, -below), np.maximum(extent.high, above))


def _best_rule(error: Callable[[float, float], float]) -> tuple[float, float]:
    """The best margin for the least factor, and downhill from there: a larger one needs no more margin."""
    rules, at = [], min(range(len(_MARGINS)), key=lambda index: error(_FACTORS[0], _MARGINS[index]))
    for factor in _FACTORS:
        while at and error(factor, _MARGINS[at - 1]) < error(factor, _MARGINS[at]):
            at -= 1
        rules.append((factor, _MARGINS[at]))
    return min(rules, key=lambda rule: error(*rule))


class _Side:
    """The magnitudes of a tensor's values of one sign."""

    def __init__(self, statistics: Statistics, sign: int, gain: Reals, limit: Reals | float) -> None:
        both = (statistics.high, statistics.next_high) if sign > 0 else (statistics.low, statistics.next_low)
        self._largest, next_largest = np.abs(both, dtype=np.float64)
        self._kept, self._next_kept = np.minimum([self._largest, next_largest], limit)
        # A channel with small values and large weights is no weak channel.
        self._unit = np.sqrt(np.mean(np.square(self._kept * gain))) / gain
        # One that no weight reads, as after pruning, would get endless room, and coarsen all the others.
        self._unit = np.minimum(self._unit, _MOST_UNIT * self._kept.max())
        silent = statistics.next_low == statistics.next_high  # for all samples but one at the most
        self._least = silent * np.minimum(
            self._unit, np.median(self._kept[~silent]) if not silent.all() else 0
        )
        self._common = np.quantile(self._kept, _COMMON_QUANTILE)
        capped = statistics.count >= _FEW_VALUES and (np.ndim(limit) or statistics.is_capped(sign))
        self._ceiling = self._kept.max() if capped else np.inf
        free = (self._largest > 0) & (self._largest < self._largest.max())
        self.repeated = (next_largest == self._largest)[free]  # as they all are, if each sample came twice

        self._centres = statistics.centres[:-1]
        counts = (statistics.histogram + sign * statistics.signs)[:, :-1] / 2
        values = np.minimum(self._centres, self._largest[:, None])
        self._moments = np.cumsum([counts, counts * values, counts * values * values], axis=2)

    def widened(self, *rule: float) -> Reals:
        return self._reach(self._kept, *rule)

    def clipped(self, *rule: float) -> Reals:
        """Each channel's squared error from clipping the sample that set its extreme, had that been new."""
        reach = self._reach(self._next_kept, *rule)
        bins = np.searchsorted(-self._centres, -reach)
        count, total, squares = self._moments[:, np.arange(len(bins)), bins - 1]
        return np.where(
            (bins > 0) & (reach < self._largest), squares - 2 * reach * total + reach**2 * count, 0
        )

    def _reach(self, extreme: Reals, factor: float, margin: float, common: float = 0) -> Reals:
        reach: Reals = np.maximum(factor * extreme + margin * self._unit, self._least)
        return reach.clip(common * self._common, self._ceiling)


def _worthwhile(statistics: Statistics, pixels: float) -> Reals:
    """For each channel, the limit past which coarser steps for all would cost more than clipping a few."""
    counts, edges = statistics.histogram[:, :-1], statistics.edges[1:-1].astype(np.float64)
    excess = np.cumsum(counts * statistics.centres[:-1], axis=1) - np.cumsum(counts, axis=1) * edges
    # On large maps smooth regions round alike, so their errors do not cancel.
    weight = _ROUNDING_WEIGHT * (pixels / _USUAL_PIXELS) ** _GROWTH
    allowed = weight * counts.sum(axis=1, keepdims=True) * edges / (12 * 255**2)
    second = np.maximum(statistics.next_high, -statistics.next_low)
    limit = statistics.edges[(excess > allowed).argmax(axis=1)]
    return np.asarray(np.maximum(limit, _LEAST_KEPT * second), np.float64)


def reaching(extent: Extent, activation: Pointwise, high: Reals) -> Extent:
    """The extent of an activation's input, raised until the result can reach `high`.

    The input's large negative values hide the tail of its positive ones, which the result shows.
    """
    if len(high) != len(extent.high):
        return extent
    points = np.linspace(extent.high, np.maximum(extent.high, 2 * high), _TABLE_POINTS)
    table = _table(activation, {activation.reads[0]: points[None]}, points)
    if table is None:
        return extent
    first = (table[0] >= high).argmax(axis=0, keepdims=True)
    return Extent(extent.low, np.take_along_axis(points, first, axis=0).ravel())


def _table(layer: Pointwise, values: Mapping[str, Reals], points: Reals) -> Reals | None:
    """The layer's results at the points, if they are finite and the same at every pixel."""
    if any(
        isinstance(n, Count) or (isinstance(n, Constant) and n.value.ndim > 1) for n in walk(layer.epilogue)
    ):
        return None
    with np.errstate(all="ignore"):
        table = reference.evaluate(layer.epilogue, None, values)
    return table if table.shape[1:] == points.shape and np.isfinite(table).all() else None


def noticed(name: str, reader: Pointwise, extents: Mapping[str, Extent]) -> Extent:
    """A tensor's extent without the ends over which its only reader is flat.

    SiLU is flat far below 0, and so is `relu(a + b)` where no `b` can make up for `a`. `extents` holds
    those of the tensor and of what is added to it.
    """
    extent = extents[name]
    if len(reader.reads) > 2 or not extents.keys() >= set(reader.reads):
        return extent
    points = np.linspace(extent.low, extent.high, _TABLE_POINTS)
    others = {other: np.array([[e.low], [e.high]]) for other, e in extents.items()}
    if (table := _table(reader, others | {name: points[None]}, points)) is None:
        return extent

    def last_flat(points: Reals, table: Reals) -> Reals:
        flat = (np.abs(table - table[:, :1]) <= np.ptp(table, axis=(0, 1)) / 1024).all(axis=0)
        index = np.maximum(flat.argmin(axis=0, keepdims=True) - 1, 0)
        return np.take_along_axis(points, index, axis=0).ravel()

    low, high = last_flat(points, table), last_flat(points[::-1], table[:, ::-1])
    return Extent(np.minimum(low, 0), np.maximum(high, 0))
