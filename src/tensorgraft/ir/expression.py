"""Pointwise arithmetic: the epilogue of a layer, evaluated in float32 for each output element.

Expressions are acyclic graphs whose nodes compare by identity, so `x * sigmoid(x)` computes `x` once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorgraft.shapes.dim import Dim, is_free

T = TypeVar("T")

# Each is named for the ONNX operator of the same meaning. Max and Min take two operands and pass NaN on.
# Truth is 1 and falsehood 0: comparisons give those, and Where takes any condition but 0 as true.
# Fma, which ONNX lacks, is `a * b + c` rounded once. GeluTanh is Gelu with `approximate="tanh"`.
Operator = Literal[
    "Add", "Sub", "Mul", "Div", "Max", "Min",
    "Neg", "Abs", "Exp", "Log", "Sqrt", "Sigmoid", "Tanh", "Erf", "Floor", "Ceil", "Round", "Pow",
    "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh",
    "Less", "LessOrEqual", "Equal", "Where", "Fma", "Gelu", "GeluTanh",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Result:
    """What the layer computed before its epilogue."""


@dataclass(frozen=True, eq=False)
class Load:
    """The real value of a tensor. It has the output's rank, and each size is the output's or 1."""

    tensor: str


@dataclass(frozen=True, eq=False)
class Constant:
    """A scalar (rank 0), a value for each channel (rank 1), or an array shaped as a `Load` may be.

    Along a free axis it may have any size; `tables.py` says what that means.
    """

    value: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Parameter(Constant):
    """A constant that is given at each run, of the shape and type of `value`. Its layer is never fused.

    It is a float32 number (rank 0), or an array of any float type with one element or one for each channel.
    """

    name: str


@dataclass(frozen=True, eq=False)
class Count:
    """A free size as a number, such as the divisor of a mean over tokens."""

    size: Dim


@dataclass(frozen=True, eq=False)
class Apply:
    operator: Operator
    operands: tuple["Expression", ...]


Leaf = Result | Load | Constant | Count
Expression = Leaf | Apply
RESULT = Result()


def constant(value: object) -> Constant:
    return Constant(np.asarray(value, np.float32))


def count(size: Dim) -> Constant | Count:
    return Count(size) if is_free(size) else constant(size)


def compact(array: NDArray[Any]) -> Constant:
    """The smallest constant that stands for an array of the output's rank."""
    bits = array.astype(np.float32, copy=False).view(np.uint32)  # as floats, -0 would equal 0
    for axis in range(bits.ndim):
        first = bits.take([0], axis)
        if (bits == first).all():
            bits = first
    values = bits.view(np.float32).copy()
    return Constant(values.squeeze() if values.size == values.shape[-1] else values)


def apply(operator: Operator, *operands: Expression | float) -> Apply:
    return Apply(operator, tuple(o if isinstance(o, Expression) else constant(o) for o in operands))


def walk(root: Expression) -> Iterator[Expression]:
    """Every node once, operands first."""
    return post_order(root, lambda node: node.operands if isinstance(node, Apply) else ())


def post_order(root: T, operands: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """Every node of an acyclic graph once, operands first, without recursion."""
    seen: set[T] = set()
    pending = [(root, False)]
    while pending:
        node, operands_done = pending.pop()
        if operands_done:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(operand, False) for operand in reversed(operands(node))]


def fold(root: Expression, visit: Callable[[Expression, list[T]], T]) -> T:
    """Compute `visit(node, values of its operands)` once for each node, and return the root's value."""
    values: dict[Expression, T] = {}
    for node in walk(root):
        values[node] = visit(node, [values[o] for o in node.operands] if isinstance(node, Apply) else [])
    return values[root]


def substitute(root: Expression, replace: Callable[[Leaf], Expression]) -> Expression:
    """The expression with each leaf replaced."""

    def visit(node: Expression, operands: list[Expression]) -> Expression:
        return Apply(node.operator, tuple(operands)) if isinstance(node, Apply) else replace(node)

    return fold(root, visit)


def loads(root: Expression) -> tuple[str, ...]:
    """The tensors read, each once."""
    return tuple(dict.fromkeys(node.tensor for node in walk(root) if isinstance(node, Load)))


def spelling(root: Expression) -> object:
    """A hashable value that is equal for expressions which are written alike."""

    def visit(node: Expression, operands: list[object]) -> object:
        if isinstance(node, Apply):
            return node.operator, *operands
        if isinstance(node, Count):
            return node.size
        return (node.value.shape, node.value.tobytes()) if isinstance(node, Constant) else loads(node)

    return fold(root, visit)
