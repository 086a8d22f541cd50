"""The table of supported operators, and the checks on a node's values that its entries share."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.shapes import known_shape
from tensorgraft.shapes.dim import Dim, Dims, per_sample

if TYPE_CHECKING:
    from tensorgraft.ir.operators.program_builder import ProgramBuilder

Lowering = Callable[["ProgramBuilder", ir.Node], None]
LOWERINGS: dict[str, Lowering] = {}

# Kernels index with int32, and a tile may overhang its tensor.
MAX_ELEMENTS = 2**31 - 2**24
CHANNEL_ALIGNMENT = 16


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


def sizes(node: ir.Node, index: int, role: str) -> list[Dim]:
    """As `integers`, for an input that may also be computed from the shapes of the model's inputs."""
    value = optional_operand(node, index)
    found = sizes_in(value)
    if found is None and value is not None and value.dtype and value.dtype.is_floating_point():
        raise Unsupported(f"a {role} that is not a known whole number")
    return list(integers(node, index, role)) if found is None else found


def axis_of(node: ir.Node, default: int) -> int:
    """The node's `axis` in its first input, counted from the start."""
    return node.attributes.get_int("axis", default) % len(
        known_shape(operand(node, 0)) or dims(operand(node, 0))
    )


def dims(value: ir.Value, *, scalar: bool = False) -> Dims:
    """An activation's shape. It is refused unless a tensor can hold it in any axis order.

    A `scalar`, if allowed, has the shape (), and is held in a tensor of shape (1,).
    """
    shape = known_shape(value)
    if shape is None:
        raise Unsupported(f"the shape of '{value.name}' is not known before it runs")
    if not shape and not scalar:
        raise Unsupported(f"'{value.name}' is a scalar")
    if 0 in shape:
        raise Unsupported(f"'{value.name}' is empty")
    sample = [max(per_sample(dim), 1) for dim in shape or (1,)]
    size = math.prod(sample)
    padded = max(size // n * (n + -n % CHANNEL_ALIGNMENT) for n in sample[1:] or sample)
    if padded >= MAX_ELEMENTS:
        raise Unsupported(f"'{value.name}' is too large, at {size:,} elements")
    return shape
