"""The Q/DQ form that other tools read: 8-bit tensors, and DequantizeLinear on both operands of a product."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime.layout import Placed
from tensorgraft.backends.onnxruntime.nodes import Operand
from tensorgraft.backends.onnxruntime.writer import Writer
from tensorgraft.ir.tensor import FLOAT8

FLOAT8_OPSET, FLOAT8_IR_VERSION = 19, 9


class QdqWriter(Writer):
    def zero_point(self, zero: int) -> np.generic:
        return np.int8(zero)

    def to_float8(self, real: Placed, scale: np.float32) -> Placed:
        return real.then(self.emit, "QuantizeLinear", scale, np.zeros((), FLOAT8))

    def from_float8(self, stored: Placed, scale: np.float32) -> Placed:
        return stored.then(self.emit, "DequantizeLinear", scale, np.zeros((), FLOAT8))

    def scaled_operands(
        self,
        stored: Placed,
        scale: np.float32,
        zero: int,
        weight: NDArray[Any],
        weight_scale: NDArray[np.float32],
    ) -> tuple[Placed, Operand]:
        image = self.emit("DequantizeLinear", stored.value, scale, np.array(zero, weight.dtype))
        zeros = np.zeros(len(weight), weight.dtype)
        return replace(stored, value=image), self.emit(
            "DequantizeLinear", weight, weight_scale / scale, zeros, axis=0
        )
