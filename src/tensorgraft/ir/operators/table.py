"""The table of supported operators, and the checks on a node's values that its entries share."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.shapes import batch_multiple, known_shape

if TYPE_CHECKING:
    from tensorgraft.ir.operators.program_builder import ProgramBuilder

Lowering = Callable[["ProgramBuilder", ir.Node], None]
LOWERINGS: dict[str, Lowering] = {}

# Kernels index with int32, a tile may overhang its tensor, and a launch should fit a batch of 32.
MAX_ELEMENTS = 2**31 - 2**24
MAX_BATCHED_ELEMENTS = 2**31 // 32
CHANNEL_ALIGNMENT = 16
_ON_SCORES = ("Add", "Cast", "Div", "Flatten", "IsNaN", "Mul", "Reshape", "Softmax", "Sub", "Where")


class Unsupported(Exception):
    """The node stays with the host. The message is the reason that the user reads."""


def lowers(*op_types: str) -> Callable[[Lowering], Lowering]:
    """Enter a function in the table. Whether it refuses must not depend on the nodes lowered before.

    Its docstring is its entry on the operator support page.
    """

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(op_types, lowering))
        return lowering

    return register


def operand(node: ir.Node, index: int) -> ir.Value:
    value = optional_operand(node, index)
    if value is None:
        raise Unsupported(f"input {index} is missing")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def is_constant(value: ir.Value) -> bool:
    return value.const_value is not None


def constant_array(value: ir.Value, role: str) -> NDArray[Any]:
    tensor = value.const_value
    if tensor is None:
        raise Unsupported(f"non-constant {role}")
    if not 0 < tensor.size < MAX_ELEMENTS:
        raise Unsupported(f"{role} of {tensor.size:,} elements")
    return tensor.numpy()


def integers(node: ir.Node, index: int, role: str) -> list[int]:
    """An optional input of constant integers. Before some opset it was the attribute named `role`."""
    value = optional_operand(node, index)
    if value is None:
        return list(node.attributes.get_ints(role, ()))
    if value.const_value is None:
        raise Unsupported(f"non-constant {role}")
    return [int(number) for number in value.const_value.numpy().flat]


def axis_of(node: ir.Node, default: int) -> int:
    """The node's `axis` in its first input, counted from the start."""
    return node.attributes.get_int("axis", default) % len(dims(operand(node, 0)))


def dims(value: ir.Value) -> tuple[int, ...]:
    """An activation's shape at batch 1. It is refused unless a tensor can hold it in any axis order."""
    shape = known_shape(value)
    if shape is None and value.shape and all(isinstance(d, int) or batch_multiple(d) for d in value.shape):
        raise Unsupported(f"'{value.name}' has the free batch on an axis other than its first")
    if shape is None:
        raise Unsupported(f"the shape of '{value.name}' is not known before it runs")
    if not shape.dims:
        raise Unsupported(f"'{value.name}' is a scalar")
    if shape.batched and len(shape.dims) == 1:
        raise Unsupported(f"'{value.name}' has no axis but the batch")
    size = math.prod(shape.dims)
    if size == 0:
        raise Unsupported(f"'{value.name}' is empty")
    padded = max(size // n * (n + -n % CHANNEL_ALIGNMENT) for n in shape.dims[1:] or shape.dims)
    if padded >= (MAX_ELEMENTS if not shape.batched else MAX_BATCHED_ELEMENTS) and not (
        padded < MAX_ELEMENTS and _are_scores(value)
    ):
        raise Unsupported(f"'{value.name}' is too large, at {size:,} elements")
    return shape.dims


def _are_scores(value: ir.Value | None, depth: int = 12) -> bool:
    """Whether it comes from a product of activations. Attention never stores those, so they may be large."""
    node = value.producer() if value is not None and depth else None
    if node is not None and node.op_type == "MatMul":
        return not any(is_constant(factor) for factor in node.inputs if factor)
    return (
        node is not None
        and node.op_type in _ON_SCORES
        and any(_are_scores(x, depth - 1) for x in node.inputs)
    )


def is_batched(value: ir.Value) -> bool:
    shape = known_shape(value)
    return shape is not None and shape.batched
