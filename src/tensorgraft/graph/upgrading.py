"""Rewrites of the operators whose form changed between opsets 7 and 13.

Each keeps what ONNX Runtime computes for the old form, and changes its node in place, so that it also works
inside a subgraph.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import constant, is_needed, operand

_END = np.iinfo(np.int64).max


def upgrade(editor: Editor, node: ir.Node, opset: int) -> None:
    """Gives a node of this opset its form in opset 13, apart from attributes that only became inputs."""
    changed, rewrite = _REWRITES.get(node.op_type, (0, None))
    if rewrite is not None and opset < changed and any(node.inputs):
        rewrite(editor, node)


def has_upgrade(node: ir.Node, opset: int) -> bool:
    """Scan lost its `sequence_lens` in opset 9, and nothing took its place."""
    return not (node.op_type == "Scan" and opset < 9 and operand(node, 0) is not None)


def like_data(node: ir.Node, numbers: ArrayLike) -> NDArray[Any]:
    """These numbers in the type of the node's first input."""
    data = operand(node, 0)
    dtype = data.dtype.numpy() if data is not None and data.dtype is not None else np.dtype(np.float32)
    with np.errstate(over="ignore"):  # Clip's bounds default to the limits of float32
        return np.array(numbers, dtype)


def _data(node: ir.Node) -> ir.Value:
    return next(filter(None, node.inputs))


def _float(node: ir.Node, name: str, default: float) -> NDArray[Any]:
    return like_data(node, node.attributes.get_float(name, default))


def _resize(editor: Editor, node: ir.Node) -> None:
    """Upsample, and Resize in opset 10, whose nearest pixel rounds up along an axis that shrinks."""
    data, mode = _data(node), node.attributes.get_string("mode", "nearest")
    scales = operand(node, 1) or editor.constant(
        f"{node.name}/scales", np.array(node.attributes.get_floats("scales", ()), np.float32)
    )
    known, rounding = constant(scales), "floor"
    common: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if node.op_type == "Resize" and mode == "nearest" and (known is None or (known < 1).any()):
        rounding = "ceil"
        if known is None or (known > 1).any():
            growing, scales = (editor.insert(node, op, scales, np.float32(1)) for op in ("Max", "Min"))
            data = editor.insert(node, "Resize", data, None, growing, nearest_mode="floor", **common)
    editor.rewrite(node, "Resize", data, None, scales, nearest_mode=rounding, **common)


def _softmax(editor: Editor, node: ir.Node) -> None:
    """Before opset 13, Softmax and its kin work on all the axes from `axis` on, taken together."""
    data, axis = _data(node), node.attributes.get_int("axis", 1)
    node.attributes["axis"] = ir.AttrInt64("axis", -1)
    if axis != -1 and (data.shape is None or axis != len(data.shape) - 1):
        rows = editor.insert(node, node.op_type, editor.insert(node, "Flatten", data, axis=axis), axis=-1)
        editor.rewrite(node, "Reshape", rows, editor.insert(node, "Shape", data))


def _batch_normalization(editor: Editor, node: ir.Node) -> None:
    """With `spatial=0`, every element of a sample has statistics of its own."""
    spatial = node.attributes.pop("spatial", None)
    if spatial is None or spatial.value or len(node.inputs) != 5 or any(map(is_needed, node.outputs[1:])):
        return
    data, gain, bias, mean, variance = node.inputs
    add = functools.partial(editor.insert, node)
    gain = add("Div", gain, add("Sqrt", add("Add", variance, _float(node, "epsilon", 1e-5))))
    editor.rewrite(node, "Add", add("Mul", add("Sub", data, mean), gain), bias)


def _top_k(editor: Editor, node: ir.Node) -> None:
    if (count := node.attributes.pop("k", None)) is not None:
        editor.set_input(node, 1, np.array([count.value], np.int64))


def _scan(editor: Editor, node: ir.Node) -> None:
    """In opset 8 all inputs and outputs have a batch axis first, so an outer Scan runs along that."""
    batched = [value for value in node.inputs if value is not None]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if "directions" in attributes:
        attributes["scan_input_directions"] = attributes.pop("directions")
    rows, results = (
        [ir.Value(name=editor.names.fresh(f"{value.name}/row"), type=value.type) for value in values]
        for values in (batched, node.outputs)
    )
    inner = ir.node("Scan", rows, attributes, outputs=results, name=editor.names.fresh(f"{node.name}/Scan"))
    body = ir.Graph(rows, results, nodes=[inner], name=f"{node.name}/batch")
    editor.rewrite(node, "Scan", *batched, body=body, num_scan_inputs=len(batched))


def _renamed(op: str) -> Callable[[Editor, ir.Node], None]:
    return lambda editor, node: setattr(node, "op_type", op)


def _affine(editor: Editor, node: ir.Node) -> None:
    scaled = editor.insert(node, "Mul", _data(node), _float(node, "alpha", 1))
    editor.rewrite(node, "Add", scaled, _float(node, "beta", 0))


def _image_scaler(editor: Editor, node: ir.Node) -> None:
    bias = like_data(node, node.attributes.get_floats("bias", [0.0])).reshape(-1, 1, 1)
    editor.rewrite(node, "Add", editor.insert(node, "Mul", _data(node), _float(node, "scale", 1)), bias)


def _scaled(op: str) -> Callable[[Editor, ir.Node], None]:
    """`alpha * op(beta * x)`"""

    def rewrite(editor: Editor, node: ir.Node) -> None:
        curve = editor.insert(node, op, editor.insert(node, "Mul", _data(node), _float(node, "beta", 1)))
        editor.rewrite(node, "Mul", curve, _float(node, "alpha", 1))

    return rewrite


def _crop(editor: Editor, node: ir.Node) -> None:
    left, top, right, bottom = [*node.attributes.get_ints("border", ()), 0, 0, 0, 0][:4]
    size = node.attributes.get_ints("scale", ())
    ends = np.add((top, left), size) if len(size) == 2 else [-bottom or _END, -right or _END]
    editor.rewrite(node, "Slice", _data(node), [top, left], ends, [2, 3])


def _mean_variance_normalization(editor: Editor, node: ir.Node) -> None:
    data, axes = _data(node), [0, 1, 2, 3] if node.attributes.get_int("across_channels", 0) else [0, 2, 3]
    if node.attributes.get_int("normalize_variance", 1):
        editor.rewrite(node, node.op_type, data, axes=axes)
    else:
        editor.rewrite(node, "Sub", data, editor.insert(node, "ReduceMean", data, axes=axes))


# The opset in which each operator's old form ended, and its rewrite.
_REWRITES: Mapping[str, tuple[int, Callable[[Editor, ir.Node], None]]] = {
    "BatchNormalization": (9, _batch_normalization),
    "Resize": (11, _resize),
    "Scan": (9, _scan),
    "Scatter": (13, _renamed("ScatterElements")),
    "TopK": (10, _top_k),
    "Upsample": (13, _resize),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (13, _softmax)),
    # Experimental operators, which early converters wrote and ONNX Runtime still runs.
    "Affine": (10, _affine),
    "Crop": (10, _crop),
    "DynamicSlice": (10, _renamed("Slice")),
    "ImageScaler": (10, _image_scaler),
    "MeanVarianceNormalization": (9, _mean_variance_normalization),
    "ParametricSoftplus": (10, _scaled("Softplus")),
    "ScaledTanh": (10, _scaled("Tanh")),
}
