"""Shape arithmetic: what small integer tensors hold, in terms of the batch and a free length."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.shapes import batch_dim, batch_multiple
from tensorgraft.runtime.variant import BATCH, LENGTH

Term = Any  # a SymPy expression
Terms = NDArray[Any]  # of dtype object

BATCH_TERM = sympy.Symbol(BATCH, integer=True, nonnegative=True)
LENGTH_TERM = sympy.Symbol(LENGTH, integer=True, positive=True)
# A dimension such as "2*<length>-1", which may be there for each sample of the batch.
_BY_LENGTH = re.compile(rf"(?:(\d+)\*)?{LENGTH}([+-]\d+)?( in each sample)?")
_LONGEST = 64  # anything longer is data, not a shape
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


def unknown() -> Term:
    """A size that equals no other."""
    return sympy.Dummy(integer=True, nonnegative=True)


def to_terms(shape: ir.Shape) -> list[Term]:
    return list(map(_to_term, shape))


def _to_term(dim: int | ir.SymbolicDim) -> Term:
    if isinstance(dim, int):
        return sympy.Integer(dim)
    if found := _BY_LENGTH.fullmatch(dim.value or ""):
        return (int(found[1] or 1) * LENGTH_TERM + int(found[2] or 0)) * (BATCH_TERM if found[3] else 1)
    return batch_multiple(dim) * BATCH_TERM or unknown()


def to_dim(term: Term) -> int | str | None:
    term = sympy.sympify(term)
    if term.is_Integer:
        return int(term) if term >= 0 else None
    if term.has(LENGTH_TERM):
        return _length_dim(sympy.cancel(term))
    multiple = term / BATCH_TERM
    return batch_dim(int(multiple)) if multiple.is_Integer and multiple > 0 else None


def _length_dim(term: Term) -> int | str | None:
    if not term.has(LENGTH_TERM):
        return to_dim(term)
    batched = term.has(BATCH_TERM)
    offset, rest = sympy.expand(term / BATCH_TERM if batched else term).as_coeff_Add()
    slope = rest / LENGTH_TERM
    if not (offset.is_Integer and slope.is_Integer and slope > 0):
        return None
    factor, addend = "" if slope == 1 else f"{slope}*", f"{int(offset):+}" if offset else ""
    return f"{factor}{LENGTH}{addend}{' in each sample' * batched}"


class Arithmetic:
    """Follows values that are computed from shapes, as nodes are shown to it in running order."""

    def __init__(self) -> None:
        self._symbolic: dict[ir.Value | None, Terms] = {}

    def terms(self, value: ir.Value | None) -> Terms | None:
        """What the value holds, if that is known."""
        tensor = None if value is None else value.const_value
        if tensor is not None and tensor.size <= _LONGEST and tensor.dtype in (*_INTEGERS, ir.DataType.BOOL):
            return _each(lambda number: sympy.Integer(int(number)), tensor.numpy())
        return self._symbolic.get(value)

    def follow(self, node: ir.Node) -> NDArray[Any] | None:
        """Works out the node's result, and returns it if it turns out to be constant."""
        result = self._evaluate(node)
        if result is None or (dtype := node.outputs[0].dtype) is None:
            return None
        terms = _each(sympy.sympify, result)
        if all(term.is_Integer for term in terms.flat):
            return terms.astype(np.int64).astype(dtype.numpy())
        self._symbolic[node.outputs[0]] = terms
        return None

    def _evaluate(self, node: ir.Node) -> Any:
        op = standard_op(node)
        if op in ("Shape", "Size"):
            data = node.inputs[0]
            if data is None or data.shape is None:
                return None
            dims = to_terms(data.shape)[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
            return dims if op == "Shape" else math.prod(dims)
        if op not in _OPERATORS or not any(value in self._symbolic for value in node.inputs):
            return None
        if op not in _MOVES and node.outputs[0].dtype not in (*_INTEGERS, ir.DataType.BOOL):
            return None
        # A move takes its indices and axes as plain numbers.
        operands = [
            constant(value) if index and op in _MOVES and op != "Concat" else self.terms(value)
            for index, value in enumerate(node.inputs)
        ]
        if any(
            known is None and value is not None for known, value in zip(operands, node.inputs, strict=True)
        ):
            return None
        try:
            return _OPERATORS[op](node, *operands)
        except (IndexError, ValueError):  # an invalid node: the host says so when it runs
            return None


def _each(function: Callable[..., Term], *arrays: Any) -> Terms:
    objects = [np.asarray(array, object) for array in arrays]
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*objects), object)


def _slice(
    node: ir.Node, data: Terms, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Terms | None:
    step = 1 if steps is None else steps.item()
    return data[starts.item() : ends.item() : step] if data.ndim == 1 and step > 0 else None


def _cast(node: ir.Node, data: Terms) -> Terms | None:
    # tf2onnx passes shapes through floats, which hold a size exactly. No arithmetic on them is followed.
    return data if node.outputs[0].dtype in (*_INTEGERS, ir.DataType.FLOAT, ir.DataType.DOUBLE) else None


def _product(node: ir.Node, data: Terms, axes: Terms | None = None) -> Term:
    idle = node.attributes.get_int("noop_with_empty_axes") and (axes is None or not axes.size)
    if data.ndim != 1 or idle:
        return None
    return data.prod(keepdims=True) if node.attributes.get_int("keepdims", 1) else data.prod()


def _anything() -> Term:
    return sympy.Dummy(integer=True)


def _divide(a: Term, b: Term) -> Term:
    # Div truncates, which is the floor only for these signs.
    return sympy.floor(a / b) if a.is_nonnegative and b.is_nonnegative and b != 0 else _anything()


def _remainder(a: Term, b: Term) -> Term:
    # With these signs, `fmod` makes no difference.
    return sympy.Mod(a, b) if a.is_nonnegative and b.is_nonnegative and b != 0 else _anything()


def _equal(a: Term, b: Term) -> Term:
    same = (a - b).is_zero
    return _anything() if same is None else int(same)


def _choose(condition: Term, a: Term, b: Term) -> Term:
    return (a if condition else b) if condition.is_Integer else _anything()


_MOVES: dict[str | None, Callable[..., Any]] = {
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, node.attributes.get_int("axis")),
    "Gather": lambda node, data, indices: np.take(data, indices, node.attributes.get_int("axis", 0)),
    "Reshape": lambda node, data, shape: data.reshape(shape),
    "Slice": _slice,
    "Squeeze": lambda node, data, axes=None: np.squeeze(data, None if axes is None else tuple(axes.flat)),
    "Unsqueeze": lambda node, data, axes: np.expand_dims(data, tuple(axes.flat)),
}
_OPERATORS: dict[str | None, Callable[..., Any]] = _MOVES | {
    "Add": lambda node, a, b: a + b,
    "Div": lambda node, a, b: _each(_divide, a, b),
    "Equal": lambda node, a, b: _each(_equal, a, b),
    "Mod": lambda node, a, b: _each(_remainder, a, b),
    "Mul": lambda node, a, b: a * b,
    "ReduceProd": _product,
    "Sub": lambda node, a, b: a - b,
    "Where": lambda node, condition, a, b: _each(_choose, condition, a, b),
}
