"""Which work on integers comes out right in float32, and so may be fused. The general kernel does the rest.

Small integers are exact there. One of unknown size, such as a token id, is rounded if it is beyond 2**24.
That is allowed only where it changes nothing: on its way to a float, a truth value, a comparison or a table.
"""

import math

import numpy as np
import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.nodes import constant, is_needed, standard_op
from tensorgraft.graph.shapes import known_shape, value_range
from tensorgraft.graph.traits import Trait
from tensorgraft.ir.operators.table import operand
from tensorgraft.shapes import dim
from tensorgraft.shapes.guards import limit

TYPES = ir.DataType.INT32, ir.DataType.INT64

_EXACT = 2**23
_MOST_TERMS = 2**16  # along free axes, so that a count of tokens is exact
_DEPTH = 12  # nodes that are followed in either direction
_MOVES = traits.operators(Trait.MOVES) | {"Abs", "Neg", "Cast", "ReduceMax", "ReduceMin"}
_CHOICES = {"Clip", "Concat", "Max", "Min", "Where"}
_ARITHMETIC = {"Add", "Mul", "Sub"}
_ROUGH = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.BOOL
_COMPARISONS = traits.operators(Trait.COMPARES)
_GENERATORS = {"ConstantOfShape", "Range"}


def inexact(node: ir.Node) -> ir.Value | None:
    """An integer input or output of the node that float32 might not do justice to."""
    known = _is_known(node)
    for index, value in enumerate(node.inputs):
        counts = value is not None and value.dtype in TYPES and _is_data(node, index)
        if value and counts and (not known or min(bound(value), _need(node, index, _DEPTH)) > _EXACT):
            return value
    for value in filter(is_needed, node.outputs):
        if value.dtype in TYPES and (not known or min(bound(value), _needs(value, _DEPTH)) > _EXACT):
            return value
    return None


def bound(value: ir.Value, depth: int = _DEPTH) -> float:
    """The largest magnitude that an integer or truth value can have."""
    if value.dtype in (ir.DataType.BOOL, ir.DataType.UINT8):
        return 1 if value.dtype == ir.DataType.BOOL else 255
    if (array := constant(value)) is not None:
        return float(np.abs(array.astype(np.float64)).max(initial=0))
    if ends := value_range(value) or sizes_in(value):
        return max(abs(end) for size in ends for end in dim.bounds(size))
    node = value.producer()
    if standard_op(node) == "TopK" and node is not None and value.index() == 1:
        shape = known_shape(operand(node, 0))
        return dim.upper(shape[node.attributes.get_int("axis", -1)]) - 1 if shape else math.inf
    if node is None or not depth or not _is_known(node):
        return math.inf
    op, shape = node.op_type, known_shape(operand(node, 0))
    if op in ("ArgMax", "ArgMin"):
        return dim.upper(shape[node.attributes.get_int("axis", 0)]) if shape else math.inf
    if op in _GENERATORS:
        return (
            abs(node.attributes["value"].as_tensor().numpy().item()) if op == "ConstantOfShape" else math.inf
        )
    if op == "Clip" and len(limits := [x for x in node.inputs[1:] if x]) == 2:
        return max(bound(x, depth - 1) for x in limits)
    bounds = [bound(x, depth - 1) for x in node.inputs[: 1 if op in _MOVES else None] if x]
    if op in ("CumSum", "ReduceSum"):
        return bounds[0] * _terms(node)
    if op in ("Add", "Sub"):
        return sum(bounds)
    return math.prod(max(each, 1) for each in bounds) if op == "Mul" else max(bounds)


def _terms(node: ir.Node) -> float:
    """How many numbers a sum adds up."""
    shape, axes = known_shape(operand(node, 0)), constant(node.inputs[-1])
    if shape is None or axes is None or not axes.size:
        return math.inf
    counted = dim.product(shape[axis] for axis in axes.flat)
    limit(counted, _MOST_TERMS, f"{node.op_type} node '{node.name}' adds up so many integers")
    return dim.upper(counted)


def _is_known(node: ir.Node) -> bool:
    """Whether the operator means the same for floats that happen to be whole."""
    op = standard_op(node)
    if op == "Cast" and node.outputs[0].dtype in TYPES:
        return operand(node, 0).dtype in (*TYPES, ir.DataType.BOOL, ir.DataType.UINT8)
    return op in {
        *_MOVES,
        *_CHOICES,
        *_COMPARISONS,
        *_ARITHMETIC,
        *_GENERATORS,
        "ArgMax",
        "ArgMin",
        "CumSum",
        "ReduceSum",
    }


def _is_data(node: ir.Node, index: int) -> bool:
    """False for shapes, axes and constant places, which never reach a kernel as numbers."""
    if node.op_type in _GENERATORS:
        return False
    if node.op_type in ("Gather", "GatherElements", "Pow") and index:
        return operand(node, 1).const_value is None
    return not index or node.op_type in _CHOICES | _COMPARISONS | _ARITHMETIC


def _is_looked_up(value: ir.Value) -> bool:
    """Whether the value, or what it was cast or reshaped from, chooses rows of a constant table."""
    tables = (
        operand(node, 0).const_value
        for node, index in value.uses()
        if index and standard_op(node) == "Gather"
    )
    if any(table is not None and max(table.shape.numpy()) < _EXACT for table in tables):
        return True
    node = value.producer()
    return node is not None and standard_op(node) in ("Cast", "Reshape") and _is_looked_up(operand(node, 0))


def _needs(value: ir.Value, depth: int) -> float:
    """The magnitude up to which the value must be exact. Beyond it, it only has to be close."""
    if value.is_graph_output() or not depth:
        return math.inf
    return max((_need(node, index, depth - 1) for node, index in value.uses()), default=0)


def _need(node: ir.Node, index: int, depth: int) -> float:
    op, output = standard_op(node), node.outputs[0]
    if op == "Shape" or (op == "Cast" and output.dtype in _ROUGH):
        return 0
    if op == "GatherElements" and index:
        return math.inf
    if op == "Gather" and index:
        table = operand(node, 0).const_value
        return math.inf if table is None else max(table.shape.numpy()) + 1
    if op in ("ArgMax", "ArgMin") and _is_looked_up(operand(node, 0)):
        return 0  # one that is too large to be exact is an error anyway
    if not _is_known(node) or not _is_data(node, index) or op in ("ArgMax", "ArgMin", "CumSum"):
        return math.inf
    if op in _COMPARISONS:
        return bound(operand(node, 1 - index)) + 1
    if output.dtype not in TYPES:
        return math.inf
    after = max(_needs(value, depth) for value in node.outputs)
    if op == "ReduceSum" or (
        op == "Cast" and output.dtype == ir.DataType.INT32 and not _is_looked_up(output)
    ):
        return math.inf  # large terms may cancel, and a large number may wrap to a small one
    if op in _ARITHMETIC:
        return after + (0 if op == "Mul" else bound(operand(node, 1 - index)))
    return after
