"""Padding as explicit numbers on the node that needs it."""

import functools

import numpy as np
import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import absorb, same_values
from tensorgraft.graph.nodes import are_constant, constant, operand, written_by
from tensorgraft.graph.shapes import partial_shape
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.guards import simplified

_WEIGHT = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # which input it is


def resolve_auto_pad(editor: Editor, node: ir.Node) -> None:
    """Turns `auto_pad` into `pads` where the sizes that it depends on are known."""
    mode, data, kernel = node.attributes.get_string("auto_pad", "NOTSET"), operand(node, 0), kernel_of(node)
    if data is None or kernel is None:
        return
    rank = len(kernel)
    strides = node.attributes.get_ints("strides", [1] * rank)
    dilations = node.attributes.get_ints("dilations", [1] * rank)
    if not rank == len(strides) == len(dilations) or min(strides, default=0) < 1:
        return
    pads = list(node.attributes.get_ints("pads", [0] * 2 * rank))
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        reach = np.multiply(np.subtract(kernel, 1), dilations)
        shape = partial_shape(data)
        dims = [None] * rank if shape is None or len(shape) != rank + 2 else shape[2:]
        # Only the remainder by the stride matters, which a free size may leave the same.
        remainders = [
            0 if s == 1 else d and simplified((d - 1) % s) for d, s in zip(dims, strides, strict=True)
        ]
        sizes = [remainder + 1 for remainder in remainders if isinstance(remainder, int)]
        specialised = None not in dims
        lower = int(mode == "SAME_LOWER")
        if len(sizes) == rank:
            total = np.maximum(reach - np.subtract(sizes, 1) % strides, 0)
            before = (total + lower) // 2
            pads = [*before.tolist(), *(total - before).tolist()]
        elif (node.op_type == "Conv" and max(dilations) > 1) or (
            specialised and node.op_type in ("Conv", "MaxPool") and max(dilations) == 1
        ):
            # Windows have fixed padding, and ONNX Runtime refuses `auto_pad` with a dilation.
            padded = _pad_at_run_time(editor, node, data, reach.tolist(), list(strides), lower)
            same_values(padded, data)
            node.replace_input_with(0, padded)
        else:
            return
        if traits.has(node, Trait.POOLS) and np.greater_equal(pads, kernel * 2).any():
            return  # ONNX Runtime refuses such `pads` on a pool
        node.attributes.pop("ceil_mode", None)
    elif mode not in ("NOTSET", "VALID", ""):
        return
    node.attributes.pop("auto_pad", None)
    node.attributes["pads"] = ir.AttrInt64s("pads", [0] * 2 * rank if mode == "VALID" else pads)


