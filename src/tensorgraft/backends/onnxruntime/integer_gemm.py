"""Int8 convolutions and GEMMs on ONNX Runtime's integer kernels.

Without VNNI, x86 sums pairs of unsigned-by-signed products in 16 bits and saturates. Unsigned weights are
exact there, and slower elsewhere. So each operator is written both ways, under an `If` on a probe of the
CPU. ONNX Runtime folds that away as it loads the model, and a saved engine is right on any machine.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime.nodes import Nodes, Operand
from tensorgraft.graph.opset import CONTRIB
from tensorgraft.shapes.dim import Dim

ONE = np.float32(1)


class IntegerGemm:
    def __init__(self, emit: Nodes) -> None:
        self.emit = emit

    def conv(
        self,
        image: ir.Value,
        zero: np.generic,
        weight: NDArray[np.int8],
        bias: NDArray[np.int32],
        multiplier: NDArray[np.float32],
        output_zero: np.generic,
        **attributes: Any,
    ) -> ir.Value:
        """`(correlate(image - zero, weight) + bias) * multiplier + output_zero` in uint8, channels last."""

        def write(weights: ir.Value, weight_zero: Operand) -> ir.Value:
            operands = (image, ONE, zero, weights, multiplier, weight_zero, ONE, output_zero, bias)
            return self.emit("QLinearConv", *operands, domain=CONTRIB, channels_last=1, **attributes)

        return self._either_way(np.moveaxis(weight, -1, 1), write)

    def matrix(
        self,
        rows: ir.Value,
        zero: np.generic,
        weight: NDArray[np.int8],
        scale: NDArray[np.float32],
        bias: NDArray[np.float32],
    ) -> ir.Value:
        """`(rows - zero) @ weight * scale + bias` in float32."""

        def write(weights: ir.Value, weight_zero: Operand) -> ir.Value:
            operands = (rows, weights, ONE, scale, zero, weight_zero, bias)
            return self.emit("MatMulIntegerToFloat", *operands, domain=CONTRIB)

        return self._either_way(weight, write)

    def column_sums(self, rows: ir.Value, count: Dim, zero: np.generic) -> ir.Value:
        """The sum of `rows - zero` over the `count` rows of each matrix, in float32."""
        ones = self.emit("Expand", np.uint8(1), self.emit.sizes(1, count))
        return self.emit("MatMulIntegerToFloat", ones, rows, ONE, ONE, np.uint8(0), zero, domain=CONTRIB)

    def _either_way(
        self, weight: NDArray[np.int8], write: Callable[[ir.Value, Operand], ir.Value]
    ) -> ir.Value:
        emit, signed = self.emit, self.emit.constant(weight)

        def unsigned() -> ir.Value:
            return emit.cast(emit("Add", emit.cast(signed, np.int32), np.int32(128)), np.uint8)

        return emit(
            "If",
            self._signed_is_exact,
            then_branch=emit.subgraph(lambda: write(signed, np.int8(0))),
            else_branch=emit.subgraph(lambda: write(unsigned(), np.uint8(128))),
        )

    @cached_property
    def _signed_is_exact(self) -> ir.Value:
        depth = 16
        total = self.emit(
            "MatMulInteger", np.full((2, depth), 255, np.uint8), np.full((depth, 2), 127, np.int8)
        )
        return self.emit("Equal", self.emit("ReduceMin", total, keepdims=0), np.int32(depth * 255 * 127))
