"""Computes a mask once where each layer of a model works it out again from the same integers."""

import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import absorb
from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.shapes import held_sizes, known_shape
from tensorgraft.graph.traits import Trait

_ON_MASKS = traits.operators(Trait.ELEMENTWISE | Trait.MOVES) - {"Split"} | {"Range"}
_LARGEST_CONSTANT = 1 << 14


def merge_masks(editor: Editor) -> None:
    masks = {value for value in editor.graph.inputs if value.dtype and not value.dtype.is_floating_point()}
    first: dict[object, ir.Node] = {}
    for node in list(editor.graph) if masks else ():
        operands = [value if value in masks else _small_constant(value) for value in node.inputs]
        embeds = node.op_type == "Gather" and node.inputs[0] not in masks
        if (
            standard_op(node) not in _ON_MASKS
            or None in operands
            or embeds
            or held_sizes(node.outputs[0]) is not None
            or node.outputs[0].is_graph_output()
        ):
            continue
        attributes = sorted((name, repr(attribute.value)) for name, attribute in node.attributes.items())
        earlier = first.setdefault((node.op_type, *attributes, *operands), node)
        masks.add(earlier.outputs[0])
        if earlier is not node:
            absorb(earlier, node)
            editor.replace(node, earlier.outputs)


def _small_constant(value: ir.Value | None) -> object:
    if value is not None and held_sizes(value) is not None and (sizes := sizes_in(value)):
        return value.dtype, known_shape(value), *sizes
    small = (
        value is not None and value.const_value is not None and value.const_value.size <= _LARGEST_CONSTANT
    )
    array = constant(value) if small else None
    return None if array is None else (array.dtype, array.shape, array.tobytes())
