"""Undoing ONNX Runtime's NCHWc layout, which it writes into a file that it optimises fully on x86.

Between a ReorderInput and a ReorderOutput, channels are padded to a whole number of blocks and stored a block
at a time. Read as plain NCHW tensors with those padded channels, the elementwise operators and concatenations
there mean the same. Only the filters, and the reshapes that expose a block, depend on the layout.
"""

import onnx
import onnx_ir as ir

from tensorgraft.errors import ModelError
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import constant, operand, standard_op
from tensorgraft.graph.opset import CONTRIB
from tensorgraft.runtime import host

_DOMAIN = "com.microsoft.nchwc"
_AVX2, _AVX512 = 8, 16  # channels in a block


def undo_nchwc(model: ir.Model) -> None:
    nodes = [node for node in model.graph.all_nodes() if node.domain == _DOMAIN]
    if not nodes:
        return
    model.opset_imports.setdefault(CONTRIB, 1)
    editor, reshapes = Editor(model.graph), _block_reshapes(model.graph)
    block = _block_size(nodes, reshapes)
    for node in reshapes:
        editor.rewrite(node, "Identity", node.inputs[0])
    for node in nodes:
        if node.op_type == "Conv":
            _convolution(editor, node, block)
        elif node.op_type == "ReorderInput":
            _reorder_input(editor, node, block)
        elif node.op_type == "ReorderOutput":
            _reorder_output(editor, node)
        elif node.op_type == "Upsample":
            _upsample(editor, node)
        else:  # the pools have the standard names and attributes
            node.domain = ""
            node.attributes.pop("storage_order", None)


def _block_reshapes(graph: ir.Graph) -> list[ir.Node]:
    """ONNX Runtime broadcasts blocked tensors by reshaping them to (N, C / block, H, W, block) and back."""
    blocked: set[ir.Value | None] = set()
    reshapes = []
    for node in graph.all_nodes():
        if node.op_type != "ReorderOutput" and (node.domain == _DOMAIN or blocked.intersection(node.inputs)):
            blocked.update(node.outputs)
            reshapes += [node] if standard_op(node) == "Reshape" else []
    return reshapes


def _block_size(nodes: list[ir.Node], reshapes: list[ir.Node]) -> int:
    """The file does not state it. Where its shapes fit both sizes, it is this CPU's, as in ONNX Runtime."""
    for target in (constant(operand(node, 1)) for node in reshapes):
        if target is not None and target.size == 5:
            return int(target[-1])
    for node in nodes:
        if node.op_type == "Conv" and (weight := constant(operand(node, 1))) is not None and weight.ndim == 4:
            filters, channels = weight.shape[:2]
            readers = (use.node for use in node.outputs[0].uses() if use.node.op_type == "ReorderOutput")
            if filters % _AVX512:
                return _AVX2
            if any(filters - reader.attributes.get_int("channels", filters) >= _AVX2 for reader in readers):
                return _AVX512
            if channels % _AVX2 and channels > _AVX2:
                return _AVX512
    return _own_block_size()


def _own_block_size() -> int:
    text = f"""<ir_version: 10, opset_import: ["": 13, "{_DOMAIN}": 1]>
        probe (float[1, 4, 1, 1] x) => (float[] y) {{ y = {_DOMAIN}.ReorderInput(x) }}"""
    try:
        return int(host.session(onnx.parser.parse_model(text).SerializeToString()).get_outputs()[0].shape[1])
    except ModelError as error:
        raise ModelError(
            "ONNX Runtime optimised this file for another kind of CPU (its NCHWc layout). Give the original."
        ) from error


def _convolution(editor: Editor, node: ir.Node, block: int) -> None:
    weight = constant(operand(node, 1))
    if weight is None or weight.ndim != 4 or len(weight) % block:
        raise ModelError(f"NCHWc convolution '{node.name}' has no blocked filter. Give the original model.")
    filters, channels, height, width = weight.shape
    inner = 1 if channels % block else block  # only the outputs are blocked if it is depthwise, or reads NCHW
    blocks = weight.reshape(filters // block, channels // inner, height, width, inner, block)
    editor.set_input(node, 1, blocks.transpose(0, 5, 1, 4, 2, 3).reshape(weight.shape))
    node.domain, node.op_type = CONTRIB, "FusedConv"  # which has the same inputs and attributes


def _reorder_input(editor: Editor, node: ir.Node, block: int) -> None:
    data = node.inputs[0]
    if node.attributes.get_int("channels_last", 0):
        data = editor.insert(node, "Transpose", data, perm=[0, 3, 1, 2])
    channels = editor.insert(node, "Gather", editor.insert(node, "Shape", data), [1])
    missing = editor.insert(node, "Mod", editor.insert(node, "Neg", channels), [block])
    editor.rewrite(node, "Pad", data, editor.insert(node, "Concat", [0] * 5, missing, [0, 0], axis=0))


def _reorder_output(editor: Editor, node: ir.Node) -> None:
    kept = editor.insert(node, "Slice", node.inputs[0], [0], [node.attributes.get_int("channels", 0)], [1])
    if node.attributes.get_int("channels_last", 0):
        editor.rewrite(node, "Transpose", kept, perm=[0, 2, 3, 1])
    else:
        editor.rewrite(node, "Identity", kept)


def _upsample(editor: Editor, node: ir.Node) -> None:
    scales = ir.tensor(node.attributes.get_ints("scales", ()), ir.DataType.FLOAT).numpy()
    attributes = {
        name: node.attributes.get_string(name, default)
        for name, default in (("mode", "nearest"), ("coordinate_transformation_mode", "asymmetric"))
    }
    editor.rewrite(node, "Resize", node.inputs[0], None, scales, nearest_mode="floor", **attributes)
