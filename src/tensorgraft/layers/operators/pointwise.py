"""Operators that work on each element alone, written as expressions."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.layers.expression import Constant, Expression, Load, Operator, apply
from tensorgraft.layers.layer import Pointwise
from tensorgraft.layers.operators.draft import Draft, Order, natural
from tensorgraft.layers.operators.table import (
    Unsupported,
    constant_array,
    dims,
    is_constant,
    lowers,
    operand,
    optional_operand,
)

# Takes the node, then an expression for each input that is present.
Formula = Callable[..., Expression]

FOLDED: dict[str, Operator] = {
    "Add": "Add", "Sub": "Sub", "Mul": "Mul", "Div": "Div", "Max": "Max", "Min": "Min", "Sum": "Add",
}  # fmt: skip
UNARY: dict[str, Operator] = {
    name: name for name in ("Neg", "Abs", "Exp", "Log", "Sqrt", "Sigmoid", "Tanh", "Erf", "Floor", "Ceil")
}
MAX_EXPONENT = 8


def formula(*op_types: str) -> Callable[[Formula], Formula]:
    """Enter in the table an operator whose inputs all broadcast to its output."""

    def register(build: Formula) -> Formula:
        @lowers(*op_types)
        def lowering(draft: Draft, node: ir.Node) -> None:
            values = [value for value in node.inputs if value is not None]
            order = _cheapest_order(draft, values, len(dims(node.outputs[0])))
            leaves = {value: _leaf(draft, value, order) for value in values}
            _add_layer(draft, node, order, build(node, *(leaves[value] for value in values)))

        return build

    return register


def _cheapest_order(draft: Draft, values: Sequence[ir.Value], rank: int) -> Order:
    """The order that copies the fewest elements. On a tie, one that an earlier layer asked for wins."""
    held = {value: draft.orders(value) for value in values if not is_constant(value)}
    if not held:
        raise Unsupported("every input is a constant")

    def cost(order: Order) -> tuple[int, bool]:
        return sum(math.prod(dims(v)) for v in held if order not in held[v]), order == natural(rank)

    # Channels must run along an axis that every operand has, or its tensor would have no origin.
    added = rank - min(len(dims(value)) for value in held)
    usable = [order for orders in held.values() for order in orders if len(order) == rank]
    return min([*(order for order in usable if order[-1] >= added), natural(rank)], key=cost)


def _leaf(draft: Draft, value: ir.Value, order: Order) -> Expression:
    if is_constant(value):
        return draft.broadcast(constant_array(value, "an operand"), order)
    return Load(draft.read(value, order))


def _add_layer(draft: Draft, node: ir.Node, order: Order, epilogue: Expression) -> None:
    output = draft.write(node.outputs[0], order)
    draft.add(Pointwise(nodes=(str(node.name),), output=output, epilogue=epilogue))


@lowers("BatchNormalization")
def batch_normalization(draft: Draft, node: ir.Node) -> None:
    if node.attributes.get_int("training_mode", 0):
        raise Unsupported("training mode")
    source = operand(node, 0)
    rank = len(dims(source))
    if rank < 2:
        raise Unsupported("an input with no channel axis")
    gain, offset, mean, variance = (
        constant_array(operand(node, index), "statistics").astype(np.float64).reshape(-1, *[1] * (rank - 2))
        for index in range(1, 5)
    )
    scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    order = _cheapest_order(draft, [source], rank)
    scaled = apply("Mul", _leaf(draft, source, order), draft.broadcast(scale, order))
    _add_layer(draft, node, order, apply("Add", scaled, draft.broadcast(offset - mean * scale, order)))


@formula(*FOLDED)
def folded(node: ir.Node, *operands: Expression) -> Expression:
    return _fold(FOLDED[node.op_type], operands)


@formula(*UNARY)
def unary(node: ir.Node, x: Expression) -> Expression:
    return apply(UNARY[node.op_type], x)


@formula("Mean")
def mean(node: ir.Node, *operands: Expression) -> Expression:
    return apply("Div", _fold("Add", operands), len(operands))


@formula("Cast")
def cast(node: ir.Node, x: Expression) -> Expression:
    return x


@formula("Reciprocal")
def reciprocal(node: ir.Node, x: Expression) -> Expression:
    return apply("Div", 1, x)


@formula("Pow")
def power(node: ir.Node, x: Expression, exponent: Expression) -> Expression:
    if not isinstance(exponent, Constant) or exponent.value.ndim:
        raise Unsupported("an exponent that is not one constant")
    size = abs(float(exponent.value))
    if size != 0.5 and size not in range(1, MAX_EXPONENT + 1):
        raise Unsupported(f"the exponent {float(exponent.value):g}")
    raised = apply("Sqrt", x) if size == 0.5 else _fold("Mul", [x] * int(size))
    return raised if exponent.value > 0 else apply("Div", 1, raised)


@formula("Relu")
def relu(node: ir.Node, x: Expression) -> Expression:
    return apply("Max", x, 0)


@formula("Clip")
def clip(node: ir.Node, x: Expression, *bounds: Expression) -> Expression:
    operators: list[Operator] = ["Min"] if optional_operand(node, 1) is None else ["Max", "Min"]
    for operator, bound in zip(operators, bounds, strict=False):
        x = apply(operator, x, bound)
    return x


@formula("PRelu")
def parametric_relu(node: ir.Node, x: Expression, slope: Expression | float) -> Expression:
    return apply("Add", apply("Max", x, 0), apply("Mul", apply("Min", x, 0), slope))


@formula("LeakyRelu")
def leaky_relu(node: ir.Node, x: Expression) -> Expression:
    alpha = node.attributes.get_float("alpha", 0.01)
    return apply("Max", x, apply("Mul", x, alpha)) if 0 < alpha <= 1 else parametric_relu(node, x, alpha)


@formula("Elu")
def elu(node: ir.Node, x: Expression) -> Expression:
    return _elu(x, node.attributes.get_float("alpha", 1.0))


@formula("Selu")
def selu(node: ir.Node, x: Expression) -> Expression:
    unscaled = _elu(x, node.attributes.get_float("alpha", 1.6732632423543772))
    return apply("Mul", unscaled, node.attributes.get_float("gamma", 1.0507009873554805))


@formula("HardSigmoid")
def hard_sigmoid(node: ir.Node, x: Expression) -> Expression:
    return _ramp(x, node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5))


@formula("HardSwish")
def hard_swish(node: ir.Node, x: Expression) -> Expression:
    return apply("Mul", x, _ramp(x, 1 / 6, 0.5))


@formula("Swish")
def swish(node: ir.Node, x: Expression) -> Expression:
    alpha = node.attributes.get_float("alpha", 1.0)
    return apply("Mul", x, apply("Sigmoid", x if alpha == 1 else apply("Mul", x, alpha)))


@formula("Softsign")
def softsign(node: ir.Node, x: Expression) -> Expression:
    return apply("Div", x, apply("Add", apply("Abs", x), 1))


@formula("Softplus")
def softplus(node: ir.Node, x: Expression) -> Expression:
    e = apply("Exp", apply("Neg", apply("Abs", x)))
    # 1 + e rounds a small e away, so the logarithm is held between its bounds e - e * e / 2 and e.
    lower = apply("Mul", e, apply("Sub", 1, apply("Mul", e, 0.5)))
    log1p = apply("Min", apply("Max", apply("Log", apply("Add", e, 1)), lower), e)
    return apply("Add", apply("Max", x, 0), log1p)


@formula("Mish")
def mish(node: ir.Node, x: Expression) -> Expression:
    return apply("Mul", x, apply("Tanh", softplus(node, x)))


@formula("Gelu")
def gelu(node: ir.Node, x: Expression) -> Expression:
    if node.attributes.get_string("approximate", "none") == "tanh":
        cubic = apply("Add", x, apply("Mul", _fold("Mul", [x] * 3), 0.044715))
        sign = apply("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        sign = apply("Erf", apply("Mul", x, math.sqrt(0.5)))
    return apply("Mul", apply("Mul", x, 0.5), apply("Add", sign, 1))


def _fold(operator: Operator, operands: Sequence[Expression]) -> Expression:
    return functools.reduce(lambda left, right: apply(operator, left, right), operands)


def _elu(x: Expression, alpha: float) -> Expression:
    below_zero = apply("Sub", apply("Exp", apply("Min", x, 0)), 1)
    return apply("Add", apply("Max", x, 0), apply("Mul", below_zero, alpha))


def _ramp(x: Expression, slope: float, offset: float) -> Expression:
    return apply("Min", apply("Max", apply("Add", apply("Mul", x, slope), offset), 0), 1)
