"""Any backend's arithmetic, on the operators that ONNX Runtime is quickest with where those are exact."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.onnxruntime import attention, transformers
from tensorgraft.backends.onnxruntime.encodings import factors, shifted_bias
from tensorgraft.backends.onnxruntime.integer_gemm import IntegerGemm
from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.writer import Writer
from tensorgraft.ir.layer import Attention, Conv, Normalise
from tensorgraft.ir.tensor import INT8
from tensorgraft.shapes.dim import product


class Simulator(Writer):
    """It gives the same answers on any CPU."""

    def conv(self, layer: Conv) -> Placed:
        # Between float convolutions an image has its channels second, and would be transposed twice.
        is_image = (
            len(self.tensors[layer.input].shape) == 4 and self.stored[layer.input].layout is Layout.NCHW
        )
        return (None if is_image else self.integer_gemm(layer)) or super().conv(layer)

    def integer_gemm(self, layer: Conv) -> Placed | None:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        if source.dtype != INT8 or not source.encoding or layer.scale is None or not layer.is_product:
            return None
        parts = factors(source.encoding)
        rows = self.stored[layer.input].to(Layout.NHWC, self.emit)
        bias = shifted_bias(layer, parts.shift).astype(np.float32)
        value = self.gemm.matrix(
            rows, self.zero_point(parts.zero), layer.weight[:, 0, 0].T, layer.scale, bias
        )
        return Placed(value, (*source.shape[:-1], output.channels))

    def normalise(self, rows: Placed, layer: Normalise, affine: transformers.Affine) -> Placed:
        # In rank 3, ONNX Runtime would fuse it with the sum before it, which takes five times as long.
        shape = (product(rows.shape[:-1]), 1, 1, rows.shape[-1])
        return super().normalise(
            Placed(self.emit.reshape(rows.to(Layout.NHWC, self.emit), shape), shape), layer, affine
        )

    def attend(self, factors: Sequence[Placed], mask: ir.Value | None, layer: Attention) -> Placed:
        return attention.fused(self.emit, factors, mask, layer)

    @cached_property
    def gemm(self) -> IntegerGemm:
        return IntegerGemm(self.emit)
