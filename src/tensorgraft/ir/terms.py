"""Typed scalar arithmetic on indices and elements: the body of an `Indexed` layer.

Unlike an `Expression`, which is float32 throughout, a term has a type: bool, an integer, float32 or float64.
Python's operators build terms, and promote as NumPy does. Terms are acyclic graphs that compare by identity.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorgraft.ir.expression import post_order
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, FLOAT32
from tensorgraft.shapes.dim import Dim, Expr, usual

DType = np.dtype[Any]
BOOL, INT32, INT64, FLOAT64 = map(np.dtype, (np.bool_, np.int32, np.int64, np.float64))

# Each is named for the ONNX operator of the same meaning. Integer `Div` truncates, `Fmod` has the dividend's
# sign, and both give 0 for a divisor of 0. `And`, `Or` and `Xor` are bitwise. `Bits` is a bitcast.
Function = Literal[
    "Add", "Sub", "Mul", "Div", "Fmod", "Max", "Min", "Pow", "Neg", "Abs",
    "And", "Or", "Xor", "ShiftLeft", "ShiftRight", "Less", "LessOrEqual", "Equal", "Where", "Cast", "Bits",
    "Exp", "Log", "Sqrt", "Tanh", "Erf", "Floor", "Ceil", "Round",
    "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh",
]  # fmt: skip
Combiner = Literal["Add", "Mul", "Max", "Min"]

_FEW_STEPS = 4  # assumed of a loop whose count depends on the data


def _binary(function: Function, *, mirrored: bool = False) -> Callable[["Term", "Operand"], "Term"]:
    return lambda own, other: call(function, other, own) if mirrored else call(function, own, other)


@dataclass(frozen=True, eq=False)
class Term:
    """`//` and `%` truncate as in C, so they are Python's only for operands that are not negative."""

    dtype: DType

    __array_ufunc__ = None
    __add__, __radd__ = _binary("Add"), _binary("Add", mirrored=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", mirrored=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", mirrored=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", mirrored=True)
    __floordiv__, __mod__ = _binary("Div"), _binary("Fmod")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    __lt__, __gt__ = _binary("Less"), _binary("Less", mirrored=True)
    __le__, __ge__ = _binary("LessOrEqual"), _binary("LessOrEqual", mirrored=True)

    def __neg__(self) -> "Term":
        return call("Neg", self)

    def __invert__(self) -> "Term":
        return self ^ Number(self.dtype, ~np.zeros((), self.dtype))

    def equals(self, other: "Operand") -> "Term":
        return call("Equal", self, other)

    def to(self, dtype: DTypeLike) -> "Term":
        """Cast. A 16-bit float type rounds the value, which is then float32 again."""
        dtype = np.dtype(dtype)
        cast = self if dtype == self.dtype else Call(dtype, "Cast", (self,))
        return cast if dtype == computed_in(dtype) else cast.to(FLOAT32)

    @property
    def operands(self) -> tuple["Term", ...]:
        return ()


Operand = Term | Expr | float | np.generic


@dataclass(frozen=True, eq=False)
class Position(Term):
    """An int32 that runs from 0 to `size - 1`: along an axis of the output, or in a `Fold`."""

    size: Dim


@dataclass(frozen=True, eq=False)
class Number(Term):
    value: Any


@dataclass(frozen=True, eq=False)
class Size(Term):
    """A free size, as an int32."""

    size: Expr


@dataclass(frozen=True, eq=False)
class Read(Term):
    """An element of a tensor or a constant array. Each index is clamped to its axis, so no read faults."""

    source: str | NDArray[Any]
    index: tuple[Term, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.index


@dataclass(frozen=True, eq=False)
class Call(Term):
    function: Function
    arguments: tuple[Term, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Fold(Term):
    """The body's values at each `step`, combined in order. One thread runs the whole loop."""

    combiner: Combiner
    step: Position
    body: Term
    count: Term | None = None  # if given, the steps from this one on change nothing, and may be skipped

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.body,) if self.count is None else (self.body, self.count)


def computed_in(dtype: DType) -> DType:
    """The type of the terms that hold elements of this type."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def term(value: Operand, dtype: DType | None = None) -> Term:
    """A term, in `dtype` if that is given. Otherwise Python's numbers are int32 and float32."""
    if isinstance(value, Expr):
        value = Size(INT32, value)
    if isinstance(value, Term):
        return value if dtype is None else value.to(dtype)
    if dtype is None:
        plain: dict[type, DType] = {bool: BOOL, int: INT32, float: FLOAT32}
        dtype = value.dtype if isinstance(value, np.generic) else plain[type(value)]
    with np.errstate(all="ignore"):
        return Number(computed_in(dtype), np.asarray(value).astype(dtype).astype(computed_in(dtype)))


def promoted(*operands: Operand) -> tuple[Term, ...]:
    """In one type. Beside an integer a float keeps its type, and Python's numbers take the others'."""
    dtypes = [term(x).dtype for x in operands if isinstance(x, Term | Expr | np.generic)]
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    if not floats and any(isinstance(x, float) for x in operands):
        floats = [FLOAT32]
    dtype = np.result_type(*(floats or dtypes or [term(x).dtype for x in operands]))
    return tuple(term(x, dtype) for x in operands)


def call(function: Function, *operands: Operand) -> Term:
    arguments = promoted(*operands)
    dtype = BOOL if function in ("Less", "LessOrEqual", "Equal") else arguments[0].dtype
    match function, arguments:
        case ("Mul" | "Div", (x, Number(value=1))) | ("Add" | "Sub", (x, Number(value=0))) if (
            dtype.kind == "i"
        ):
            return x
    return Call(dtype, function, arguments)


def where(condition: Term, yes: Operand, no: Operand) -> Term:
    choices = promoted(yes, no)
    return Call(choices[0].dtype, "Where", (condition.to(BOOL), *choices))


def clip(x: Operand, low: Operand, high: Operand) -> Term:
    return call("Min", call("Max", x, low), high)


def every(conditions: Sequence[Term]) -> Term:
    return functools.reduce(Term.__and__, conditions) if conditions else term(True)


def fold(combiner: Combiner, sizes: Sequence[Dim], body: Callable[..., Term]) -> Term:
    """`body(*steps)` combined over every step along axes of these sizes."""
    steps = [term(0) if size == 1 else Position(INT32, size) for size in sizes]
    result = body(*steps)
    dtype = result.dtype
    result = result.to(INT32) if dtype == BOOL else result
    for step in reversed(steps):
        if isinstance(step, Position):
            result = Fold(result.dtype, combiner, step, result)
    return result.to(dtype)


def fold_until(combiner: Combiner, count: Term, most: Dim, body: Callable[[Term], Term]) -> Term:
    """As `fold` along one axis, for a number of steps that depends on the data."""
    step = Position(INT32, most)
    value = body(step)
    return Fold(
        value.dtype, combiner, step, where(step < count, value, identity_of(combiner, value.dtype)), count
    )


def identity_of(combiner: Combiner, dtype: DType) -> Term:
    """What a fold of nothing gives."""
    if combiner in ("Add", "Mul"):
        return term(int(combiner == "Mul"), dtype)
    if dtype.kind in "iu":
        return term(np.iinfo(dtype).min if combiner == "Max" else np.iinfo(dtype).max, dtype)
    return term(combiner == "Min" if dtype == BOOL else -np.inf if combiner == "Max" else np.inf, dtype)


def walk(root: Term) -> Iterator[Term]:
    """Every term once, operands first."""
    return post_order(root, lambda node: node.operands)


def free_positions(root: Term) -> dict[Term, frozenset[Position]]:
    """For each term under the root, the positions that its value depends on."""
    found: dict[Term, frozenset[Position]] = {}
    for node in walk(root):
        own = frozenset([node] if isinstance(node, Position) else []).union(
            *map(found.__getitem__, node.operands)
        )
        found[node] = own - {node.step} if isinstance(node, Fold) else own
    return found


def rewritten(root: Term, change: Callable[[Term], Term]) -> Term:
    """The term with `change` applied to each part, operands first."""
    new: dict[Term, Term] = {}
    for node in walk(root):
        operands, built = tuple(new[operand] for operand in node.operands), node
        if operands != node.operands:
            changes: dict[str, Any] = {"index" if isinstance(node, Read) else "arguments": operands}
            if isinstance(node, Fold):
                changes = dict(zip(("body", "count"), operands, strict=False))
            built = replace(node, **changes)
        new[node] = change(built)
    return new[root]


def tensors_read(root: Term) -> tuple[str, ...]:
    sources = (node.source for node in walk(root) if isinstance(node, Read))
    return tuple(dict.fromkeys(source for source in sources if isinstance(source, str)))


def coordinates_read(root: Term) -> set[str]:
    """The tensors whose values decide where others are read."""
    places = (place for node in walk(root) if isinstance(node, Read) for place in node.index)
    return {name for place in set(places) for name in tensors_read(place)}


def sizes_used(root: Term) -> list[Dim]:
    """The sizes that it computes with or loops over."""
    parts = (
        node.step if isinstance(node, Fold) else node for node in walk(root) if isinstance(node, Fold | Size)
    )
    return [part.size for part in parts]


def loop_steps(root: Term) -> Dim:
    """The steps of the longest nest of loops, at the usual sizes."""
    steps: dict[Term, Dim] = {}
    for node in walk(root):
        inner = max((steps[operand] for operand in node.operands), key=usual, default=1)
        steps[node] = (
            inner * (node.step.size if node.count is None else _FEW_STEPS)
            if isinstance(node, Fold)
            else inner
        )
    return steps[root]
