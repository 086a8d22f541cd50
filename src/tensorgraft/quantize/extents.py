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
_HEADROOM = 0.3  # for each unit of tail
_TABLE_POINTS = 65


@dataclass(frozen=True, eq=False)
class Extent:
    """For each channel, `low <= 0 <= high`."""

    low: Reals
    high: Reals

    def within(self, limit: Reals) -> "Extent":
        return Extent(np.maximum(self.low, -limit), np.minimum(self.high, limit))


def expected(statistics: Statistics, gain: Reals) -> Extent:
    """The extent to expect of new data, given how strongly the readers weigh each channel.

    Late in a network a channel answers to a few kinds of input, which calibration may have lacked. So the
    heavier a tensor's tails, the further each channel's extremes are pulled towards those of the strongest
    channel. None passes the extremes of the whole tensor, which may be a clamp's.
    """
    tail = _tail(statistics)
    pull = np.clip(_PULL * (tail - _GAUSSIAN_TAIL), 0, _MOST_PULL)
    fired = statistics.histogram[:, :-1].sum(axis=1)
    silence = np.maximum(1 - fired / _tail_values(statistics), 0)

    def widened(extreme: Reals) -> Reals:
        # A channel with small values and large weights is no weak channel.
        ceiling = np.minimum(extreme.max(), (extreme * gain).max() / gain)
        typical = np.median(extreme[extreme > 0]) if extreme.any() else 0
        extreme = np.maximum(extreme, silence * np.minimum(typical, ceiling))
        pulled: Reals = extreme ** (1 - pull) * ceiling**pull
        return (pulled * (1 + _HEADROOM * min(tail, 1))).clip(max=extreme.max())

    return Extent(-widened(-statistics.low.astype(np.float64)), widened(statistics.high.astype(np.float64)))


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


def noticed(name: str, reader: Pointwise, extents: Mapping[str, Extent]) -> Extent:
    """A tensor's extent without the ends over which its only reader is flat.

    SiLU is flat far below 0, and so is `relu(a + b)` where no `b` can make up for `a`. `extents` holds
    those of the tensor and of what is added to it.
    """
    extent = extents[name]
    by_position = any(isinstance(node, Constant) and node.value.ndim > 1 for node in walk(reader.epilogue))
    if by_position or len(reader.reads) > 2 or not extents.keys() >= set(reader.reads):
        return extent
    points = np.linspace(extent.low, extent.high, _TABLE_POINTS)
    others = {other: np.array([[e.low], [e.high]]) for other, e in extents.items()}
    with np.errstate(all="ignore"):
        table = reference.evaluate(reader.epilogue, None, others | {name: points[None]}, batch=1)
    if table.shape[1:] != points.shape or not np.isfinite(table).all():
        return extent

    def last_flat(points: Reals, table: Reals) -> Reals:
        flat = (np.abs(table - table[:, :1]) <= np.ptp(table, axis=(0, 1)) / 1024).all(axis=0)
        index = np.maximum(flat.argmin(axis=0, keepdims=True) - 1, 0)
        return np.take_along_axis(points, index, axis=0).ravel()

    low, high = last_flat(points, table), last_flat(points[::-1], table[:, ::-1])
    return Extent(np.minimum(low, 0), np.maximum(high, 0))
