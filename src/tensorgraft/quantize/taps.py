"""Which values of a model to record, and along which axis their channels run.

Whatever the backend and the segments, a tensor can only become int8 at a product by a constant or in the
layers that follow one. Axes count from the end here: that survives broadcasting and needs no shapes.
"""

from collections.abc import Iterator

import onnx_ir as ir

from tensorgraft.layers import lowering  # noqa: F401  fills the table
from tensorgraft.layers.operators.table import LOWERINGS

Tap = tuple[ir.Value, int]

_PRODUCTS = frozenset({"Conv", "Gemm", "MatMul"})
_LOSE_THE_AXIS = _PRODUCTS | {"Flatten", "ReduceMax", "ReduceMean", "Reshape", "Squeeze", "Unsqueeze"}


def taps(model: ir.Model) -> list[Tap]:
    reached: dict[Tap, None] = {}
    sources: list[Tap] = []
    for node in model.graph:
        if node.op_type not in _PRODUCTS or node.domain:
            continue
        source, weight = node.inputs[:2]
        if source is not None and weight is not None and weight.const_value is not None:
            axis = 1 - len(weight.const_value.shape) if node.op_type == "Conv" else -1
            sources += _aliases(source, axis - node.attributes.get_int("transA", 0))
            _follow((node.outputs[0], axis), reached)
    return [tap for tap in dict.fromkeys([*sources, *reached]) if _can_be_stored(tap[0])]


def _aliases(value: ir.Value, axis: int) -> Iterator[Tap]:
    """The value, and those that it is a transpose of: a program holds them all in one tensor."""
    yield value, axis
    node = value.producer()
    if node is not None and node.op_type == "Transpose" and (source := node.inputs[0]) is not None:
        order = node.attributes.get_ints("perm", ())
        if len(order) >= -axis:
            yield from _aliases(source, order[axis] - len(order))


def _follow(start: Tap, reached: dict[Tap, None]) -> None:
    pending = [start]
    while pending:
        value, axis = tap = pending.pop()
        if tap in reached:
            continue
        reached[tap] = None
        for node in value.consumers():
            if node.graph is not value.graph or node.domain:
                continue
            if node.op_type == "Transpose":
                order = list(node.attributes.get_ints("perm", ()))
                if len(order) >= -axis:
                    pending.append((node.outputs[0], order.index(len(order) + axis) - len(order)))
            elif node.op_type in LOWERINGS and node.op_type not in _LOSE_THE_AXIS:
                pending.append((node.outputs[0], axis))


def _can_be_stored(value: ir.Value) -> bool:
    """False for constants, integers, and the bulky values that every backend fuses away."""
    if value.const_value is not None or (value.dtype is not None and not value.dtype.is_floating_point()):
        return False
    match value.consumers(), value.producer():
        case [reader], _ if reader.op_type in ("Clip", "Relu"):
            return False
        case [reader], ir.Node(op_type="Sigmoid" | "HardSigmoid") as gate:
            return gate.inputs[0] not in reader.inputs
    return True
