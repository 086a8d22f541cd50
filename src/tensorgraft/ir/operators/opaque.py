"""Operators that one kernel runs whole: TopK, and custom operators."""

import onnx_ir as ir

from tensorgraft.custom import detection
from tensorgraft.graph import custom_nodes
from tensorgraft.graph.nodes import is_needed, standard_op
from tensorgraft.ir.layer import ExtraOutput, Opaque
from tensorgraft.ir.operators.program_builder import ProgramBuilder, natural
from tensorgraft.ir.operators.table import Unsupported, dims, integers, is_constant, lowers, operand

OPERATORS = {"TopK"}  # the standard ones


def is_opaque(node: ir.Node) -> bool:
    return standard_op(node) in OPERATORS or custom_nodes.operator_of(node) is not None


def add(builder: ProgramBuilder, node: ir.Node) -> None:
    """Add the node as an `Opaque` layer."""

    def order(value: ir.Value) -> tuple[int, ...]:
        return natural(len(dims(value, scalar=True)))

    inputs = tuple(None if x is None or is_constant(x) else builder.read(x, order(x)) for x in node.inputs)
    orders = list(map(order, node.outputs))
    first = builder.write(node.outputs[0], orders[0])
    builder.add(Opaque(nodes=(str(node.name),), output=first, node=node, inputs=inputs))
    for index, value in enumerate(node.outputs):
        if index and is_needed(value):
            output = builder.write(value, orders[index])
            builder.add(ExtraOutput(nodes=(), input=first, output=output, index=index))


@lowers("TopK")
def top_k(builder: ProgramBuilder, node: ir.Node) -> None:
    """A constant `K`, of floats or int32. The result is always sorted, and NaN counts as the largest."""
    integers(node, 1, "K")
    dtype = operand(node, 0).dtype
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.INT32):
        raise Unsupported(f"it sorts values of type {dtype and dtype.name.lower()}")
    add(builder, node)


def custom(builder: ProgramBuilder, node: ir.Node) -> None:
    operator = custom_nodes.operator_of(node)
    assert operator is not None
    if operator.kernel is None and operator not in detection.OPERATORS:
        raise Unsupported("this custom operator has no kernel")
    add(builder, node)
    if operator.kernel is not None:  # it may need fixed sizes, which is found out here
        operator.launched(custom_nodes.input_types(node), custom_nodes.attributes(node))
