"""Computing ahead of time what does not depend on the model's inputs."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft import limits
from tensorgraft.errors import TensorgraftError
from tensorgraft.graph import traits
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import (
    are_constant,
    bodies,
    constant,
    is_needed,
    operand,
    reads,
    standard_op,
    writes,
)
from tensorgraft.graph.serialise import extract
from tensorgraft.graph.shapes import known_shape, partial_shape
from tensorgraft.graph.traits import Trait
from tensorgraft.runtime import host
from tensorgraft.shapes.dim import product

_SCALED = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}  # the scales are the point of them
_GROWTH = 1 << 18  # elements by which a result may exceed its operands


def evaluate(model: ir.Model, node: ir.Node) -> list[NDArray[Any]] | None:
    """The outputs of a node of constants, as the host computes them: ONNX's reference evaluator differs."""
    tensors = [value.const_value for value in reads(node)]
    if any(tensor is None for tensor in tensors) or not is_foldable(node):
        return None
    limit = sum(tensor.size for tensor in tensors if tensor is not None) + _GROWTH
    shapes = [value.shape for value in node.outputs if value.shape is not None and value.shape.is_static()]
    if sum(math.prod(shape.numpy()) for shape in shapes) > limit:
        for value in node.outputs:  # ONNX Runtime would fold it as it loads the model
            assert value.dtype is not None
            limits.require_tensor(value.shape or (), value.dtype.itemsize, f"Constant '{value.name}'")
        return None
    try:
        results = host.run(host.session(extract(model, [node], [], node.outputs), optimise=False), {})
    except TensorgraftError:
        return None
    return results if sum(result.size for result in results) <= limit else None


def is_foldable(node: ir.Node) -> bool:
    """Whether constants may take the node's place, if it reads nothing else."""
    return (
        standard_op(node) not in (None, *_SCALED)
        and not (traits.has(node, Trait.RANDOM) or bodies(node))
        and len(writes(node)) == len(node.outputs)
        and all(map(_is_plain_array, node.outputs))
    )


def _is_plain_array(value: ir.Value) -> bool:
    """Whether ONNX Runtime can hand the value to NumPy."""
    if not isinstance(value.type, ir.TensorType):
        return False
    dtype = value.type.dtype.numpy()
    return dtype.isbuiltin == 1 and dtype.kind in "biuf"


def changes_nothing(node: ir.Node) -> bool:
    """Whether the node's first output is its first input, and it has no other in use."""
    op, data = standard_op(node), operand(node, 0)
    if data is None or any(map(is_needed, node.outputs[1:])):
        return False
    if op == "Dropout":
        training = operand(node, 2)
        return training is None or ((flag := constant(training)) is not None and not flag.any())
    if op in ("Cast", "CastLike"):
        return data.dtype == node.outputs[0].dtype
    if op in ("Expand", "Flatten", "Reshape"):
        return known_shape(data) is not None and known_shape(data) == known_shape(node.outputs[0])
    if op == "Pad":
        return (amounts := constant(operand(node, 1))) is not None and not amounts.any()
    if op == "Resize" and node.attributes.get_string("coordinate_transformation_mode", "") == "asymmetric":
        return (scales := constant(operand(node, 2))) is not None and set(scales.flat) == {1}
    if op == "Slice" and data.shape is not None and are_constant(node.inputs[4:]):
        forwards = (steps := constant(operand(node, 4))) is None or (steps == 1).all()
        whole = known_shape(data) is not None and known_shape(data) == known_shape(node.outputs[0])
        return (steps is None and _keeps_sliced_axes(node, data.shape)) or bool(forwards and whole)
    return op == "Identity"


def _keeps_sliced_axes(node: ir.Node, old: ir.Shape) -> bool:
    axes, new = constant(operand(node, 3)), node.outputs[0].shape
    return axes is not None and new is not None and all(old.is_static(a) and old[a] == new[a] for a in axes)