def resolve_transposed_pads(node: ir.Node) -> None:
    """Turns a ConvTranspose's `auto_pad` and `output_shape` into `pads`, by ONNX Runtime's rule."""
    mode, data, kernel = node.attributes.get_string("auto_pad", "NOTSET"), operand(node, 0), kernel_of(node)
    if data is None or kernel is None:
        return
    strides, dilations, extra = (
        np.array(node.attributes.get_ints(name, [default] * len(kernel)))
        for name, default in (("strides", 1), ("dilations", 1), ("output_padding", 0))
    )
    if not len(kernel) == len(strides) == len(dilations) == len(extra):
        return
    total = np.subtract(kernel, 1) * dilations + 1 + extra - strides  # beyond the input times the stride
    if wanted := node.attributes.get_ints("output_shape", ())[-len(kernel) :]:
        sizes = [dim for dim in (data.shape or ())[2:] if isinstance(dim, int)]
        if not len(sizes) == len(wanted) == len(kernel) or min(total := total + sizes * strides - wanted) < 0:
            return
    elif not mode.startswith("SAME"):
        return
    total = np.maximum(total, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    node.attributes.pop("auto_pad", None)
    node.attributes.pop("output_shape", None)
    node.attributes["pads"] = ir.AttrInt64s("pads", [*before.tolist(), *(total - before).tolist()])


def settle_output_padding(editor: Editor, node: ir.Node) -> None:
    """Brings a ConvTranspose's `output_padding` below its stride, which ONNX Runtime requires.

    ONNX and PyTorch allow it up to the dilation. It first gives back what `pads` crops from the end; any
    pixels beyond those are reached by no tap, and hold the bias alone.
    """
    extra = np.array(node.attributes.get_ints("output_padding", ()), np.int64)
    strides = node.attributes.get_ints("strides", [1] * len(extra))
    pads = node.attributes.get_ints("pads", [0] * 2 * len(extra))
    if not len(extra) == len(strides) == len(pads) / 2 or (extra < strides).all():
        return
    if "output_shape" in node.attributes or node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return
    before, after = np.reshape(pads, (2, -1))
    extra, after = np.maximum(extra - after, 0), np.maximum(after - extra, 0)
    node.attributes.pop("auto_pad", None)
    node.attributes["pads"] = ir.AttrInt64s("pads", [*before.tolist(), *after.tolist()])
    node.attributes["output_padding"] = ir.AttrInt64s("output_padding", extra.tolist())
    if (extra < strides).all():
        return
    del node.attributes["output_padding"]
    add = functools.partial(editor.insert, node)
    inner = add("ConvTranspose", *node.inputs[:2], **node.attributes)
    result = add("Pad", inner, np.pad(extra, (len(extra) + 4, 0)))
    if (bias := operand(node, 2)) is not None:
        result = add("Add", result, add("Reshape", bias, [-1] + [1] * len(extra)))
    editor.replace(node, [result], rename=True)


def settle_ceil_mode(pool: ir.Node) -> None:
    """Takes away the room for a last window that would start in the padding, and `ceil_mode` if it is idle.

    No runtime computes that window, but before opset 22 shape inference counts it, ONNX Runtime's included.
    """
    data, output = pool.inputs[0], pool.outputs[0]
    if data is None or data.shape is None or output.shape is None or "pads" not in pool.attributes:
        return
    sizes, counts = data.shape[2:], output.shape[2:]
    if not pool.attributes.get_int("ceil_mode") or not all(isinstance(dim, int) for dim in (*sizes, *counts)):
        return
    before, after = np.reshape(pool.attributes["pads"].as_ints(), (2, -1))
    reach = np.subtract(pool.attributes["kernel_shape"].as_ints(), 1) * pool.attributes.get_ints(
        "dilations", 1
    )
    needed = (
        (np.array(counts) - 1) * pool.attributes.get_ints("strides", 1) + reach + 1 - before - np.array(sizes)
    )
    pool.attributes["pads"] = ir.AttrInt64s("pads", [*before.tolist(), *needed.clip(0, after).tolist()])
    if (needed <= after).all():
        del pool.attributes["ceil_mode"]


def kernel_of(node: ir.Node) -> list[int] | None:
    if "kernel_shape" in node.attributes or traits.has(node, Trait.POOLS):
        return list(node.attributes.get_ints("kernel_shape", ())) or None
    weight = operand(node, _WEIGHT.get(node.op_type, 1))
    if weight is None or weight.shape is None or not weight.shape.is_static():
        return None
    return list(weight.shape.numpy()[2:])


def _pad_at_run_time(
    editor: Editor, node: ir.Node, data: ir.Value, reach: list[int], strides: list[int], lower: int
) -> ir.Value:
    add = functools.partial(editor.insert, node)
    sizes = add("Gather", add("Shape", data), np.arange(len(reach)) + 2)
    total = add("Max", add("Sub", reach, add("Mod", add("Sub", sizes, 1), strides)), 0)
    before = add("Div", add("Add", total, lower), 2)
    amounts = add("Concat", [0, 0], before, [0, 0], add("Sub", total, before), axis=0)
    return add("Pad", data, amounts, mode="edge" if node.op_type == "MaxPool" else "constant")


def fold_pad(editor: Editor, window: ir.Node) -> None:
    """Makes a convolution or a max pool do the zero padding of a Pad before it, or before its Transpose."""
    transpose = written_by(window.inputs[0], "Transpose")
    pad = written_by((transpose or window).inputs[0], "Pad")
    if pad is None or (data := pad.inputs[0]) is None or "auto_pad" in window.attributes:
        return
    if pad.attributes.get_string("mode", "constant") != "constant" or "pads" not in window.attributes:
        return
    amounts, fill, axes = (constant(operand(pad, index)) for index in (1, 2, 3))
    if amounts is None or not are_constant(pad.inputs[1:]):
        return
    own = np.reshape(window.attributes["pads"].as_ints(), (2, -1))
    extra = np.zeros((2, own.shape[1] + 2), np.int64)
    extra[:, slice(None) if axes is None else axes] = amounts.reshape(2, -1)
    order = list(range(extra.shape[1]))
    if transpose:
        order = list(transpose.attributes.get_ints("perm", order[::-1]))
    extra = extra[:, order]
    if (fill is not None and fill.any()) or extra[:, :2].any() or (extra < 0).any():
        return
    pads = (own + extra[:, 2:]).ravel().tolist()
    if window.op_type == "MaxPool" and not _ignores_zeros(window, data, pads):
        return
    if transpose:
        source, data = data, editor.insert(window, "Transpose", data, perm=order)
        data.type, data.shape = source.type, source.shape and ir.Shape([source.shape[axis] for axis in order])
    window.attributes["pads"] = ir.AttrInt64s("pads", pads)
    window.replace_input_with(0, data)
    absorb(window, pad)


def _ignores_zeros(pool: ir.Node, data: ir.Value, pads: list[int]) -> bool:
    """A border of zeros changes no maximum if every window holds a result of a Relu."""
    attributes = pool.attributes
    dense = max(attributes.get_ints("dilations", [1])) == 1 and not attributes.get_int("ceil_mode")
    overlaps = np.less(pads, [*attributes["kernel_shape"].as_ints()] * 2).all()
    return bool(dense and overlaps and len(pool.outputs) == 1 and written_by(data, "Relu"))
