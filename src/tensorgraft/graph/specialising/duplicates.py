"""Computes a mask once where each layer of a model works it out again from the same integers."""

import onnx_ir as ir

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import absorb
from tensorgraft.graph.nodes import constant, standard_op

_ON_MASKS = {
    "Add", "And", "Cast", "Equal", "Expand", "Flatten", "Gather", "Greater", "Less", "Mul", "Not", "Or",
    "Reshape", "Slice", "Sub", "Unsqueeze", "Where",
}  # fmt: skip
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
            or node.outputs[0].is_graph_output()
        ):
            continue
        attributes = sorted((name, attribute.value) for name, attribute in node.attributes.items())
        earlier = first.setdefault((node.op_type, *attributes, *operands), node)
        masks.add(earlier.outputs[0])
        if earlier is not node:
            absorb(earlier, node)
            editor.replace(node, earlier.outputs)


def _small_constant(value: ir.Value | None) -> object:
    small = (
        value is not None and value.const_value is not None and value.const_value.size <= _LARGEST_CONSTANT
    )
    array = constant(value) if small else None
    return None if array is None else (array.dtype, array.shape, array.tobytes())
