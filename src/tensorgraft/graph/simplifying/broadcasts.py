"""Keeps constants small where a large fixed batch would make them too large to fold.

Position numbers, token types and biases are the same for every sample. They stay as an Expand of a small
constant, which a reader that broadcasts can do without.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import are_constant, constant, written_by


def look_up_once(editor: Editor, node: ir.Node) -> None:
    """For a Gather from a constant by constant indices that are alike along their first axis."""
    table, indices = node.inputs
    places = constant(indices) if table and table.const_value is not None else None
    if table is None or places is None or places.ndim < 2 or len(places) < 2 or (places != places[0]).any():
        return
    if table.shape and not node.attributes.get_int("axis", 0):
        shape = np.array([*places.shape, *table.shape.numpy()[1:]], np.int64)
        rows = editor.insert(node, "Gather", table, places[:1])
        editor.replace(node, [editor.insert(node, "Expand", rows, shape)], rename=True)


def read_unexpanded(editor: Editor, node: ir.Node) -> None:
    """Gives a node that broadcasts the constants that its operands are expanded from."""
    if not any(map(_unexpanded, node.inputs)):
        return
    old = [value for value in node.inputs if value and value.shape is not None and value.shape.is_static()]
    if len(old) < len(node.inputs) or (shape := _broadcast(old)) is None:
        return
    new = [_unexpanded(value) or value for value in old]
    if _broadcast(new) == shape:
        for index, value in enumerate(new):
            node.replace_input_with(index, value)
    else:
        attributes: dict[str, Any] = dict(node.attributes)
        small = editor.insert(node, node.op_type, *new, **attributes)
        editor.replace(node, [editor.insert(node, "Expand", small, np.array(shape, np.int64))], rename=True)


def _unexpanded(value: ir.Value | None) -> ir.Value | None:
    node = written_by(value, "Expand")
    return node.inputs[0] if node and are_constant(node.inputs) else None


def _broadcast(values: list[ir.Value]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(value.shape.numpy() for value in values if value.shape is not None))
    except ValueError:  # an invalid node, which inference reports
        return None
