"""Shape arithmetic: what the small tensors that are computed from shapes hold, in terms of free sizes."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.shapes import held_sizes, hold_sizes, partial_shape
from tensorgraft.shapes.dim import (
    BATCH,
    Dim,
    Expr,
    at_most,
    ceil_divide,
    maximum,
    minimum,
    product,
    quotient,
    symbols_of,
    usual,
)
from tensorgraft.shapes.guards import assume_at_most, assume_equal, decide_at_most, simplified


@dataclass(frozen=True)
class Ratio:
    """A float that is no whole number, such as half of a size."""

    numerator: Dim
    denominator: int


Term = int | Expr | Ratio | None  # None is unknown
Terms = NDArray[Any]  # of dtype object

_LONGEST = 64  # anything longer is data, not a shape
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_FINEST = 256  # the largest denominator of a float constant whose product with a size is taken as exact


def terms(value: ir.Value | None) -> Terms | None:
    """What the value holds, if it is a small constant or is computed from shapes."""
    tensor = None if value is None else value.const_value
    if tensor is not None and tensor.size <= _LONGEST and tensor.dtype in (*_INTEGERS, *_FLOATS):
        return _each(as_term, tensor.numpy())
    held = held_sizes(value)
    return None if held is None else _each(lambda t: simplified(t) if isinstance(t, Expr) else t, held)


def sizes_in(value: ir.Value | None) -> list[Dim] | None:
    """The value's elements, if all are known and whole."""
    held = terms(value)
    return None if held is None or not all(isinstance(t, int | Expr) for t in held.flat) else list(held.flat)


def as_term(number: float) -> Term:
    if not np.isfinite(number):
        return None
    numerator, denominator = (number, 1) if isinstance(number, int) else float(number).as_integer_ratio()
    return _ratio(int(numerator), denominator) if denominator <= _FINEST else None


READ_BACK = "tensorgraft.read_back"  # in a node's `meta`: the symbol that stands for its scalar result


def follow(node: ir.Node) -> NDArray[Any] | None:
    """Records what the node's output holds, and returns it if it turns out to be constant."""
    for value in node.outputs:
        hold_sizes(value, None)
    result = _evaluate(node)
    if result is None or (dtype := node.outputs[0].dtype) is None:
        return None
    held = np.asarray(result, object)
    if all(isinstance(term, int) for term in held.flat):
        return held.astype(np.int64).astype(dtype.numpy())
    if dtype in _INTEGERS or None not in held or standard_op(node) == "Cast":  # other floats are data
        hold_sizes(node.outputs[0], held)
    return None


def _evaluate(node: ir.Node) -> Any:
    op = standard_op(node)
    if READ_BACK in node.meta:
        return np.array(node.meta[READ_BACK], object)
    if op in ("Shape", "Size"):
        if (dims := partial_shape(node.inputs[0])) is None:
            return None
        shape = _array(dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")])
        return shape if op == "Shape" else _total(shape)
    held = [sizes for sizes in map(held_sizes, node.inputs) if sizes is not None]
    if op not in _OPERATORS or not held:
        return None
    if op not in _MOVES and node.outputs[0].dtype not in _INTEGERS:
        # Cleaning leaves float nodes alone, since a calibration knows its model by them.
        free = [_fraction(term)[0] for sizes in held for term in sizes.flat if term is not None]
        if node.outputs[0].dtype not in _FLOATS or not any(s.scope.guarding for s in symbols_of(*free)):
            return None
    # A move takes its indices and axes as plain numbers.
    operands = [
        constant(value) if index and op in _MOVES and op != "Concat" else terms(value)
        for index, value in enumerate(node.inputs)
    ]
    if any(known is None and value is not None for known, value in zip(operands, node.inputs, strict=True)):
        return None
    try:
        return _OPERATORS[op](node, *operands)
    except (IndexError, ValueError):  # an invalid node: the host says so when it runs
        return None


def _array(items: list[Any]) -> Terms:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def _each(function: Callable[..., Term], *arrays: Any) -> Terms:
    objects = [np.asarray(array, object) for array in arrays]
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*objects), object)


def _ratio(numerator: Dim, denominator: int) -> Term:
    whole = quotient(numerator, denominator)
    return Ratio(numerator, denominator) if whole is None else whole


def _fraction(term: Dim | Ratio) -> tuple[Dim, int]:
    return (term.numerator, term.denominator) if isinstance(term, Ratio) else (term, 1)


def _on_fractions(function: Callable[[ir.Node, Dim, Dim, int], Term]) -> Callable[..., Terms]:
    """A binary operator, from its rule for two numerators over one denominator."""

    def rule(node: ir.Node, *arrays: Terms) -> Terms:
        def element(first: Term, second: Term) -> Term:
            if first is None or second is None:
                return None
            (a, p), (b, q) = _fraction(first), _fraction(second)
            return function(node, a * q, b * p, p * q)

        result, *others = arrays
        for other in others:
            result = _each(element, result, other)
        return result

    return rule


def _linear(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Terms]:
    return _on_fractions(lambda node, a, b, denominator: _ratio(function(a, b), denominator))


def _rounding(function: Callable[[Dim, int], Dim | None]) -> Callable[..., Terms]:
    return lambda node, data: _each(lambda t: function(*_fraction(t)) if isinstance(t, Ratio) else t, data)


def _reason(node: ir.Node) -> str:
    return f"{node.op_type} node '{node.name}' computes with it"


