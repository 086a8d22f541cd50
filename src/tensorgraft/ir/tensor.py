"""The values that pass between layers."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorgraft.shapes.dim import Dim, Dims, fixed, product

INT8 = np.dtype(np.int8)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)

FLOAT8_MAX = 448.0


@dataclass(frozen=True, eq=False)
class Encoding:
    """How 8 bits stand for real numbers, for each channel: `real = (stored - zero) * scale`, `scale > 0`.

    With fp8, `zero` is 0.
    """

    scale: NDArray[np.float32]
    zero: NDArray[np.int32]


@dataclass(frozen=True)
class Origin:
    """The ONNX value that holds a tensor's elements, maybe among others, and its axis of channels."""

    value: str
    axis: int


@dataclass(frozen=True)
class Tensor:
    """A row-major array of rank 1 or more whose last axis counts as channels.

    Only int8 and fp8 have an encoding, and then a fixed number of channels. Int8 without one holds integers.
    """

    shape: Dims
    dtype: np.dtype[Any]
    origin: Origin | None  # None for a step within a node, which no ONNX value holds
    encoding: Encoding | None = None

    @property
    def channels(self) -> Dim:
        return self.shape[-1]

    @property
    def features(self) -> int:
        """The channels, where weights or scales fix their number."""
        return fixed(self.channels)

    @property
    def rows(self) -> Dim:
        return product(self.shape[:-1])

    @property
    def image(self) -> tuple[Dim, Dim, Dim, Dim]:
        """The shape as a 2-D window sees it: images, height, width, channels."""
        images, *space = self.shape[:-1] or (1,)
        return images, product(space[:-1]), product(space[-1:]), self.channels


def is_real(tensor: Tensor) -> bool:
    """Whether it holds real numbers, in float or in 8 bits, and not indices, truth values or pixels."""
    return tensor.encoding is not None or tensor.dtype.kind not in "iub"


def unused_name(name: str, taken: Container[str | None]) -> str:
    while name in taken:
        name += "'"
    return name
