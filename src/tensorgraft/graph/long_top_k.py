"""TopK of a long row in two stages, since the GPU's kernel gives each row to one block.

The first stage takes the K largest of each piece of the row, and the second the K largest of those. Both keep
equal values in the order of their places, so the result is the same.
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from tensorgraft.graph import shape_rules
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.inference import infer
from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.shapes import known_shape

_SHORTEST = 1 << 14
_FEWEST_PIECES = 4


def split_long_top_k(model: ir.Model, nodes: Iterable[ir.Node]) -> bool:
    """Rewrite those of these nodes that gain by it, in place. Returns whether there were any."""
    long = {node: pieces for node in nodes if (pieces := _pieces(node)) >= _FEWEST_PIECES}
    if not long:
        return False
    editor = Editor(model.graph)
    for node, pieces in long.items():
        editor.added.clear()
        _split(editor, node, pieces)
        for new in (new for new in model.graph if new is node or new in editor.added):
            infer(model, new)
            shape_rules.refine(new)
    editor.prune()
    return True


def _pieces(node: ir.Node) -> int:
    """The number that makes the rows of both stages about equally long."""
    if standard_op(node) != "TopK" or not node.attributes.get_int("largest", 1):
        return 1
    data, k = node.inputs[0], constant(node.inputs[1])
    shape, floats = known_shape(data), (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    if data is None or data.dtype not in floats or k is None or not shape or not isinstance(shape[-1], int):
        return 1
    is_last = node.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
    return math.isqrt(shape[-1] // max(int(k.item()), 64)) if is_last and shape[-1] >= _SHORTEST else 1


def _split(editor: Editor, node: ir.Node, pieces: int) -> None:
    data, k = node.inputs
    shape, indices = known_shape(data), node.outputs[1]
    assert data is not None and data.dtype is not None and shape is not None
    length, same = int(shape[-1]), [0] * (len(shape) - 1)
    each = -(-length // pieces)
    if missing := pieces * each - length:
        lowest = np.array(-np.inf, data.dtype.numpy())
        data = editor.insert(node, "Pad", data, np.array([*same, 0, *same, missing]), lowest)
    values = editor.insert(
        node, "TopK", editor.insert(node, "Reshape", data, np.array([*same, pieces, each])), k
    )
    first = editor.added[-1]
    first.resize_outputs(2)
    first.outputs[1].name = editor.names.fresh(f"{first.name}/places")
    places = editor.insert(node, "Add", first.outputs[1], np.arange(pieces)[:, None] * each)
    row = np.array([*same, -1])
    node.replace_input_with(0, editor.insert(node, "Reshape", values, row))
    places = editor.insert(node, "Reshape", places, row)

    # The node's own indices now count candidates. A gather takes over their name and their readers.
    name = editor.names.fresh(f"{node.name}/GatherElements")
    gather = ir.node("GatherElements", [places, None], {"axis": -1}, name=name)
    indices.replace_all_uses_with(gather.outputs[0], replace_graph_outputs=True)
    gather.outputs[0].name, indices.name = indices.name, editor.names.fresh(f"{node.name}/candidates")
    gather.replace_input_with(1, indices)
    node.append(gather)
    editor.added.append(gather)
