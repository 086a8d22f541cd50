"""Arithmetic on int8 encodings: what ONNX's single scale and zero point can be made to express."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.expression import Apply, Constant, Expression
from tensorgraft.ir.layer import Conv
from tensorgraft.ir.reference import encode
from tensorgraft.ir.tensor import Encoding, Tensor


def uniform(values: NDArray[Any]) -> bool:
    """Whether one number will do for every channel. The slack is rounding error, far below a step."""
    return bool(np.allclose(values, values.flat[0], rtol=1e-5, atol=0))


@dataclass(frozen=True)
class Factors:
    """An encoding as one scale and zero point, and a remainder for each channel.

    `real = ((stored - zero) * scale - shift) * profile`, where an absent remainder changes nothing.
    """

    scale: np.float32
    zero: int
    shift: NDArray[np.float32] | None = None
    profile: NDArray[np.float32] | None = None


def factors(encoding: Encoding) -> Factors:
    scale, zero = encoding.scale, encoding.zero
    if not uniform(zero) or not -128 <= zero[0] <= 127:
        return Factors(np.float32(1), 0, zero.astype(np.float32), scale)
    if not uniform(scale):
        return Factors(np.float32(1), int(zero[0]), profile=scale)
    return Factors(scale[0], int(zero[0]))


def shifted_bias(layer: Conv, shift: NDArray[np.float32] | None) -> NDArray[np.float64]:
    """The bias with which an unpadded int8 Conv need not subtract `shift` from its input's channels."""
    if shift is None or layer.scale is None:
        return layer.bias.astype(np.float64)
    sums = layer.weight.sum((1, 2), dtype=np.float64).reshape(layer.groups, -1, layer.weight.shape[3])
    return np.asarray(layer.bias - (sums @ shift.reshape(layer.groups, -1, 1)).ravel() * layer.scale)


@dataclass(frozen=True)
class Clamped:
    """An epilogue as an expression and the bounds on the int8 that it is stored as, for each channel."""

    expression: Expression
    low: NDArray[np.int8]
    high: NDArray[np.int8]

    @property
    def saturates(self) -> bool:
        """Whether storing applies the bounds by itself."""
        return bool((self.low == -128).all() and (self.high == 127).all())


def clamped(epilogue: Expression, output: Tensor) -> Clamped:
    """Take the clamps off the end of an epilogue. Rounding is monotonic, so they may come after it."""
    low, high = np.full(output.features, -128, np.int8), np.full(output.features, 127, np.int8)
    while isinstance(epilogue, Apply) and epilogue.operator in ("Max", "Min"):
        inner, bound = sorted(epilogue.operands, key=lambda operand: isinstance(operand, Constant))
        if not isinstance(bound, Constant) or bound.value.ndim > 1:
            break
        with np.errstate(over="ignore"):
            step = np.clip(encode(bound.value, output), low, high)
        low, high = (step, high) if epilogue.operator == "Max" else (low, step)
        epilogue = inner
    return Clamped(epilogue, low, high)
