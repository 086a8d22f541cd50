"""Which values of a model to record, and along which axis their channels run.

Whatever the backend and the segments, a tensor can only become int8 at a product by a constant or in the
layers that follow one. Axes count from the end here: that survives broadcasting and needs no shapes.
"""

import re
from typing import Literal

import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.traits import Trait
from tensorgraft.ir import lowering  # noqa: F401  fills the table
from tensorgraft.ir.operators.pointwise import FORMULAS
from tensorgraft.ir.operators.table import LOWERINGS

Tap = tuple[ir.Value, int]
# Its elements are multiplied by weights; or it may be stored in int8; or it only has to fit in fp16.
Role = Literal["factor", "feature", "float"]

_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_SELECTORS = frozenset({"Concat", "MaxPool", "Pad", "Resize", "Slice", "Split"})
_MIX_AXES = _PRODUCTS | {"Flatten", "Gather", "Reshape", "Squeeze", "Unsqueeze"}
# The results of these stay in float, unless a product reads them.
_REDUCING = re.compile(r"Reduce.*|.*Softmax|(?!Batch).*Normalization")


def taps(model: ir.Model) -> dict[Tap, Role]:
    """What follows a matrix product stays in float, unless a product reads it or a convolution adds to it."""
    features: dict[Tap, None] = {}
    floats: dict[Tap, None] = {}
    sources: dict[Tap, None] = {}
    for node in model.graph:
        if node.op_type in ("LayerNormalization", "RMSNormalization") and node.inputs[0] is not None:
            floats[node.inputs[0], -1] = None  # a residual stream may outgrow 16 bits
        if traits.has(node, Trait.RECURRENT) and node.inputs[0] is not None:
            _trace((node.inputs[0], -1), sources)
        if node.op_type not in _PRODUCTS or node.domain:
            continue
        left, right = node.inputs[:2]
        reached = features if "Conv" in node.op_type else floats
        if left is None or right is None:
            continue
        if right.const_value is not None:
            axis = 1 - len(right.const_value.shape) if "Conv" in node.op_type else -1
            _trace((left, axis - node.attributes.get_int("transA", 0)), sources)
            _follow((node.outputs[0], axis), reached)
        elif left.const_value is not None:
            _trace((right, node.attributes.get_int("transB", 0) - 2), sources)
            _follow((node.outputs[0], -2), reached)
    inner = _within_products(model)
    return {
        tap: "factor" if tap in sources else "feature" if tap in features else "float"
        for tap in sources | features | {tap: None for tap in floats if tap[0] not in inner}
        if _can_be_stored(tap[0])
    }


def _within_products(model: ir.Model) -> set[ir.Value]:
    """The steps of a bias and an activation after a matrix product, which every backend makes part of it."""
    product_of: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        if node.op_type in ("Gemm", "MatMul"):
            product_of[node.outputs[0]] = node
        elif node.op_type in FORMULAS:
            found = {product_of.get(x) for x in node.inputs if x is not None and x.const_value is None}
            if len(found) == 1 and (product := found.pop()):
                product_of[node.outputs[0]] = product
    return {
        value
        for value, product in product_of.items()
        if not value.is_graph_output()
        and all(product_of.get(n.outputs[0]) is product for n in value.consumers())
    }


def _trace(start: Tap, reached: dict[Tap, None]) -> None:
    """Goes back to the values whose elements were merely passed on: a program gives them one type."""
    pending = [start]
    while pending:
        value, axis = tap = pending.pop()
        node, seen = value.producer(), tap in reached
        reached[tap] = None
        if seen or node is None or node.domain:
            continue
        if node.op_type == "Transpose" and (source := node.inputs[0]) is not None:
            order = node.attributes.get_ints("perm", ())
            if len(order) >= -axis:
                pending.append((source, order[axis] - len(order)))
        elif node.op_type in _SELECTORS:
            pending += [
                (x, axis) for x in (node.inputs if node.op_type == "Concat" else node.inputs[:1]) if x
            ]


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
            elif node.op_type in LOWERINGS and not (
                node.op_type in _MIX_AXES or _REDUCING.fullmatch(node.op_type)
            ):
                pending += [(output, axis) for output in node.outputs if output.name]


def _can_be_stored(value: ir.Value) -> bool:
    """False for constants, integers, probabilities, and the bulky values that every backend fuses away."""
    if value.const_value is not None or (value.dtype is not None and not value.dtype.is_floating_point()):
        return False
    match value.consumers(), value.producer():
        case _, ir.Node(op_type="Softmax"):  # most probabilities are far below a step
            return False
        case _, ir.Node(op_type="Concat"):  # it takes no epilogue
            return True
        case [reader], _ if reader.op_type in ("Clip", "Relu"):
            return False
        case [reader], ir.Node(op_type="Sigmoid" | "HardSigmoid") as gate:
            return gate.inputs[0] not in reader.inputs
    return True
