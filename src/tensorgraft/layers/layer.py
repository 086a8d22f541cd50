"""The kinds of layer. Each computes a result in real numbers, applies its epilogue, and stores one tensor.

Storing rounds to the output's type; for int8 that is `round_half_even(real / scale + zero)`, saturated.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tensorgraft.layers.expression import RESULT, Expression, loads


@dataclass(frozen=True)
class Window:
    """A window sliding over height and width. The output's shape says how many steps it takes."""

    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    before: tuple[int, int] = (0, 0)  # padding at the top and the left
    after: tuple[int, int] = (0, 0)  # at the bottom and the right; a pool's last window may overhang it

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def padded(self) -> bool:
        return any(self.before + self.after)


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    nodes: tuple[str, ...]  # the ONNX nodes it stands for, the one that gives it its kind first
    output: str
    epilogue: Expression = RESULT

    @property
    def reads(self) -> tuple[str, ...]:
        return loads(self.epilogue)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(Layer):
    """An epilogue alone, with no `Result` in it. Loading a tensor and storing it converts its type."""


@dataclass(frozen=True, eq=False, kw_only=True)
class InputLayer(Layer):
    """A layer whose result comes from one tensor."""

    input: str

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.input, *super().reads)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(InputLayer):
    """A convolution over `Tensor.image`. With the default window it is a matrix product by a constant.

    The weight has the input's type. With floats the result is `correlate(input, weight) + bias`. With int8
    it is `correlate(stored - zero, weight) * scale + bias`: the input's scales are already in the weight.
    Padding is a real zero either way.
    """

    weight: NDArray[Any]  # output channels, height, width, input channels in a group
    bias: NDArray[np.float32]
    scale: NDArray[np.float32] | None = None  # for each output channel, with int8 weights alone
    window: Window = Window()
    groups: int = 1

    @property
    def depthwise(self) -> bool:
        """Whether each output channel reads only the input channel of the same number."""
        return self.groups > 1 and self.weight.shape[0] == self.groups and self.weight.shape[3] == 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(InputLayer):
    """The largest or the mean value in each window over `Tensor.image`. A global pool has one window."""

    kind: Literal["max", "average"]
    window: Window
    count_padding: bool = False  # whether padding adds to a mean's divisor; overhang never does


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(InputLayer):
    """The input's axes in a new order, then reshaped to the output's shape.

    In a batched program the first axis stays first.
    """

    order: tuple[int, ...]
