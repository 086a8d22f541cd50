"""One host model for a range of lengths, from those that a uniform model has at a few."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from tensorgraft.graph.editor import Names
from tensorgraft.graph.lengths import NotUniform
from tensorgraft.graph.probes import are_starts, line
from tensorgraft.runtime.variant import HostModel


def stretched(models: Sequence[HostModel], probes: Sequence[int]) -> HostModel:
    """The first and longest model, with nodes that compute the constants in which the others differ."""
    protos = [onnx.ModelProto.FromString(model.onnx) for model in models]
    graphs = [proto.graph for proto in protos]
    graph = graphs[0]
    for other, model in zip(graphs[1:], models[1:], strict=True):
        same_names = [t.name for t in other.initializer] == [t.name for t in graph.initializer]
        if other.node != graph.node or not same_names or model.weights != models[0].weights:
            raise NotUniform("the host's nodes are not the same at every length")

    prelude = _Prelude(graph, probes)
    for ports in zip(*([*each.input, *each.output] for each in graphs), strict=True):
        for axis, dims in enumerate(zip(*(port.type.tensor_type.shape.dim for port in ports), strict=False)):
            if len(set(sizes := [dim.dim_value for dim in dims])) > 1:
                if ports[0] in graph.input:
                    prelude.offer(ports[0].name, axis, sizes)
                dims[0].dim_param = f"{sizes[0]} at length {probes[0]}"
    for tensors in zip(*(list(each.initializer) for each in graphs), strict=True):
        if any(tensor != tensors[0] for tensor in tensors[1:]):
            prelude.compute(tensors[0].name, list(map(numpy_helper.to_array, tensors)))
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name in prelude.computed:
            del graph.initializer[place]
    graph.initializer.extend(prelude.constants)
    for node in reversed(prelude.nodes):
        graph.node.insert(0, node)
    del graph.value_info[:]
    return replace(models[0], onnx=protos[0].SerializeToString(deterministic=True))


class _Prelude:
    """Nodes that go before the model's own. ONNX Runtime merges those that repeat."""

    def __init__(self, graph: onnx.GraphProto, probes: Sequence[int]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.computed: set[str] = set()
        self._probes, self._length = probes, ""
        given = (value.name for value in (*graph.input, *graph.initializer))
        self._names = Names([*given, *(name for node in graph.node for name in node.output)])

    def offer(self, name: str, axis: int, sizes: Sequence[int]) -> None:
        """An input's axis, from which the length can be told."""
        if not self._length and (found := line(sizes, self._probes)):
            slope, offset = found
            size = self._add("Gather", self._add("Shape", name), np.int64(axis))
            self._length = self._add("Div", self._add("Sub", size, offset), slope)

    def compute(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        whole, shapes = arrays[0], [array.shape for array in arrays]
        if self._length and (found := line(arrays, self._probes)):
            self._add("Cast", self._linear(*found), to=helper.np_dtype_to_tensor_dtype(whole.dtype))
        elif self._length and are_starts(arrays) and (found := line(shapes, self._probes)):
            self._add("Slice", whole, np.zeros(whole.ndim, np.int64), self._linear(*found))
        else:
            raise NotUniform(f"the host's constant '{name}' does not follow the length of its inputs")
        self.nodes[-1].output[0] = name
        self.computed.add(name)

    def _linear(self, slope: ArrayLike, offset: ArrayLike) -> str:
        return self._add("Add", self._add("Mul", self._length, slope), offset)

    def _add(self, op: str, *operands: str | ArrayLike, **attributes: Any) -> str:
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        output = self._names.fresh(f"length/{op}")
        self.nodes.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    def _constant(self, array: ArrayLike) -> str:
        self.constants.append(
            numpy_helper.from_array(np.asarray(array), self._names.fresh("length/constant"))
        )
        return self.constants[-1].name
