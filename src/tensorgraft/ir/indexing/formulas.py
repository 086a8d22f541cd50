"""The float32 formulas of `operators`, as terms of any type."""

import math
from collections.abc import Sequence
from typing import cast

from tensorgraft.ir import expression
from tensorgraft.ir.expression import Apply, Constant, Count, Expression, Load
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.ir.terms import DType, Function, Term, call, term, where


def typed(root: Expression, inputs: Sequence[Term], dtype: DType) -> Term:
    """A formula computed in this type. Its loads are named by their places among the inputs."""

    def visit(node: Expression, operands: list[Term]) -> Term:
        if isinstance(node, Constant):
            return term(node.value.item(), dtype)
        if isinstance(node, Count):
            return term(node.size, dtype)
        if isinstance(node, Load):
            return inputs[int(node.tensor)]
        assert isinstance(node, Apply)
        if node.operator == "Where":
            return where(operands[0], operands[1].to(dtype), operands[2].to(dtype))
        x, *others = (each.to(dtype) for each in operands)
        match node.operator:
            case "Sigmoid":
                return 1 / (1 + call("Exp", -x))
            case "Gelu":
                return x * 0.5 * (1 + call("Erf", x * math.sqrt(0.5)))
            case "GeluTanh":
                return x * 0.5 * (1 + call("Tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
            case "Abs" if dtype.kind == "u":
                return x
            case "Erf" if dtype.kind != "f":
                return call("Erf", x.to(FLOAT32))
        return call(cast(Function, node.operator), x, *others)

    return expression.fold(root, visit)
