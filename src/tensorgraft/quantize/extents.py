"""The values that each channel must be able to hold: more than calibration saw, less what nothing notices."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tensorgraft.layers import reference
from tensorgraft.layers.expression import Constant, walk
from tensorgraft.layers.layer import Pointwise
from tensorgraft.quantize.statistics import Reals, Statistics

_TAIL_VALUES = 32
_GAUSSIAN_TAIL = 0.25  # about what `_tail` gives for a bell curve
_PULL = 0.7  # towards the ceiling, for each unit of tail beyond that
_MOST_PULL = 0.6
_HEADROOM = 0.7  # for each unit of tail beyond that, too
_MOST_HEADROOM = 0.7
_FEW_VALUES = 1024  # a channel
_ROUNDING_WEIGHT = 8  # against clipping, which headroom mostly undoes where it does harm
_TABLE_POINTS = 65


@dataclass(frozen=True, eq=False)
class Extent:
    """For each channel, `low <= 0 <= high`."""

    low: Reals
    high: Reals

    def within(self, limit: Reals) -> "Extent":
        return Extent(np.maximum(self.low, -limit), np.minimum(self.high, limit))


def expected(statistics: Statistics, gain: Reals, *, clipping: bool) -> Extent:
    """The extent to expect of new data, given how strongly the readers weigh each channel.

    Late in a network a channel answers to a few kinds of input, which calibration may have lacked. So the
    heavier a tensor's tails, the further each channel's extremes are pulled towards those of the strongest
    channel. None passes the extremes of the whole tensor, which may be a clamp's, unless it had few
    values. With `clipping`, the rarest of very many values are given up first.
    """
    tail = max(_tail(statistics) - _GAUSSIAN_TAIL, 0)
    pull, headroom = min(_PULL * tail, _MOST_PULL), min(_HEADROOM * tail, _MOST_HEADROOM)
    fired = statistics.histogram[:, :-1].sum(axis=1)
    silence = np.maximum(1 - fired / _tail_values(statistics), 0)

    def widened(extreme: Reals) -> Reals:
        # A channel with small values and large weights is no weak channel.
        ceiling = np.minimum(extreme.max(), (extreme * gain).max() / gain)
        typical = np.median(extreme[extreme > 0]) if extreme.any() else 0
        extreme = np.maximum(extreme, silence * np.minimum(typical, ceiling))
        pulled: Reals = extreme ** (1 - pull) * ceiling**pull * (1 + headroom)
        return pulled if statistics.count < _FEW_VALUES else pulled.clip(max=extreme.max())

    seen = Extent(statistics.low.astype(np.float64), statistics.high.astype(np.float64))
    seen = seen.within(_worthwhile(statistics)) if clipping else seen
    return Extent(-widened(-seen.low), widened(seen.high))


def _worthwhile(statistics: Statistics) -> Reals:
    """For each channel, the limit past which coarser steps for all would cost more than clipping a few."""
    counts, edges = statistics.histogram[:, :-1], statistics.edges[1:-1].astype(np.float64)
    excess = np.cumsum(counts * statistics.centres[:-1], axis=1) - np.cumsum(counts, axis=1) * edges
    allowed = _ROUNDING_WEIGHT * counts.sum(axis=1, keepdims=True) * edges / (12 * 255**2)
    return np.asarray(statistics.edges[(excess > allowed).argmax(axis=1)], np.float64)


def _tail_values(statistics: Statistics) -> int:
    return int(np.clip(statistics.count // 4, 1, _TAIL_VALUES))


def _tail(statistics: Statistics) -> float:
    """How far a channel's largest magnitude lies beyond its next few: the mean logarithm of their ratio."""
    reached = np.cumsum(statistics.histogram[:, :-1], axis=1) >= _tail_values(statistics)
    active = reached[:, -1]
    if not active.any():
        return 1.0
    largest = np.maximum(statistics.high, -statistics.low)[active]
    ratios = largest / statistics.edges[reached[active].argmax(axis=1)]
    return float(np.log(np.maximum(ratios, 1)).mean())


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
    if any(isinstance(node, Constant) and node.value.ndim > 1 for node in walk(layer.epilogue)):
        return None
    with np.errstate(all="ignore"):
        table = reference.evaluate(layer.epilogue, None, values, batch=1)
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
