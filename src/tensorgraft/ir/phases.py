"""A transposed convolution as a plain one with no zeros to multiply.

Output pixels whose coordinates leave the same remainders by the spread use the same taps: they are one
phase. Each step of the plain convolution gives a cell of pixels, one from each phase.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import Conv, Window


@dataclass(frozen=True)
class Phases:
    weight: NDArray[Any]  # phases, then as `Conv.weight`
    window: Window
    shift: tuple[int, ...]  # how far the first cell starts before the output


def split(conv: Conv) -> Phases:
    window = conv.window
    shift, phases, pixels = zip(
        *map(_axis, window.size, window.dilation, window.before, window.spread), strict=True
    )
    places = [each - each.min() for each in pixels]
    size = tuple(int(each.max()) + 1 for each in places)
    outputs, *_, inputs = conv.weight.shape
    weight = np.zeros((*window.spread, outputs, *size, inputs), conv.weight.dtype)
    taps: tuple[Any, ...] = *np.ix_(*phases), slice(None), *np.ix_(*places)
    weight[taps] = np.moveaxis(window.unfolded(conv.weight), 0, -2)
    plain = Window.of(size, before=tuple(-int(each.min()) for each in pixels))
    return Phases(weight.reshape(-1, outputs, plain.taps // size[-1], size[-1], inputs), plain, shift)


def _axis(size: int, dilation: int, before: int, spread: int) -> tuple[int, NDArray[Any], NDArray[Any]]:
    """The shift that gives the smallest window, and then each tap's phase and its input pixel in cell 0."""

    def taps(shift: int) -> tuple[int, NDArray[Any], NDArray[Any]]:
        place = np.arange(size) * dilation - before - shift
        return shift, -place % spread, -(-place // spread)

    return min(map(taps, range(spread)), key=lambda found: np.ptp(found[2]))
