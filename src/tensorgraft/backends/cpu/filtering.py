"""The transforms of Winograd's minimal filtering (Lavin and Gray 2016), along one axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorgraft.runtime.cpu.builder import Value

Transform = Callable[..., Sequence[Value]]


@dataclass(frozen=True, eq=False)
class Filtering:
    """F(size, 3). The results come out `2**twos * odd` times too large, over both axes."""

    size: int
    inputs: Transform
    weights: NDArray[np.float64]
    outputs: Transform
    twos: int = 0
    odd: int = 1


def _two(scale: int = 1, **excess: int) -> Filtering:
    weights = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) * scale / 2

    def inputs(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
        return a - c, b + c, c - b, b - d

    def outputs(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
        return a + b + c, b - c - d

    return Filtering(2, inputs, weights, outputs, **excess)


def _four(near: float, far: float, scale: int = 1, last: int = 1, **excess: int) -> Filtering:
    """At the points 0, ±`near`, ±`far` and infinity. The last one's weights are `last` times too small."""

    def inputs(a: Value, b: Value, c: Value, d: Value, e: Value, f: Value) -> Sequence[Value]:
        even, odd = e - c * far**2, (d - b * far**2) * near
        far_even, far_odd = e - c * near**2, d - b * near**2
        ends = far_even + (a * near**2 - c) * far**2, f - d * near**2 - far_odd * far**2
        return ends[0], even + odd, even - odd, far_even + far_odd * far, far_even - far_odd * far, ends[1]

    def outputs(a: Value, b: Value, c: Value, d: Value, e: Value, f: Value) -> Sequence[Value]:
        even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
        second, third = odd * near + far_odd * far, even * near**2 + far_even * far**2
        return a + even + far_even, second, third, odd * near**3 + far_odd * far**3 + f * last

    points = np.array([0, near, -near, far, -far], np.float64)
    divisors = (points[:, None] - points + np.eye(5)).prod(1, keepdims=True)
    weights = np.vstack([np.vander(points, 3, increasing=True) * scale / divisors, [0, 0, scale / last]])
    return Filtering(4, inputs, weights, outputs, **excess)


# Scaled so that the weights are integers, which fit in 16 bits.
INTEGER = _two(2, twos=2), _four(1, 2, 24, 4, twos=6, odd=9)
# These points round several times less than 1 and 2.
FLOAT = _two(), _four(0.625, 1.5)
