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
# The opset before which an operator meant something that is not rewritten here.
_STUCK_BEFORE = {"Resize": 11, "Scan": 9, "Scatter": OLDEST, "TopK": 10}
_FLATTENING = ("Hardmax", "LogSoftmax", "Softmax")


def settle_opset(model: ir.Model) -> None:
    opset = model.opset_imports.setdefault("", OLDEST)
    nodes = [node for node in model.graph.all_nodes() if standard_op(node)]
    if opset > _ALWAYS_OPENS:
        newest = next(
            (version for version in range(opset, _ALWAYS_OPENS, -1) if _host_opens(version)), _ALWAYS_OPENS
        )
        if all(_fits(node, newest) for node in nodes):
            model.opset_imports[""] = newest
    elif _UPGRADABLE <= opset < OLDEST and not any(_is_stuck(node, opset) for node in nodes):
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
        if own < OLDEST or not _fits(node, opset):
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


def _fits(node: ir.Node, opset: int) -> bool:
    """Later opsets add types, inputs and attributes; a node that uses none of them means the same."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return len(node.inputs) <= schema.max_input and all(name in schema.attributes for name in node.attributes)


def _is_stuck(node: ir.Node, opset: int) -> bool:
    return opset < _STUCK_BEFORE.get(node.op_type, 0) or node.attributes.get_int("spatial", 1) == 0


def _upgrade(model: ir.Model, nodes: list[ir.Node], opset: int) -> None:
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    editor = Editor(model.graph)
    for node in nodes:
        since, attributes = _BECAME_INPUTS.get(node.op_type, (0, ()))
        if opset < since <= OLDEST:
            _move_to_inputs(editor, node, attributes)
        elif node.op_type == "Upsample":
            _upsample_to_resize(editor, node)
        elif node.op_type in _FLATTENING:
            _flatten_around(editor, node)
        elif node.op_type == "BatchNormalization":
            node.attributes.pop("spatial", None)


def _move_to_inputs(editor: Editor, node: ir.Node, attributes: tuple[str, ...]) -> None:
    data = node.inputs[0] if node.inputs else None
    real = data.dtype.numpy() if data is not None and data.dtype is not None else np.dtype(np.float32)
    for index, name in enumerate(attributes, start=1):
        if (attribute := node.attributes.pop(name, None)) is not None:
            dtype = real if attribute.type == ir.AttributeType.FLOAT else np.dtype(np.int64)
            with np.errstate(over="ignore"):  # Clip's bounds default to the limits of float32
                editor.set_input(node, index, np.array(attribute.value, dtype))


def _upsample_to_resize(editor: Editor, node: ir.Node) -> None:
    scales = operand(node, 1) or editor.constant(
        f"{node.name}/scales", np.array(node.attributes.pop("scales").value, np.float32)
    )
    node.op_type = "Resize"
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    node.resize_inputs(3)
    node.replace_input_with(1, None)
    node.replace_input_with(2, scales)


def _flatten_around(editor: Editor, node: ir.Node) -> None:
    """Before opset 13, Softmax and its kin work on all the axes from `axis` on, taken together."""
    data = node.inputs[0] if node.inputs else None
    axis = node.attributes.get_int("axis", 1)
    node.attributes["axis"] = ir.AttrInt64("axis", -1)
    if data is None or axis == -1 or (data.shape is not None and axis == len(data.shape) - 1):
        return
    rows = editor.insert(node, node.op_type, editor.insert(node, "Flatten", data, axis=axis), axis=-1)
    shape = editor.insert(node, "Shape", data)
    node.op_type = "Reshape"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, rows)
    node.replace_input_with(1, shape)
