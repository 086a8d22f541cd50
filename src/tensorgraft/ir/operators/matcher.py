"""Walking back from a node over the pieces that an exporter has cut a larger operation into.

Every piece is also lowered on its own. Its layers are dead unless something else reads its value.
"""

from collections.abc import Callable

import onnx_ir as ir

from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.ir.operators.program_builder import ProgramBuilder
from tensorgraft.ir.operators.table import operand

# Given the last piece, it lowers the whole operation, or says False and leaves the node's output unwritten.
Recogniser = Callable[[ProgramBuilder, ir.Node], bool]
RECOGNISERS: dict[str, Recogniser] = {}


def recognises(*op_types: str) -> Callable[[Recogniser], Recogniser]:
    def register(recogniser: Recogniser) -> Recogniser:
        RECOGNISERS.update(dict.fromkeys(op_types, recogniser))
        return recogniser

    return register


class Matcher:
    """The nodes passed so far, all of them in the segment."""

    def __init__(self, builder: ProgramBuilder, *nodes: ir.Node) -> None:
        self.builder, self.nodes = builder, list(nodes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(node.name) for node in self.nodes))

    def branch(self) -> "Matcher":
        """For a way back that may lead nowhere."""
        return Matcher(self.builder, *self.nodes)

    def peek(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        """The node that writes the value, if it is one of these."""
        node = value.producer()
        return node if node in self.builder.nodes and standard_op(node) in op_types else None

    def take(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        if node := self.peek(value, *op_types):
            self.nodes.append(node)
        return node

    def uncast(self, value: ir.Value) -> ir.Value:
        """The value before any casts between floats."""
        while (node := self.peek(value, "Cast")) and is_float(operand(node, 0)) and is_float(value):
            self.nodes.append(node)
            value = operand(node, 0)
        return value

    def unscaled(self, value: ir.Value) -> tuple[ir.Value, float]:
        """The value before it was multiplied or divided by positive numbers, and the factor in all."""
        if node := self.peek(value, "Mul", "Div"):
            for x, other in either_way(node):
                if 0 < (number := scalar(other) or 0) < float("inf") and x.shape == value.shape:
                    self.nodes.append(node)
                    x, factor = self.unscaled(x)
                    return x, factor * number if node.op_type == "Mul" else factor / number
        return value, 1.0


def either_way(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """A binary node's operands, and swapped as well if that makes no difference."""
    left, right = operand(node, 0), operand(node, 1)
    return [(left, right), (right, left)] if node.op_type in ("Add", "Mul") else [(left, right)]


def scalar(value: ir.Value) -> float | None:
    array = None if value.const_value is None or value.const_value.size != 1 else constant(value)
    return None if array is None else float(array.item())


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
