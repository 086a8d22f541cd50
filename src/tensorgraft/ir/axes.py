"""How a `Resample` layer maps each place along an axis of its output to places of its input."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.expression import Expression
from tensorgraft.shapes.dim import Dim


@dataclass(frozen=True, eq=False)
class Taps:
    """By a table: `output[i]` is the sum over t of `weight[i, t] * input[index[i, t]]`."""

    index: NDArray[np.int32]
    weight: NDArray[np.float32] | None = None  # None copies the one tap; then an index of -1 is the fill

    @property
    def start(self) -> int | None:
        """The first index, if the axis is merely cut to consecutive elements."""
        index = self.index[:, 0]
        consecutive = self.weight is None and index[0] >= 0 and (np.diff(index) == 1).all()
        return int(index[0]) if consecutive else None

    @property
    def fills(self) -> bool:
        return bool(self.index.min() < 0)

    @cached_property
    def runs(self) -> tuple[NDArray[np.int32], tuple[tuple[int, int], ...]]:
        """The first tap as a shorter table of starts, from each of which it counts in nested loops.

        Each loop is a length and a step, the innermost last. Swapping two halves of 32 is a table of
        one start, 32, and the loops (2, -32) and (32, 1).
        """
        starts, loops = self.index[:, 0], list[tuple[int, int]]()
        while len(starts) > 1 and self.weight is None and not self.fills:
            steps = np.diff(starts)
            length = int(np.gcd.reduce(np.flatnonzero(steps != steps[0]) + 1, initial=len(starts)))
            if length == 1:
                break
            starts, loops = starts[::length], [(length, int(steps[0])), *loops]
        return starts, tuple(loops)


@dataclass(frozen=True, eq=False)
class Strided:
    """For a free size: `output[i]` is `input[first + i * step]`."""

    first: Dim
    step: int = 1
    weight = None
    fills = False

    @property
    def start(self) -> Dim | None:
        return self.first if self.step == 1 else None


@dataclass(frozen=True, eq=False)
class Computed:
    """For a free size: as `Taps`, with an expression for each tap, in which `Result` stands for `i`."""

    index: tuple[Expression, ...]
    weight: tuple[Expression, ...] | None = None
    fills: bool = False
    start = None


AxisMap = Taps | Strided | Computed
