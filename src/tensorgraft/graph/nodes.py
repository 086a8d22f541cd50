"""Questions about nodes and values."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray


def standard_op(node: ir.Node | None) -> str | None:
    """The operator's name if it is of the standard domain: a custom "Conv" is not a Conv."""
    return node.op_type if node is not None and not node.domain else None


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def are_constant(values: Iterable[ir.Value | None]) -> bool:
    """Whether each of these operands is a constant or left out."""
    return all(value is None or value.const_value is not None for value in values)


def written_by(value: ir.Value | None, op: str) -> ir.Node | None:
    """The node that writes the value, if it is this standard operator."""
    node = None if value is None else value.producer()
    return node if standard_op(node) == op else None


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [
        attribute.as_graph()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.GRAPH
    ]


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs and the outer values that its bodies read, each once."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        own = {
            *body.inputs,
            *body.initializers.values(),
            *(value for inner in body for value in inner.outputs),
        }
        values += [value for inner in body for value in reads(inner) if value not in own]
    return list(dict.fromkeys(values))


def writes(node: ir.Node) -> list[ir.Value]:
    """The node's outputs, less the optional ones that it leaves out."""
    return [value for value in node.outputs if value.name]


def is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()
