"""Running a model that holds custom operators: ONNX Runtime takes the nodes between them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorgraft.custom import registry
from tensorgraft.runtime.variant import HostModel

Values = dict[str, Any]
Run = Callable[[Values], Sequence[Any]]  # from a model's inputs by name to its outputs in order


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """As a custom operator's functions take them: numbers, strings, arrays, and lists of those."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {attribute.name: plain(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def split(model: HostModel, open_session: Callable[[HostModel], Run]) -> "Chain | None":
    """None if the model has no custom node."""
    proto = onnx.ModelProto.FromString(model.onnx)
    return Chain(proto, model, open_session) if any(map(_is_custom, proto.graph.node)) else None


def _is_custom(node: onnx.NodeProto) -> bool:
    return registry.find(node.domain, node.op_type) is not None


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """With the names that its bodies read, their own among them."""
    yield from filter(None, node.input)
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield from _reads(inner)


class Chain:
    """A session is opened at its first run, which shows the types of its inputs."""

    def __init__(
        self, proto: onnx.ModelProto, model: HostModel, open_session: Callable[[HostModel], Run]
    ) -> None:
        self._proto, self._weights, self._open = proto, model.weights, open_session
        self._constants = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._outputs = [value.name for value in proto.graph.output]
        self._stages: list[list[onnx.NodeProto]] = []
        for custom, run in itertools.groupby(proto.graph.node, _is_custom):
            nodes = list(run)
            self._stages += [[node] for node in nodes] if custom else [nodes]
        self._last_read = {
            name: index for index, nodes in enumerate(self._stages) for node in nodes for name in _reads(node)
        } | dict.fromkeys(self._outputs, len(self._stages))
        self._sessions: dict[tuple[Any, ...], Run] = {}

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None) -> list[Any]:
        values = dict(feeds)
        for index, nodes in enumerate(self._stages):
            values |= (
                self._custom(nodes[0], values) if _is_custom(nodes[0]) else self._standard(index, values)
            )
            values = {name: array for name, array in values.items() if self._last_read.get(name, 0) > index}
        return [self._value(name, values) for name in outputs or self._outputs]

    def _value(self, name: str, values: Values) -> Any:
        if name in values:
            return values[name]
        tensor = self._constants[name]
        if (location := _location(tensor)) is None:
            return numpy_helper.to_array(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(self._weights[location], dtype).reshape(tensor.dims)

    def _custom(self, node: onnx.NodeProto, values: Values) -> Values:
        operator = registry.find(node.domain, node.op_type)
        assert operator is not None
        arrays = [self._value(name, values) if name else None for name in node.input]
        return dict(zip(node.output, operator.run(arrays, attributes_of(node)), strict=False))

    def _standard(self, index: int, values: Values) -> Values:
        nodes = self._stages[index]
        wanted = [name for node in nodes for name in node.output if self._last_read.get(name, 0) > index]
        if not wanted:
            return {}
        read = dict.fromkeys(name for node in nodes for name in _reads(node))
        given = {name: values[name] for name in read if name in values}
        key = index, *((array.dtype, array.ndim) for array in given.values())
        if key not in self._sessions:
            inputs = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), [None] * a.ndim)
                for name, a in given.items()
            ]
            constants = [self._constants[name] for name in read if name in self._constants]
            outputs = list(map(helper.make_empty_tensor_value_info, wanted))
            part = helper.make_model(
                helper.make_graph(nodes, "part", inputs, outputs, constants),
                ir_version=self._proto.ir_version,
                opset_imports=self._proto.opset_import,
            )
            weights = {place: self._weights[place] for place in filter(None, map(_location, constants))}
            model = HostModel(tuple(given), tuple(wanted), part.SerializeToString(), weights)
            self._sessions[key] = self._open(model)
        return dict(zip(wanted, self._sessions[key](given), strict=True))


def _location(tensor: onnx.TensorProto) -> str | None:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), None)
