"""Where the channels of an ONNX value lie. Layers keep them last; ONNX's own operators want them second."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime.nodes import Nodes, Operand
from tensorgraft.shapes.dim import Dims

T = TypeVar("T")


class Layout(Enum):
    NHWC = "channels last"
    NCHW = "channels second"

    def order(self, rank: int) -> tuple[int, ...]:
        """For each axis of the ONNX value, the axis of the tensor that it holds."""
        if self is Layout.NHWC or rank < 3:
            return tuple(range(rank))
        return (0, rank - 1, *range(1, rank - 1))

    def shape(self, shape: Sequence[T]) -> tuple[T, ...]:
        return tuple(shape[axis] for axis in self.order(len(shape)))

    def constant(self, array: NDArray[Any], rank: int) -> NDArray[Any]:
        """An array that broadcasts against a tensor of this rank, made to do so in this layout."""
        if array.ndim == 0 or self is Layout.NHWC:
            return array
        return np.array(array, ndmin=rank).transpose(self.order(rank))


@dataclass(frozen=True)
class Placed:
    """An ONNX value with the elements of a tensor. It is transposed only when a reader needs that."""

    value: ir.Value
    shape: Dims  # the tensor's, channels last
    layout: Layout = Layout.NHWC

    def to(self, layout: Layout, emit: Nodes) -> ir.Value:
        return emit.transpose(self.value, self._axes(layout.order(len(self.shape))))

    def then(self, emit: Nodes, op: str, *operands: Operand) -> "Placed":
        """The result of an elementwise operator."""
        return replace(self, value=emit(op, self.value, *operands))

    def axis(self, axis: int) -> int:
        """Where the value holds this axis of the tensor."""
        return self.layout.order(len(self.shape)).index(axis)

    def reshaped(self, shape: Dims, emit: Nodes) -> "Placed":
        if shape == self.shape:
            return self
        if (
            len(shape) > 1
            and len(self.shape) > 1
            and (shape[0], shape[-1]) == (self.shape[0], self.shape[-1])
        ):
            return Placed(emit.reshape(self.value, self.layout.shape(shape)), shape, self.layout)
        return Placed(emit.reshape(self.to(Layout.NHWC, emit), shape), shape)

    def permuted(self, order: Sequence[int], emit: Nodes) -> "Placed":
        shape = tuple(self.shape[axis] for axis in order)
        if self._axes(Layout.NCHW.shape(order)) == sorted(order) != self._axes(order):
            return Placed(self.value, shape, Layout.NCHW)
        return Placed(emit.transpose(self.value, self._axes(order)), shape)

    def _axes(self, order: Sequence[int]) -> list[int]:
        return [self.axis(axis) for axis in order]
