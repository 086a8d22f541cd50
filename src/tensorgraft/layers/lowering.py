"""From ONNX nodes to layers. The table in `operators` is the only statement of what is supported."""

from collections.abc import Sequence

import onnx_ir as ir

from tensorgraft.layers.operators import (  # noqa: F401  they fill the table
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
from tensorgraft.layers.operators.draft import Draft
from tensorgraft.layers.operators.table import LOWERINGS, Unsupported, is_constant
from tensorgraft.layers.program import Program

__all__ = ["LOWERINGS", "lower", "refusal"]

_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.BOOL
# Kernels compute in float32, so integers get no further than these ways in and out.
_READS = {"Cast": ir.DataType.UINT8}
_WRITES = {"ArgMax": ir.DataType.INT64, "ArgMin": ir.DataType.INT64}


def lower(nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Program:
    """The unfused program, in the model's types, for nodes in running order of which none is refused.

    Either all of the inputs have the free batch or none has.
    """
    draft = Draft(nodes, inputs)
    for node in nodes:
        LOWERINGS[node.op_type](draft, node)
    return draft.finish(outputs)


def refusal(node: ir.Node) -> str | None:
    """Why the node must stay with the host, or None if it can be lowered."""
    if node.domain or node.op_type not in LOWERINGS:
        return "unsupported operator"
    outputs = node.outputs if node.op_type == "Split" else node.outputs[:1]
    for extra in node.outputs[len(outputs) :]:
        if extra.uses() or extra.is_graph_output():
            return f"its extra output '{extra.name}' is used"
    inputs = list(
        dict.fromkeys(value for value in node.inputs if value is not None and not is_constant(value))
    )
    for values, exceptions in ((inputs, _READS), (outputs, _WRITES)):
        for value in values:
            if value.dtype is None or not isinstance(value.type, ir.TensorType):
                return f"'{value.name}' is not known to be a tensor"
            if value.dtype not in (*_TYPES, exceptions.get(node.op_type)):
                return f"'{value.name}' has type {value.dtype.name.lower()}"
    try:
        lower([node], inputs, outputs)
    except Unsupported as reason:
        return str(reason)
    return None
