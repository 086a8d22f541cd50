"""The Q/DQ form that other tools read: int8 tensors, and DequantizeLinear on both operands of a product."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.layout import Placed
from tensorgraft.backends.cpu.nodes import Operand
from tensorgraft.backends.cpu.writer import Writer


class QdqWriter(Writer):
    def zero_point(self, zero: int) -> np.generic:
        return np.int8(zero)

    def int8_operands(
        self,
        stored: Placed,
        scale: np.float32,
        zero: int,
        weight: NDArray[np.int8],
        weight_scale: NDArray[np.float32],
    ) -> tuple[Placed, Operand]:
        image = self.emit("DequantizeLinear", stored.value, scale, self.zero_point(zero))
        zeros = np.zeros(len(weight), np.int8)
        return replace(stored, value=image), self.emit(
            "DequantizeLinear", weight, weight_scale / scale, zeros, axis=0
        )
