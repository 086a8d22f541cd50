"""The nodes of custom operators: their attributes, and the types and shapes of their outputs."""

from typing import Any

import onnx_ir as ir

from tensorgraft.custom import registry
from tensorgraft.custom.definition import CustomOp, TensorType
from tensorgraft.errors import ModelError
from tensorgraft.graph.shapes import known_shape, partial_shape, to_shape
from tensorgraft.runtime.custom_nodes import attributes_of
from tensorgraft.shapes.dim import NotFixed

_ANY_SIZE = 64  # stands for an unknown size, to learn an output's type and rank


def operator_of(node: ir.Node) -> CustomOp | None:
    return registry.find(node.domain, node.op_type)


def attributes(node: ir.Node) -> dict[str, Any]:
    return attributes_of(ir.serde.serialize_node(node))


def input_types(node: ir.Node) -> list[TensorType | None]:
    """For a node whose inputs have known shapes."""
    return [
        None if x is None or x.dtype is None else TensorType(known_shape(x) or (), x.dtype.numpy())
        for x in node.inputs
    ]


def infer(node: ir.Node, operator: CustomOp) -> None:
    given = [value for value in node.inputs if value is not None]
    if not all(isinstance(value.type, ir.TensorType) for value in given):
        raise ModelError(f"{operator} node '{node.name}' has an input that is not a tensor.")
    exact = all(known_shape(value) is not None for value in given)
    try:
        types = operator.output_types(input_types(node), attributes(node)) if exact else []
    except NotFixed as error:
        if error.dim.scope.guarding:  # the build fixes that size, and starts again
            raise
        exact = False
    if not exact:
        types = operator.output_types(list(map(_any_like, node.inputs)), attributes(node))
    if len(types) < len(node.outputs):
        raise ModelError(
            f"Node '{node.name}' has {len(node.outputs)} outputs; `shapes` of {operator} gives {len(types)}."
        )
    ranked = all(value.shape is not None for value in given)
    for value, found in zip(node.outputs, types, strict=False):
        value.type = ir.TensorType(ir.DataType.from_numpy(found.dtype))
        value.shape = to_shape(found.shape if exact else [None] * len(found.shape)) if ranked else None


def _any_like(value: ir.Value | None) -> TensorType | None:
    if value is None or value.dtype is None:
        return None
    sizes = [None] if (shape := partial_shape(value)) is None else shape
    return TensorType([size if isinstance(size, int) else _ANY_SIZE for size in sizes], value.dtype.numpy())
