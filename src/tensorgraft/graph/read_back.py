"""Sizes that a model computes from its data and that have no useful bound, such as a speech model's frames.

The end of such a `Range` becomes a free symbol like those of the inputs. At run time its value is read back
from the device, and the later segments are launched for it.
"""

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.arithmetic import READ_BACK
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import constant, operand, standard_op
from tensorgraft.graph.shapes import known_shape
from tensorgraft.shapes.dim import Scope, Symbol, symbols_of

_USUAL = 509  # tactics are chosen for it. An input's size is unlikely to equal it by chance
_PASSES_BOUND_ON = "Cast", "Identity", "ReduceMax", "ReduceMin", "Reshape", "Squeeze", "Unsqueeze"


def with_sizes_read_back(model: ir.Model, scope: Scope) -> ir.Model | None:
    """A copy, which is yet to be specialised again, or None if there is no such size."""
    if not any(map(_counts_to_data, model.graph)):
        return None
    model = model.clone()
    editor, marked = Editor(model.graph), dict[ir.Value | None, ir.Value]()
    for node in list(filter(_counts_to_data, model.graph)):
        if (end := node.inputs[1]) not in marked:
            marked[end] = value = editor.insert(node, "Max", end, np.int64(1))  # which changes nothing
            name = f"read_back_{len(scope.symbols)}"
            editor.added[-1].meta[READ_BACK] = scope.symbol(name, usual=_USUAL, holder=value.name)
        node.replace_input_with(1, marked[end])
    return model


def is_unguarded(scope: Scope) -> bool:
    """Whether nothing was assumed of these sizes but an upper bound. No guard could be tested in time."""
    late = {symbol for symbol in scope.symbols if symbol.holder}
    assumed = symbols_of(*(guard.value for guard in scope.guards), *scope.replacements.values())
    solved = {atom for atom in scope.replacements if isinstance(atom, Symbol)}
    return late.isdisjoint(assumed | solved) and all(s.low == 1 and s.high > _USUAL for s in late)


def _counts_to_data(node: ir.Node) -> bool:
    if standard_op(node) != "Range" or known_shape(node.outputs[0]) is not None:
        return False
    start, end, step = node.inputs
    from_zero = constant(start) == 0 and constant(step) == 1 and node.outputs[0].dtype == ir.DataType.INT64
    return bool(from_zero) and _is_positive(end)


def _is_positive(value: ir.Value | None) -> bool:
    """Whether the model itself keeps it at 1 or more. Kernels take no empty tensor."""
    if (known := constant(value)) is not None:
        return bool((known >= 1).all())
    node = None if value is None else value.producer()
    if node is None:
        return False
    if node.op_type == "Clip":
        return _is_positive(operand(node, 1)) and (not operand(node, 2) or _is_positive(operand(node, 2)))
    if node.op_type == "Max":
        return any(map(_is_positive, node.inputs))
    return standard_op(node) in _PASSES_BOUND_ON and _is_positive(node.inputs[0])
