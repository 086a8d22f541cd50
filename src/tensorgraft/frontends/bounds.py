"""Checking an ONNX model against the size limits, before anything is unpacked or inlined."""

import math
from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir

from tensorgraft import limits

Nodes = Sequence[onnx.NodeProto]


def require_structure(proto: onnx.ModelProto, label: str) -> None:
    """Limit the node count and depth after inlining, which nested function calls grow exponentially."""
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    known: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Nodes, depth: int) -> tuple[int, int]:
        """The node count after inlining, and the nesting depth."""
        count, levels = len(nodes), 0
        limits.NESTING.require(depth, label)
        limits.NODES.require(count, label)
        for node in nodes:
            inner = [measure(body.node, depth + 1) for body in _bodies(node.attribute)]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                inner.append(known.get(key) or known.setdefault(key, measure(functions[key].node, depth + 1)))
            for more, below in inner:
                count, levels = count + more, max(levels, below + 1)
                limits.NESTING.require(depth + levels, label)
                limits.NODES.require(count, label)
        return count, levels

    count, _ = measure(proto.graph.node, 0)
    for key in functions.keys() - known.keys():
        count += measure(functions[key].node, 0)[0]
        limits.NODES.require(count, label)


def require_tensors(proto: onnx.ModelProto, label: str) -> None:
    """Only what `load_weights` replaces may be external: ONNX Runtime would open any other path itself."""
    for graph in proto.graph, *proto.functions:
        for tensor, loaded in _tensors(graph):
            limits.require_tensor(tensor.dims, _width(tensor), f"Tensor '{tensor.name}'")
            external = tensor.data_location == onnx.TensorProto.EXTERNAL
            if external and (not loaded or tensor.data_type == onnx.TensorProto.STRING):
                raise ValueError(f"tensor '{tensor.name}' is of a kind that cannot be external data")
    sparse = proto.graph.sparse_initializer
    for each in sparse:
        limits.require_tensor(each.dims, _width(each.values), f"Sparse tensor '{each.values.name}'")
    dense = sum(abs(math.prod(each.dims)) * _width(each.values) for each in sparse)
    limits.require_growth(sum(each.ByteSize() for each in sparse), int(dense), label)


def require_inputs(model: ir.Model) -> None:
    for value in model.graph.inputs:
        if value.shape is not None and value.dtype is not None:
            limits.require_tensor(value.shape, value.dtype.numpy().itemsize, f"Input '{value.name}'")


def _bodies(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Every tensor at any depth, and whether it is a plain initializer or attribute."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    yield from ((attribute.t, True) for attribute in attributes if attribute.HasField("t"))
    sparse = []
    if isinstance(graph, onnx.GraphProto):
        yield from ((tensor, True) for tensor in graph.initializer)
        sparse += graph.sparse_initializer
    else:
        yield from ((default.t, False) for default in graph.attribute_proto)
        for body in _bodies(graph.attribute_proto):
            yield from ((tensor, False) for tensor, _ in _tensors(body))
    for attribute in attributes:
        yield from ((tensor, False) for tensor in attribute.tensors)
        sparse += (
            [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
        )
    yield from ((tensor, False) for each in sparse for tensor in (each.values, each.indices))
    for body in _bodies(attributes):
        yield from _tensors(body)


def _width(tensor: onnx.TensorProto) -> int:
    return ir.DataType(tensor.data_type or ir.DataType.UINT8).numpy().itemsize
