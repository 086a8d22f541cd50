"""Showing that a model does the same at every length in a range, so that a few lengths stand for them all.

The model is simplified with the length as a symbol. It is uniform if then

1. every size is a whole multiple of the length, plus a constant;
2. what it computes from the length alone, such as positions and masks, only grows at the end as the length
   does, or is linear in the length.

So no branch, threshold, remainder or wrap-around hides between the lengths that are looked at. Where a slice
would be cut short, or a table would run out, the range ends.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import sympy
from numpy.typing import NDArray

from tensorgraft.errors import ModelError
from tensorgraft.graph.arithmetic import BATCH_TERM, LENGTH_TERM, Arithmetic, Term, to_dim, to_terms
from tensorgraft.graph.nodes import are_constant, bodies, constant, operand, standard_op, writes
from tensorgraft.graph.simplify import simplify
from tensorgraft.graph.specialise import with_input_shapes


class NotUniform(Exception):
    """One build cannot serve many lengths. The message says why."""


_NOT_LINEAR = "computes with the length, and not linearly"
_REARRANGES = "rearranges positions according to the length"

# The inputs that give the result its shape, and no values.
_SIZING = {
    "ConstantOfShape": (0,), "Expand": (1,), "Range": (1,), "Reshape": (1,), "Slice": (2,), "Tile": (1,),
}  # fmt: skip
_WINDOWS = ("AveragePool", "Conv", "MaxPool")
_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_MOVES = {*_RESHAPES, "Cast", "Expand", "Identity", "Transpose"}
_LINEAR = {*_MOVES, "Add", "Concat", "Mul", "Neg", "Sub"}
_ELEMENTWISE = {
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Equal", "Erf", "Exp", "Floor", "Greater",
    "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg",
    "Not", "Or", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh",
    "Where", "Xor",
}  # fmt: skip


def uniform_lengths(
    model: ir.Model, shapes: Mapping[str, tuple[int | str, ...]], wanted: range, length: int
) -> range:
    """Those of the wanted lengths at which the model does as it does at `length`. `shapes` hold LENGTH."""
    model, arithmetic = with_input_shapes(model, shapes), _Bounded(wanted, length)
    try:
        simplify(model, arithmetic)
    except ModelError as error:
        raise NotUniform(str(error)) from error
    flow = _Flow(arithmetic, data=set(model.graph.inputs))
    for node in model.graph:
        if problem := flow.follow(node):
            raise NotUniform(f"{node.op_type} node '{node.name}' {problem}")
    return arithmetic.lengths


@dataclass
class _Flow:
    """What each value so far depends on."""

    arithmetic: Arithmetic
    data: set[ir.Value]  # the inputs' values
    counting: set[ir.Value] = field(default_factory=set)  # the length as a number
    tabulated: set[ir.Value] = field(default_factory=set)  # positions, in a way that need not be linear

    def follow(self, node: ir.Node) -> str | None:
        """What is not uniform about the node, if anything."""
        op, output = standard_op(node) or "", node.outputs[0]
        if bodies(node):
            return "has a body, which may depend on the length"
        if any(value.shape is None or None in map(to_dim, to_terms(value.shape)) for value in writes(node)):
            return "gives a size that is not a multiple of the length plus a constant"
        if (terms := self.arithmetic.terms(output)) is not None:
            if any(map(_varies, terms.flat)):
                self.counting.add(output)
            return None if all(map(_is_linear, terms.flat)) else _NOT_LINEAR
        if not self.data.isdisjoint(node.inputs):
            self.data.update(node.outputs)
            # Lowering joins such indices to those of the next slice, which may take the last of them.
            return _REARRANGES if op.startswith("Gather") and node.inputs[1] in self.tabulated else None
        operands = [x for place, x in enumerate(node.inputs) if x and place not in _SIZING.get(op, ())]
        if counts := sum(value in self.counting for value in operands):
            if op not in _LINEAR or (op == "Mul" and counts > 1) or _narrows(node):
                return _NOT_LINEAR
            self.counting.update(node.outputs)
        if not any(_varies(dim) for value in (*operands, *writes(node)) for dim in _dims(value)):
            return None
        if op not in (*_LINEAR, "ConstantOfShape", "Range") or not self.tabulated.isdisjoint(operands):
            self.tabulated.update(node.outputs)
        return None if _grows_at_the_end(node) else _REARRANGES


def _grows_at_the_end(node: ir.Node) -> bool:
    """Whether a longer result starts with the shorter one, given that the operands do."""
    op, result = standard_op(node), _dims(node.outputs[0])
    first, axis = _dims(operand(node, 0)), node.attributes.get_int("axis", 0)
    if op in _RESHAPES:
        return list(_places(first)) == list(_places(result))
    if op in ("Concat", "Split"):
        return not any(_varies(dims[axis]) for dims in (first, result))
    if op in ("Gather", "GatherElements"):
        return not _varies(first[axis])
    if op == "MatMul":
        return not _varies(first[-1])
    if op == "CumSum":
        return not node.attributes.get_int("reverse", 0)
    if op == "Slice":
        starts, steps = constant(node.inputs[1]), constant(operand(node, 4))
        return starts is not None and starts.min() >= 0 and (steps is None or steps.min() > 0)
    if op == "Tile":
        return all(old == new or not _varies(old) for old, new in zip(first, result, strict=True))
    return op in _ELEMENTWISE | _MOVES or op in ("ConstantOfShape", "Range", "Trilu")


def _places(dims: list[Term]) -> Iterator[tuple[Term, Term]]:
    """Each size that varies, in one sample, with the number of times that it is gone through."""
    dims = [dim.subs(BATCH_TERM, 1) for dim in dims]
    return ((math.prod(dims[:axis]), dim) for axis, dim in enumerate(dims) if _varies(dim))


def _narrows(node: ir.Node) -> bool:
    """Whether it is a cast that rounds, or that may not hold a length."""
    if node.op_type != "Cast":
        return False
    source, result = (value.dtype for value in (node.inputs[0], node.outputs[0]) if value)
    return (
        not source
        or not result
        or result.itemsize < 4
        or (source.is_floating_point() and result.is_integer())
    )


def _dims(value: ir.Value | None) -> list[Term]:
    return [] if value is None or value.shape is None else to_terms(value.shape)


def _varies(term: Term) -> bool:
    return bool(term.has(LENGTH_TERM))


def _is_linear(term: Term) -> bool:
    known = term.free_symbols <= {BATCH_TERM, LENGTH_TERM}
    return known and term.is_polynomial(LENGTH_TERM) is True and not _varies(term.diff(LENGTH_TERM))


class _Bounded(Arithmetic):
    """Also works out the shapes that depend on how long the length is, narrowing `lengths` to suit."""

    def __init__(self, lengths: range, length: int) -> None:
        super().__init__()
        self.lengths, self._length = lengths, length
        self._highest: dict[ir.Value | None, Term] = {}  # of values that hold positions

    def follow(self, node: ir.Node) -> NDArray[Any] | None:
        op, output = standard_op(node) or "", node.outputs[0]
        rules = {"Range": self._range, "Slice": self._slice} | dict.fromkeys(_WINDOWS, self._window)
        if op in rules and output.shape is not None and (found := rules[op](node)):
            dims = (found.get(axis, dim) for axis, dim in enumerate(_dims(output)))
            output.shape = ir.Shape(list(map(to_dim, dims)))
        elif op in _ELEMENTWISE and output.shape is None:  # old opsets infer none for some
            output.shape = _broadcast([value.shape for value in node.inputs if value])
        self._follow_positions(node)
        return super().follow(node)

    def _follow_positions(self, node: ir.Node) -> None:
        """Ends the range where a table of positions does. A mistake only leaves lengths to another build."""
        op, first, second = standard_op(node), operand(node, 0), operand(node, 1)
        if op == "CumSum" and (axis := self._numbers(node, 1)) and first and first.shape:
            self._highest[node.outputs[0]] = _dims(first)[axis[0]]  # as it counts tokens
        elif op in (*_MOVES, "Add", "Mul") and first in self._highest:
            offsets = self._numbers(node, 1) if op == "Add" else None
            self._highest[node.outputs[0]] = self._highest[first] + (offsets[0] if offsets else 0)
        elif op == "Gather" and second in self._highest and first and first.is_initializer():
            highest, rows = self._highest[second], _dims(first)[node.attributes.get_int("axis", 0)]
            if _is_plain(highest) and highest.subs(LENGTH_TERM, self._length) < rows:
                self._is_at_most(highest, rows - 1)

    def _is_at_most(self, a: Term, b: Term) -> bool:
        """Answers for the given length, and gives up the lengths for which the answer differs."""
        room = sympy.expand(b - a)
        slope, offset = int(room.coeff(LENGTH_TERM)), int(room.subs(LENGTH_TERM, 0))
        answer = slope * self._length + offset >= 0
        same = [n for n in self.lengths if (slope * n + offset >= 0) == answer]
        self.lengths = range(same[0], same[-1] + 1)
        return answer

    def _numbers(self, node: ir.Node, index: int) -> list[Term] | None:
        """An operand, if it depends on nothing but the length."""
        terms = self.terms(operand(node, index))
        return None if terms is None or not all(map(_is_plain, terms.flat)) else list(terms.flat)

    def _range(self, node: ir.Node) -> dict[int, Term]:
        start, end, step = (self._numbers(node, index) for index in range(3))
        if not start or not end or step != [1] or not self._is_at_most(start[0], end[0]):
            return {}
        self._highest[node.outputs[0]] = end[0] - 1
        return {0: end[0] - start[0]}

    def _slice(self, node: ir.Node) -> dict[int, Term]:
        starts, ends, axes, steps = (self._numbers(node, index) for index in range(1, 5))
        dims, found = _dims(node.inputs[0]), {}
        if not (starts and ends and dims) or not are_constant(node.inputs[3:]):
            return {}
        steps = steps or [1] * len(starts)
        for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps, strict=False):
            size = dims[axis]
            if step == 1 and _is_plain(size):
                start, end = (self._place(place, size) for place in (start, end))
                found[axis % len(dims)] = end - start if self._is_at_most(start, end) else 0
            elif not any(map(_varies, (start, end, size))) and size.is_Integer:
                found[axis % len(dims)] = len(range(size)[int(start) : int(end) : int(step)])
        return found

    def _place(self, place: Term, size: Term) -> Term:
        if self._is_at_most(0, place):
            return place if self._is_at_most(place, size) else size
        return place + size if self._is_at_most(0, place + size) else sympy.Integer(0)

    def _window(self, node: ir.Node) -> dict[int, Term]:
        sizes, attributes = _dims(node.inputs[0])[2:], node.attributes
        ones = [1] * len(sizes)
        kernel = attributes.get_ints("kernel_shape", ()) or _dims(operand(node, 1))[2:]
        pads, dilations = (
            attributes.get_ints("pads", [0] * 2 * len(sizes)),
            attributes.get_ints("dilations", ones),
        )
        if "auto_pad" in attributes or len(kernel) != len(sizes):
            return {}
        return {
            2 + axis: size + sum(pads[axis :: len(sizes)]) - (kernel[axis] - 1) * dilations[axis]
            for axis, size in enumerate(sizes)
            if attributes.get_ints("strides", ones)[axis] == 1
        }


def _broadcast(shapes: list[ir.Shape | None]) -> ir.Shape | None:
    if any(shape is None for shape in shapes):
        return None
    axes = itertools.zip_longest(*(reversed(to_terms(shape)) for shape in shapes if shape), fillvalue=1)
    sizes = [{dim for dim in dims if dim != 1} or {1} for dims in axes]
    return ir.Shape([to_dim(*dims) if len(dims) == 1 else None for dims in reversed(sizes)])


def _is_plain(term: Term) -> bool:
    return _is_linear(term) and not term.has(BATCH_TERM)