def _are_natural(node: ir.Node, a: Dim, b: Dim) -> bool:
    return assume_at_most(0, a, _reason(node)) and assume_at_most(1, b, _reason(node))


def _divide(node: ir.Node, a: Dim, b: Dim, denominator: int) -> Term:
    if node.outputs[0].dtype in _FLOATS:
        return _ratio(a, b) if isinstance(b, int) and b > 0 else quotient(a, b)
    # Div truncates, which is the floor only for a quotient that is not negative.
    for sign_a, sign_b in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
        if usual(a * sign_a) >= 0 < usual(b * sign_b):
            natural = _are_natural(node, a * sign_a, b * sign_b)
            return a * sign_a // (b * sign_b) * sign_a * sign_b if natural else None
    return None


def _remainder(node: ir.Node, a: Dim, b: Dim, denominator: int) -> Term:
    floors = isinstance(b, int) and b and not node.attributes.get_int("fmod", 0)
    return _ratio(a % b, denominator) if floors or _are_natural(node, a, b) else None


def _less_or_equal(node: ir.Node, a: Dim, b: Dim) -> Term:
    if {symbol.name for symbol in symbols_of(a - b)} == {BATCH}:  # a branch on the batch stays a branch
        return 1 if at_most(a, b) else 0 if at_most(b + 1, a) else None
    answer = decide_at_most(a, b, f"{node.op_type} node '{node.name}' compares it")
    return None if answer is None else int(answer)


def _equal(node: ir.Node, a: Dim, b: Dim, denominator: int) -> Term:
    if usual(a - b):
        lower, higher = sorted((a, b), key=usual)
        return 0 if _less_or_equal(node, lower + 1, higher) == 1 else None
    if {symbol.name for symbol in symbols_of(a - b)} == {BATCH}:
        return None
    return 1 if assume_equal(a, b, f"Equal node '{node.name}' compares it") else None


def _slice(
    node: ir.Node, data: Terms, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Terms | None:
    cut = [slice(None)] * data.ndim
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = number if axes is None else axes[number], 1 if steps is None else steps[number]
        cut[axis] = slice(max(start, -data.shape[axis]), end, step)
    return np.asarray(data[tuple(cut)], object)


def _cast(node: ir.Node, data: Terms) -> Terms | None:
    dtype = node.outputs[0].dtype
    if dtype in _FLOATS:  # which hold a size exactly
        return data
    truncated = _rounding(lambda n, d: n // d if assume_at_most(0, n, _reason(node)) else None)
    return truncated(node, data) if dtype in (ir.DataType.INT32, ir.DataType.INT64) else None


def _total(data: Terms) -> Terms:
    return np.asarray(product(data) if all(isinstance(t, int | Expr) for t in data) else None, object)


def _product(node: ir.Node, data: Terms, axes: Terms | None = None) -> Terms | None:
    idle = node.attributes.get_int("noop_with_empty_axes") and (axes is None or not axes.size)
    if data.ndim != 1 or idle:
        return None
    return _total(data).reshape([1] * node.attributes.get_int("keepdims", 1))


def _extreme(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Terms | None]:
    def rule(node: ir.Node, data: Terms, axes: Terms | None = None) -> Terms | None:
        whole = data.ndim == 1 and data.size and all(isinstance(t, int | Expr) for t in data)
        if not whole or node.attributes.get_int("noop_with_empty_axes"):
            return None
        return _array([functools.reduce(function, data)]).reshape(
            [1] * node.attributes.get_int("keepdims", 1)
        )

    return rule


def _choose(condition: Term, a: Term, b: Term) -> Term:
    return (a if condition else b) if isinstance(condition, int) else None


_MOVES: dict[str | None, Callable[..., Any]] = {
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, node.attributes.get_int("axis")),
    "Gather": lambda node, data, indices: np.take(data, indices, node.attributes.get_int("axis", 0)),
    "Reshape": lambda node, data, shape: data.reshape(shape),
    "Slice": _slice,
    "Squeeze": lambda node, data, axes=None: np.squeeze(data, None if axes is None else tuple(axes.flat)),
    "Transpose": lambda node, data: data.transpose(node.attributes.get_ints("perm")),
    "Unsqueeze": lambda node, data, axes: np.expand_dims(data, tuple(axes.flat)),
}
_OPERATORS: dict[str | None, Callable[..., Any]] = _MOVES | {
    "Add": _linear(operator.add),
    "Ceil": _rounding(ceil_divide),
    "Div": _on_fractions(_divide),
    "Equal": _on_fractions(_equal),
    "Floor": _rounding(operator.floordiv),
    "Greater": _on_fractions(lambda node, a, b, _: _less_or_equal(node, b + 1, a)),
    "GreaterOrEqual": _on_fractions(lambda node, a, b, _: _less_or_equal(node, b, a)),
    "Less": _on_fractions(lambda node, a, b, _: _less_or_equal(node, a + 1, b)),
    "LessOrEqual": _on_fractions(lambda node, a, b, _: _less_or_equal(node, a, b)),
    "Max": _linear(maximum),
    "Min": _linear(minimum),
    "Mod": _on_fractions(_remainder),
    "Mul": _on_fractions(lambda node, a, b, denominator: _ratio(a * b, denominator**2)),
    "Neg": lambda node, data: _linear(operator.sub)(node, 0, data),
    "ReduceMax": _extreme(maximum),
    "ReduceMin": _extreme(minimum),
    "ReduceProd": _product,
    "Sub": _linear(operator.sub),
    "Where": lambda node, condition, a, b: _each(_choose, condition, a, b),
}
