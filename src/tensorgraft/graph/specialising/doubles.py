"""Computes in float32 what a model widens from 16 bits to 64 and then narrows to 16 again.

PyTorch's older exporter does that for the variance of a float16 layer normalisation.
"""

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import constant, standard_op

_VARIANCE = ("Add", "Div", "Pow", "ReduceMean", "Sqrt")  # float32 holds the square of any float16


def narrow_doubles(editor: Editor) -> None:
    for cast in list(editor.graph):
        source = cast.inputs[0] if standard_op(cast) == "Cast" else None
        widens = source and (source.dtype, cast.outputs[0].dtype) == (ir.DataType.FLOAT16, ir.DataType.DOUBLE)
        nodes = _variance_after(cast) if widens else []
        for node in nodes:
            node.outputs[0].dtype = ir.DataType.FLOAT
            for index, array in enumerate(map(constant, node.inputs)):
                if array is not None and array.dtype == np.float64:
                    editor.set_input(node, index, array.astype(np.float32))
        if nodes:
            cast.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)


def _variance_after(cast: ir.Node) -> list[ir.Node]:
    """The cast and the nodes up to the casts back, if each of the variance's operators comes once."""
    nodes = [cast]
    for node in nodes:
        if node.outputs[0].is_graph_output():
            return []
        for reader in node.outputs[0].consumers():
            narrows = standard_op(reader) == "Cast" and reader.outputs[0].dtype == ir.DataType.FLOAT16
            if standard_op(reader) not in _VARIANCE and not narrows:
                return []
            nodes += [] if narrows or reader in nodes else [reader]
    operands = [value for node in nodes[1:] for value in node.inputs if value and value.const_value is None]
    squares = all(np.all(constant(node.inputs[1]) == 2) for node in nodes if node.op_type == "Pow")
    closed = all(value.producer() in nodes for value in operands)
    return (
        nodes if squares and closed and sorted(node.op_type for node in nodes[1:]) == list(_VARIANCE) else []
    )
