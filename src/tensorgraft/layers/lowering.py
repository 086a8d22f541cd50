"""From ONNX nodes to layers. The table in `operators` is the only statement of what is supported."""

from collections.abc import Sequence

import onnx_ir as ir

from tensorgraft.layers.operators import movement, pointwise, products, windows  # noqa: F401  fill the table
from tensorgraft.layers.operators.draft import Draft
from tensorgraft.layers.operators.table import LOWERINGS, Unsupported, is_constant
from tensorgraft.layers.program import Program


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
    for extra in node.outputs[1:]:
        if extra.uses() or extra.is_graph_output():
            return f"its extra output '{extra.name}' is used"
    inputs = dict.fromkeys(value for value in node.inputs if value is not None and not is_constant(value))
    try:
        lower([node], list(inputs), node.outputs[:1])
    except Unsupported as reason:
        return str(reason)
    return None
