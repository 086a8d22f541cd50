"""Finds GELU in an expression, however it was spelled, and makes it one primitive."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgraft.ir.expression import Apply, Constant, Expression, Operator, apply, fold, walk
from tensorgraft.ir.reference import OPERATORS, Array

_GELU_BY_CURVE: Mapping[Operator, Operator] = {"Erf": "Gelu", "Tanh": "GeluTanh"}
# Short formulas of these are smooth, so two that agree at many points are the same function.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_LONGEST = 24
_POINTS = np.concatenate([np.linspace(-6, 6, 48), [-200, -30, 30, 200]]).astype(np.float32)


def with_gelu(expression: Expression, dtype: np.dtype[Any]) -> Expression:
    """`dtype` is the type that the model rounded the formula's constants to."""
    if dtype.kind in "iub" or not any(_is_curve(node) for node in walk(expression)):
        return expression
    tolerance = max(float(np.spacing(dtype.type(1))), 2e-6)

    def visit(node: Expression, operands: list[Expression]) -> Expression:
        if not isinstance(node, Apply):
            return node
        node = Apply(node.operator, tuple(operands))
        return (node.operator in ("Mul", "Div") and _as_gelu(node, tolerance)) or node

    return fold(expression, visit)


def spelled_out(operator: Operator, x: Expression) -> Expression:
    """Gelu or GeluTanh in the other primitives."""
    if operator == "Gelu":
        curve = apply("Erf", apply("Div", x, math.sqrt(2)))
    else:
        cubic = apply("Add", x, apply("Mul", apply("Mul", apply("Mul", x, x), x), 0.044715))
        curve = apply("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
    return apply("Mul", apply("Mul", x, apply("Add", curve, 1)), 0.5)


def _is_curve(node: Expression) -> bool:
    return isinstance(node, Apply) and node.operator in _GELU_BY_CURVE


@np.errstate(all="ignore")
def _as_gelu(root: Apply, tolerance: float) -> Apply | None:
    nodes = list(walk(root))
    curve = next((node for node in reversed(nodes) if isinstance(node, Apply) and _is_curve(node)), None)
    if curve is None:
        return None
    operator = _GELU_BY_CURVE[curve.operator]
    smooth = {curve, *(node for node in nodes if isinstance(node, Apply) and node.operator in _ARITHMETIC)}
    expected = OPERATORS[operator](_POINTS)
    for x in list(walk(curve.operands[0]))[::-1][:_LONGEST]:
        values: dict[Expression, Array] = {x: _POINTS}
        for node in nodes:
            if isinstance(node, Constant) and not node.value.ndim:
                values.setdefault(node, node.value)
            elif (
                isinstance(node, Apply)
                and node in smooth
                and node is not x
                and set(node.operands) <= values.keys()
            ):
                values[node] = OPERATORS[node.operator](*(values[operand] for operand in node.operands))
        if root in values and np.allclose(values[root], expected, rtol=tolerance, atol=tolerance):
            return apply(operator, x)
    return None
