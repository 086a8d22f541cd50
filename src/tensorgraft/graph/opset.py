"""Bringing a model's opset into the range that the compiler and ONNX Runtime both read.

A model inside that range keeps its opset. Outside it, only operators whose meaning is known to survive are
moved: ONNX's own converter is not exact (Hardmax, Resize) and renames values.
"""

import functools

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from tensorgraft.errors import ModelError
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import operand, standard_op
from tensorgraft.graph.upgrading import has_upgrade, like_data, upgrade
from tensorgraft.runtime import host

OLDEST = 13  # the first with per-axis quantization
HAS_LAYER_NORMALIZATION = 17
AXES_AS_INPUT = 18  # from it on, every reduction takes them so
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
_UPGRADABLE = 7  # before it, broadcasting had other rules
_ALWAYS_OPENS = 26  # the newest that every supported ONNX Runtime accepts

# The opset at which attributes became inputs, and those attributes in input order.
_BECAME_INPUTS = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    **{
        f"Reduce{kind}": (AXES_AS_INPUT, ("axes",))
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
    },
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
}


def opset_of(node: ir.Node) -> int:
    """For the few operators whose defaults changed."""
    assert node.graph is not None
    return node.graph.opset_imports[""]


def settle_opset(model: ir.Model) -> None:
    opset = model.opset_imports.setdefault("", OLDEST)
    nodes = [node for node in model.graph.all_nodes() if standard_op(node)]
    if opset > _ALWAYS_OPENS:
        newest = next(
            (version for version in range(opset, _ALWAYS_OPENS, -1) if _host_opens(version)), _ALWAYS_OPENS
        )
        if all(fits(node, newest) for node in nodes):
            model.opset_imports[""] = newest
    elif _UPGRADABLE <= opset < OLDEST and all(has_upgrade(node, opset) for node in nodes):
        _upgrade(model, nodes, opset)
        model.opset_imports[""] = OLDEST


def raise_opset(model: ir.Model, opset: int) -> None:
    """Brings a clean model up to an opset of at most 19."""
    if (own := model.opset_imports[""]) >= opset:
        return
    editor = Editor(model.graph)
    for node in filter(standard_op, list(model.graph.all_nodes())):
        since, attributes = _BECAME_INPUTS.get(node.op_type, (0, ()))
        if own < since <= opset:
            _move_to_inputs(editor, node, attributes)
        elif node.op_type == "Split" and own < 18 <= opset and operand(node, 1) is None:
            node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
        elif node.op_type == "RoiAlign" and own < 16 <= opset:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
        if own < OLDEST or not fits(node, opset):
            raise ModelError(
                f"'{node.name}' cannot be moved to opset {opset}. Export the model in that opset."
            )
    model.opset_imports[""] = opset


@functools.cache
def _host_opens(opset: int) -> bool:
    """The onnx package writes a new opset some releases before ONNX Runtime accepts it."""
    text = f'<ir_version: 10, opset_import: ["": {opset}]> probe (float x) => (float y) {{y = Neg(x)}}'
    try:
        host.session(onnx.parser.parse_model(text).SerializeToString())
    except ModelError:
        return False
    return True


def fits(node: ir.Node, opset: int) -> bool:
    """Later opsets add types, inputs and attributes; a node that uses none of them means the same."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return len(node.inputs) <= schema.max_input and all(name in schema.attributes for name in node.attributes)


def _upgrade(model: ir.Model, nodes: list[ir.Node], opset: int) -> None:
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    editor = Editor(model.graph)
    for node in nodes:
        since, attributes = _BECAME_INPUTS.get(node.op_type, (0, ()))
        if opset < since <= OLDEST:
            _move_to_inputs(editor, node, attributes)
        upgrade(editor, node, opset)


def _move_to_inputs(editor: Editor, node: ir.Node, attributes: tuple[str, ...]) -> None:
    for index, name in enumerate(attributes, start=1):
        if (attribute := node.attributes.pop(name, None)) is not None:
            real = attribute.type == ir.AttributeType.FLOAT
            data = like_data(node, attribute.value) if real else np.array(attribute.value, np.int64)
            editor.set_input(node, index, data)
