"""From ONNX nodes to layers. The table in `operators` is the only statement of what is supported."""

from collections.abc import Sequence

import onnx_ir as ir

from tensorgraft.graph.nodes import reads
from tensorgraft.graph.specialising.repeats import batch_source
from tensorgraft.ir.operators import (  # noqa: F401  they fill the table
    attention,
    embeddings,
    integers,
    logic,
    movement,
    normalization,
    pointwise,
    products,
    reductions,
    resize,
    selection,
    windows,
)
from tensorgraft.ir.operators.matcher import RECOGNISERS
from tensorgraft.ir.operators.program_builder import ProgramBuilder
from tensorgraft.ir.operators.table import LOWERINGS, Unsupported, is_constant
from tensorgraft.ir.program import Program

__all__ = ["LOWERINGS", "activations", "lower", "refusal"]

_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.BOOL, *integers.TYPES


def lower(nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Program:
    """The unfused program, in the model's types, for nodes in running order of which none is refused.

    Either all of the inputs have the free batch or none has.
    """
    builder = ProgramBuilder(nodes, inputs)
    for node in nodes:
        if node.op_type not in RECOGNISERS or not RECOGNISERS[node.op_type](builder, node):
            LOWERINGS[node.op_type](builder, node)
    return builder.finish(outputs)


def activations(node: ir.Node) -> list[ir.Value]:
    """What a segment must hold to run the node. To repeat a constant, it needs only to know the batch."""
    source = batch_source(node)
    return [source] if source else [value for value in reads(node) if not is_constant(value)]


def refusal(node: ir.Node) -> str | None:
    """Why the node must stay with the host, or None if it can be lowered."""
    if node.domain or node.op_type not in LOWERINGS:
        return "unsupported operator"
    outputs = node.outputs if node.op_type == "Split" else node.outputs[:1]
    for extra in node.outputs[len(outputs) :]:
        if extra.uses() or extra.is_graph_output():
            return f"its extra output '{extra.name}' is used"
    inputs = activations(node)
    for value in (*inputs, *outputs):
        if value.dtype is None or not isinstance(value.type, ir.TensorType):
            return f"'{value.name}' is not known to be a tensor"
        pixels = value.dtype == ir.DataType.UINT8 and value in inputs and node.op_type in ("Cast", "Expand")
        if value.dtype not in _TYPES and not pixels:
            return f"'{value.name}' has type {value.dtype.name.lower()}"
    if (large := integers.inexact(node)) and large.dtype:
        return f"'{large.name}' has type {large.dtype.name.lower()}, and float32 may not compute it exactly"
    try:
        lower([node], inputs, outputs)
    except Unsupported as reason:
        return str(reason)
    return None