def fix_reshape_target(editor: Editor, node: ir.Node) -> None:
    """Makes the target a constant with -1 for the one size that varies, which suits an empty batch too."""
    old, new = known_shape(node.inputs[0]), known_shape(node.outputs[0])
    if old is None or new is None:
        return
    sizes = [dim if isinstance(dim, int) else -1 for dim in new]
    changes = sizes != np.asarray(constant(node.inputs[1])).tolist()
    if changes and sizes.count(-1) <= 1 and 0 not in sizes and product(old) == product(new):
        editor.set_input(node, 1, np.array(sizes, np.int64))


def drop_empty_parts(editor: Editor, concat: ir.Node) -> None:
    """A cache of keys and values starts as an empty tensor, which exporters concatenate with the first."""
    parts = [value for value in concat.inputs if value and 0 not in (partial_shape(value) or ())]
    if len(parts) == 1:
        editor.replace(concat, parts)
    elif 0 < len(parts) < len(concat.inputs):
        editor.rewrite(concat, "Concat", *parts, axis=concat.attributes.get_int("axis"))


def skip_flattening(node: ir.Node) -> None:
    """Reshapes what was there before it was made a vector, which would cost a copy."""
    data, target = operand(node, 0), constant(operand(node, 1))
    earlier = data.producer() if data is not None and len(data.shape or ()) == 1 else None
    if (
        earlier is not None
        and standard_op(earlier) in ("Reshape", "Squeeze")
        and target is not None
        and target.all()
    ):
        node.replace_input_with(0, earlier.inputs[0])


def squeeze_range_bounds(editor: Editor, node: ir.Node) -> None:
    """ONNX Runtime takes a vector of one for a scalar, but only until it can see that shape at load time."""
    for index, value in enumerate(node.inputs):
        if value is not None and value.shape == (1,):
            node.replace_input_with(index, editor.insert(node, "Squeeze", value))


def fix_expand_target(editor: Editor, node: ir.Node) -> None:
    """Makes the target a constant, if what varies in it only repeats the input's sizes."""
    if constant(operand(node, 1)) is None and (sizes := _changed_sizes(node)) is not None:
        editor.set_input(node, 1, np.array([new for _, new in sizes], np.int64))


def fix_resize_target(editor: Editor, node: ir.Node) -> None:
    """Puts constant scales in the place of sizes that hold the batch."""
    target, sizes = operand(node, 3), _changed_sizes(node)
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if target is None or target.const_value is not None or sizes is None or policy != "stretch":
        return
    old, new = np.transpose(sizes)
    scales = (new / old).astype(np.float32)
    short = scales * old < new  # the size would round down
    if short.any() and node.attributes.get_string("mode", "nearest") == "nearest":
        return  # the least change in a scale can pick another pixel
    scales = np.where(short, np.nextafter(scales, np.float32(np.inf)), scales)
    editor.set_input(node, 2, scales[list(node.attributes.get_ints("axes", range(len(sizes))))])
    node.resize_inputs(3)


def _changed_sizes(node: ir.Node) -> list[tuple[int, int]] | None:
    """Each axis's size in the first input and in the output; (1, 1) where it is the same in both."""
    before, after = partial_shape(operand(node, 0)), partial_shape(node.outputs[0])
    if before is None or after is None or len(before) != len(after):
        return None
    sizes: list[Any] = [
        (1, 1) if a == b and a is not None else (a, b) for a, b in zip(before, after, strict=True)
    ]
    return sizes if all(isinstance(size, int) and size > 0 for pair in sizes for size in pair) else None


def inline_taken_branch(editor: Editor, node: ir.Node) -> None:
    """Replaces an If on a constant by the branch it takes: the other one need not even fit the shapes."""
    condition = constant(operand(node, 0))
    if condition is None or condition.size != 1:
        return
    attribute = node.attributes.get("then_branch" if condition.item() else "else_branch")
    if attribute is None or len(attribute.as_graph().outputs) != len(node.outputs):
        return
    editor.replace(node, editor.splice(node, attribute.as_graph()), rename=True)
