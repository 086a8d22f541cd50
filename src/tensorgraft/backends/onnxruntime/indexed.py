"""The ONNX form of `Indexed` layers: the node that they were lowered from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes
from tensorgraft.ir.layer import Indexed
from tensorgraft.ir.tensor import Tensor


class IndexedNodes:
    def __init__(self, emit: Nodes, tensors: Mapping[str, Tensor], values: Mapping[str, ir.Value]) -> None:
        self._emit, self._tensors, self._values = emit, tensors, values
        self._copies: dict[ir.Node, ir.Node] = {}

    def write(self, layer: Indexed, stored: dict[str, Placed]) -> None:
        """Add the layer's tensor to those `stored`, unless it is only a step within its node."""
        if layer.result is None:
            return
        emit, own, tensor = self._emit, self._values[layer.result.value], self._tensors[layer.output]
        node, index = own.producer(), own.index()
        assert node is not None and index is not None and own.dtype is not None
        if node not in self._copies:
            given = {
                x.value: self._operand(x.value, stored[x.tensor], x.tensor, x.order) for x in layer.operands
            }
            attributes: dict[str, Any] = dict(node.attributes)
            inputs = (x and given.get(str(x.name), x) for x in node.inputs)
            emit(node.op_type, *inputs, domain=node.domain, **attributes)
            copy = self._copies[node] = emit.nodes[-1]
            copy.resize_outputs(len(node.outputs))
            for extra, old in zip(copy.outputs[1:], node.outputs[1:], strict=True):
                extra.name = old.name and emit.names.fresh(f"{copy.name}/output")
        value = self._copies[node].outputs[index]
        value = emit.transpose(value, layer.result.order) if layer.result.order else emit.reshape(value, (1,))
        stored[layer.output] = Placed(
            value if own.dtype.numpy() == tensor.dtype else emit.cast(value, tensor.dtype), tensor.shape
        )

    def _operand(self, name: str, stored: Placed, tensor: str, order: tuple[int, ...]) -> ir.Value:
        emit, dtype = self._emit, self._values[name].dtype
        assert dtype is not None
        value = stored.permuted(np.argsort(order or [0]).tolist(), emit).to(Layout.NHWC, emit)
        value = value if order else emit("Squeeze", value)
        return value if dtype.numpy() == self._tensors[tensor].dtype else emit.cast(value, dtype.numpy())
