"""Comparisons, logic and choices. In an expression, truth is 1 and falsehood 0."""

import math

import onnx_ir as ir

from tensorgraft.ir.expression import Expression, Operator, apply
from tensorgraft.ir.operators.pointwise import formula

_DIRECT: dict[str, Operator] = {
    "Less": "Less", "LessOrEqual": "LessOrEqual", "Equal": "Equal", "Where": "Where",
    "And": "Min", "Or": "Max",
}  # fmt: skip
_MIRRORED: dict[str, Operator] = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}


@formula(*_DIRECT)
def direct(node: ir.Node, *operands: Expression) -> Expression:
    return apply(_DIRECT[node.op_type], *operands)


@formula(*_MIRRORED)
def mirrored(node: ir.Node, left: Expression, right: Expression) -> Expression:
    return apply(_MIRRORED[node.op_type], right, left)


@formula("Not")
def negation(node: ir.Node, x: Expression) -> Expression:
    return apply("Sub", 1, x)


@formula("Xor")
def different(node: ir.Node, left: Expression, right: Expression) -> Expression:
    return negation(node, apply("Equal", left, right))


@formula("IsNaN")
def is_nan(node: ir.Node, x: Expression) -> Expression:
    return different(node, x, x)


@formula("IsInf")
def is_infinite(node: ir.Node, x: Expression) -> Expression:
    high = math.inf if node.attributes.get_int("detect_positive", 1) else math.nan
    low = -math.inf if node.attributes.get_int("detect_negative", 1) else math.nan
    return apply("Max", apply("Equal", x, high), apply("Equal", x, low))


@formula("Sign")
def sign(node: ir.Node, x: Expression) -> Expression:
    return apply("Where", apply("Less", 0, x), 1, apply("Where", apply("Less", x, 0), -1, x))


@formula("Shrink")
def shrink(node: ir.Node, x: Expression) -> Expression:
    limit, bias = node.attributes.get_float("lambd", 0.5), node.attributes.get_float("bias", 0.0)
    below = apply("Where", apply("Less", x, -limit), apply("Add", x, bias), 0)
    return apply("Where", apply("Less", limit, x), apply("Sub", x, bias), below)


@formula("ThresholdedRelu")
def thresholded_relu(node: ir.Node, x: Expression) -> Expression:
    return apply("Where", apply("Less", node.attributes.get_float("alpha", 1.0), x), x, 0)
