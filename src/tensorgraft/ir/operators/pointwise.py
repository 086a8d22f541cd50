"""Operators that work on each element alone, written as expressions."""

import functools
import math
import typing
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.arithmetic import Ratio, terms
from tensorgraft.graph.nodes import standard_op
from tensorgraft.graph.shapes import known_shape
from tensorgraft.ir import tables
from tensorgraft.ir.expression import Constant, Expression, Operator, apply, constant, count
from tensorgraft.ir.operators import integers
from tensorgraft.ir.operators.program_builder import ProgramBuilder, natural
from tensorgraft.ir.operators.selection import repeat
from tensorgraft.ir.operators.table import (
    Unsupported,
    constant_array,
    dims,
    is_constant,
    lowers,
    operand,
    optional_operand,
)
from tensorgraft.ir.reference import evaluate

# Takes the node, then an expression for each input that is present.
Formula = Callable[..., Expression]
FORMULAS: dict[str, Formula] = {}

FOLDED: dict[str, Operator] = {
    "Add": "Add", "Sub": "Sub", "Mul": "Mul", "Div": "Div", "Max": "Max", "Min": "Min", "Sum": "Add",
}  # fmt: skip
UNARY: tuple[Operator, ...] = (
    "Neg", "Abs", "Exp", "Log", "Sqrt", "Sigmoid", "Tanh", "Erf", "Floor", "Ceil", "Round",
    "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh",
)  # fmt: skip
MAX_EXPONENT = 8


def formula(*op_types: str) -> Callable[[Formula], Formula]:
    """Enter in the table an operator whose inputs all broadcast to its output."""

    def register(build: Formula) -> Formula:
        @lowers(*op_types)
        @functools.wraps(build)
        def lowering(builder: ProgramBuilder, node: ir.Node) -> None:
            values = [value for value in node.inputs if value is not None]
            if all(map(is_constant, values)):
                raise Unsupported("every input is a constant")
            counts = {value: found for value in values if (found := from_sizes(value))}
            order = builder.cheapest_order([x for x in values if x not in counts], len(dims(node.outputs[0])))
            leaves = {value: counts.get(value) or builder.leaf(value, order) for value in values}
            arrays = [x.value for x in leaves.values() if isinstance(x, Constant)]
            output = node.outputs[0]
            if output.dtype in integers.TYPES and len(arrays) == len(leaves) and tables.line_up(arrays):
                operands = [
                    builder.leaf(value, natural(len(order))) for value in values
                ]  # as `fill` holds it
                builder.fill(node, output, evaluate(build(node, *operands), None, {}).astype(np.int64))
                return
            if len(values) == 1 and (small := builder.expanded.get(values[0])):  # as a mask is cast
                output = builder.step(output, dims(small))
            builder.pointwise(node, output, order, build(node, *(leaves[value] for value in values)))
            if output is not node.outputs[0]:
                repeat(builder, node, output, node.outputs[0])

        FORMULAS.update(dict.fromkeys(op_types, build))
        return build

    return register


def from_sizes(value: ir.Value, depth: int = 8) -> Expression | None:
    """The value as an expression of free sizes, if it is one number that follows from those alone."""
    node, shape = value.producer(), known_shape(value)
    if node is None or shape is None or any(size != 1 for size in shape) or not depth:
        return None
    if (held := terms(value)) is not None and (term := held.item()) is not None:
        return (
            apply("Div", count(term.numerator), term.denominator) if isinstance(term, Ratio) else count(term)
        )
    if standard_op(node) not in FORMULAS or value.dtype != ir.DataType.FLOAT:
        return None
    operands = [
        from_sizes(x, depth - 1) if x.const_value is None else constant(x.const_value.numpy().item())
        for x in filter(None, node.inputs)
    ]
    try:
        return FORMULAS[node.op_type](node, *operands) if all(operands) else None
    except Unsupported:
        return None


@lowers("BatchNormalization")
def batch_normalization(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant statistics; not in training mode."""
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
    order = builder.cheapest_order([source], rank)
    scaled = apply("Mul", builder.leaf(source, order), builder.broadcast(scale, order))
    builder.pointwise(
        node, node.outputs[0], order, apply("Add", scaled, builder.broadcast(offset - mean * scale, order))
    )


@formula(*FOLDED)
def folded(node: ir.Node, *operands: Expression) -> Expression:
    return _fold(FOLDED[node.op_type], operands)


@formula(*UNARY)
def unary(node: ir.Node, x: Expression) -> Expression:
    return apply(typing.cast("Operator", node.op_type), x)


@formula("Mean")
def mean(node: ir.Node, *operands: Expression) -> Expression:
    return apply("Div", _fold("Add", operands), len(operands))


@formula("Cast")
def cast(node: ir.Node, x: Expression) -> Expression:
    """Between floats and bool; from uint8; from int32 and int64, and to those from anything but a float."""
    return apply("Where", x, 1, 0) if node.outputs[0].dtype == ir.DataType.BOOL else x


@formula("Reciprocal")
def reciprocal(node: ir.Node, x: Expression) -> Expression:
    return apply("Div", 1, x)


@formula("Pow")
def power(node: ir.Node, x: Expression, exponent: Expression) -> Expression:
    number = _scalar(exponent)
    if number is None or abs(number) not in (0.5, *range(1, MAX_EXPONENT + 1)):
        return apply("Pow", x, exponent)
    raised = apply("Sqrt", x) if abs(number) == 0.5 else _fold("Mul", [x] * int(abs(number)))
    return raised if number > 0 else apply("Div", 1, raised)


@formula("Mod")
def remainder(node: ir.Node, x: Expression, divisor: Expression) -> Expression:
    """`fmod` by a constant 1, 2, 4 and so on, which float32 does exactly."""
    size = abs(_scalar(divisor) or 0)
    if not node.attributes.get_int("fmod", 0) or size < 1 or math.frexp(size)[0] != 0.5:
        raise Unsupported("a remainder that would not be exact")
    quotient = apply("Mul", x, 1 / size)
    whole = apply("Where", apply("Less", x, 0), apply("Ceil", quotient), apply("Floor", quotient))
    return apply("Sub", x, apply("Mul", whole, size))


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


@formula("Celu")
def celu(node: ir.Node, x: Expression) -> Expression:
    alpha = node.attributes.get_float("alpha", 1.0)
    curve = apply("Mul", apply("Sub", apply("Exp", apply("Div", x, alpha)), 1), alpha)
    return apply("Add", apply("Max", x, 0), apply("Min", curve, 0))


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
    return apply("GeluTanh" if node.attributes.get_string("approximate", "none") == "tanh" else "Gelu", x)


def _scalar(expression: Expression) -> float | None:
    return float(expression.value) if isinstance(expression, Constant) and not expression.value.ndim else None


def _fold(operator: Operator, operands: Sequence[Expression]) -> Expression:
    return functools.reduce(lambda left, right: apply(operator, left, right), operands)


def _elu(x: Expression, alpha: float) -> Expression:
    below_zero = apply("Sub", apply("Exp", apply("Min", x, 0)), 1)
    return apply("Add", apply("Max", x, 0), apply("Mul", below_zero, alpha))


def _ramp(x: Expression, slope: float, offset: float) -> Expression:
    return apply("Min", apply("Max", apply("Add", apply("Mul", x, slope), offset), 0), 1)
