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
    shift: tuple[int, int]  # how far the first cell starts before the output


def split(conv: Conv) -> Phases:
    window = conv.window
    (top, down, y), (left, across, x) = (
        _axis(window.size[i], window.dilation[i], window.before[i], window.spread[i]) for i in (0, 1)
    )
    rows, columns = y - y.min(), x - x.min()
    size = int(rows.max()) + 1, int(columns.max()) + 1
    outputs, *_, inputs = conv.weight.shape
    weight = np.zeros((*window.spread, outputs, *size, inputs), conv.weight.dtype)
    weight[down[:, None], across, :, rows[:, None], columns] = conv.weight.transpose(1, 2, 0, 3)
    plain = Window(size, before=(-int(y.min()), -int(x.min())))
    return Phases(weight.reshape(-1, *weight.shape[2:]), plain, (top, left))


def _axis(size: int, dilation: int, before: int, spread: int) -> tuple[int, NDArray[Any], NDArray[Any]]:
    """The shift that gives the smallest window, and then each tap's phase and its input pixel in cell 0."""

    def taps(shift: int) -> tuple[int, NDArray[Any], NDArray[Any]]:
        place = np.arange(size) * dilation - before - shift
        return shift, -place % spread, -(-place // spread)

    return min(map(taps, range(spread)), key=lambda found: np.ptp(found[2]))
