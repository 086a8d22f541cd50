"""How a `Resample` layer maps each place along an axis of its output to places of its input."""

from dataclasses import dataclass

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
