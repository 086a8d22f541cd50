"""The table of general lowerings, and the means to write a node's outputs element by element."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph import traits
from tensorgraft.graph.arithmetic import Ratio
from tensorgraft.graph.arithmetic import terms as held_terms
from tensorgraft.graph.nodes import is_needed
from tensorgraft.graph.shapes import known_shape
from tensorgraft.ir import terms
from tensorgraft.ir.indexing.formulas import typed
from tensorgraft.ir.layer import Held, Indexed
from tensorgraft.ir.operators.integers import bound
from tensorgraft.ir.operators.pointwise import from_sizes
from tensorgraft.ir.operators.program_builder import Order, ProgramBuilder, natural, permute
from tensorgraft.ir.operators.table import MAX_ELEMENTS, Unsupported, dims, operand, optional_operand
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.ir.terms import INT32, Combiner, DType, Operand, Position, Read, Term, term, where
from tensorgraft.shapes.dim import Dim, Dims, at_most, bounds, ceil_divide, per_sample, product, usual

GeneralLowering = Callable[["Indexer", ir.Node], None]
GENERAL: dict[str, GeneralLowering] = {}
Element = Callable[..., Operand]  # from a term for each axis

CHUNK = 64  # steps of one thread's loop, where a long fold is split
_MOST_STEPS = 2**34  # of all threads' loops in one layer, for one sample
_TYPES = [
    "BOOL",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "FLOAT16",
    "BFLOAT16",
    "FLOAT",
    "DOUBLE",
]


def indexes(*op_types: str) -> Callable[[GeneralLowering], GeneralLowering]:
    """Enter a function in the table. Its docstring is its entry on the operator page."""

    def register(lowering: GeneralLowering) -> GeneralLowering:
        GENERAL.update(dict.fromkeys(op_types, lowering))
        return lowering

    return register


@dataclass(frozen=True)
class Array:
    """Something to read elements from, with the axes in ONNX's order."""

    shape: Dims
    dtype: DType  # of its terms
    element: Element

    def __getitem__(self, index: Operand | Sequence[Operand]) -> Term:
        places = index if isinstance(index, Sequence) else (index,)
        assert len(places) == len(self.shape)
        return term(self.element(*map(term, places)), self.dtype)

    def broadcast(self, index: Sequence[Term]) -> Term:
        """The element for this place in a larger array."""
        places = [term(0)] * len(self.shape) + list(index)
        own = zip(places[len(places) - len(self.shape) :], self.shape, strict=True)
        return self[[0 if size == 1 else place for place, size in own]]

    def reshaped(self, shape: Sequence[Dim]) -> "Array":
        return Array(tuple(shape), self.dtype, lambda *at: self[regrouped(at, shape, self.shape)])


def ravel(index: Sequence[Operand], shape: Sequence[Dim]) -> Term:
    """The row-major offset of an index."""
    places = [(term(place), size) for place, size in zip(index, shape, strict=True) if size != 1]
    offset = places[0][0] if places else term(0)
    for place, size in places[1:]:
        offset = offset * size + place
    return offset


def unravel(offset: Term, shape: Sequence[Dim]) -> list[Term]:
    """The index at a row-major offset."""
    index = []
    for axis, size in enumerate(shape):
        place = offset // product(shape[axis + 1 :])
        index.append(term(0) if size == 1 else place if product(shape[:axis]) == 1 else place % size)
    return index


def regrouped(index: Sequence[Term], old: Sequence[Dim], new: Sequence[Dim]) -> list[Term]:
    """An element's index after a reshape. Axes that the shapes share at either end need no arithmetic."""
    if old and new and old[0] == new[0]:
        return [index[0], *regrouped(index[1:], old[1:], new[1:])]
    if old and new and old[-1] == new[-1]:
        return [*regrouped(index[:-1], old[:-1], new[:-1]), index[-1]]
    return unravel(ravel(index, old), new)


def replaced(index: Sequence[Term], axis: int, *places: Operand) -> list[Operand]:
    """The index with these places for that of one axis."""
    return [*index[:axis], *places, *index[axis + 1 :]]


def table(array: NDArray[Any], shape: Dims | None = None) -> Array:
    """A constant. Given a `shape`, it repeats to fill that, as `ir/tables.py` defines."""
    dtype, full = terms.computed_in(array.dtype), array.shape if shape is None else shape
    if array.size <= 1 or not any(array.strides):
        return Array(full, dtype, lambda *at: term(array.flat[0] if array.size else 0, dtype))

    def element(*at: Term) -> Term:
        places = zip(at, array.shape, full, strict=True)
        return Read(
            dtype, array, tuple(term(0) if n == 1 else i if at_most(m, n) else i % n for i, n, m in places)
        )

    return Array(full, dtype, element)


def known_sizes(value: ir.Value) -> Array | None:
    """The value, if it follows from the shapes of the model's inputs. No segment needs to be given it."""
    held = None if value.const_value is not None else held_terms(value)
    if held is None or not held.size or any(each is None for each in held.flat):
        formula, shape = from_sizes(value), known_shape(value) or ()
        return Array(shape, FLOAT32, lambda *at: typed(formula, (), FLOAT32)) if formula else None
    dtype = terms.computed_in(type_of(value))

    def element(*at: Term) -> Term:
        offset = ravel(at, held.shape)
        *others, result = (
            term(x.numerator, dtype) / x.denominator if isinstance(x, Ratio) else term(x, dtype)
            for x in held.flat
        )
        for place, other in enumerate(others):
            result = where(offset.equals(place), other, result)
        return result

    return Array(held.shape, dtype, element)


def shape_of(value: ir.Value) -> Dims:
    """As `dims`, for a value that may be a scalar or empty."""
    shape = known_shape(value)
    return shape if shape is not None and 0 in shape else dims(value, scalar=True)


def type_of(value: ir.Value) -> DType:
    if value.dtype is None or not isinstance(value.type, ir.TensorType):
        raise Unsupported(f"'{value.name}' is not known to be a tensor")
    if value.dtype.name not in _TYPES:
        raise Unsupported(f"'{value.name}' has type {value.dtype.name.lower()}")
    return value.dtype.numpy()


def _is_given(value: ir.Value) -> bool:
    """Whether it is computed, through integers alone, from an input of the model."""
    seen, pending = {value}, [value]
    while pending:
        if (node := (value := pending.pop()).producer()) is None and value.const_value is None:
            return True
        sources = {x for x in (traits.data_inputs(node) if node else ()) if x.dtype and x.dtype.is_integer()}
        pending += sources - seen
        seen |= sources
    return False


class Indexer:
    """Adds the `Indexed` layers of one node."""

    def __init__(self, builder: ProgramBuilder, node: ir.Node) -> None:
        self.builder, self.node = builder, node
        self._operands: dict[ir.Value, Held] = {}
        self._layers: list[Indexed] = []
        self._unchecked: tuple[tuple[str, Dims], ...] = ()

    def input(self, index: int) -> Array:
        return self.array(operand(self.node, index))

    def optional(self, index: int) -> Array | None:
        value = optional_operand(self.node, index)
        return None if value is None else self.array(value)

    def inputs(self) -> list[Array]:
        return [self.array(value) for value in self.node.inputs if value is not None]

    def array(self, value: ir.Value) -> Array:
        dtype = type_of(value)
        if (tensor := value.const_value) is not None:
            if tensor.size >= MAX_ELEMENTS:
                raise Unsupported(f"a constant of {tensor.size:,} elements")
            return table(tensor.numpy())
        if sizes := known_sizes(value):
            return sizes
        if 0 in (shape := shape_of(value)):
            return table(np.zeros(0, dtype), shape)
        if value in self.builder.repeated:
            return table(self.builder.repeated[value].astype(dtype, copy=False), shape)
        view, dtype = self.builder.view(value), terms.computed_in(dtype)
        self._operands[value] = Held(str(value.name), view.tensor, view.order)
        return Array(
            shape, dtype, lambda *at: Read(dtype, view.tensor, permute(at, view.order) or (term(0),))
        )

    def output(self, element: Element, index: int = 0, order: Order | None = None) -> None:
        """Write one of the node's outputs, unless it is an optional one that nothing reads.

        By default a float keeps the axis order of an input of its rank. Any other type is in ONNX's order,
        since a `Copy` would round it to float32.
        """
        if index >= len(self.node.outputs) or (
            len(self.node.outputs) > 1 and not is_needed(self.node.outputs[index])
        ):
            return
        value = self.node.outputs[index]
        shape, dtype = shape_of(value), type_of(value)
        if 0 in shape:
            raise Unsupported(f"'{value.name}' is empty")
        alike = (
            x.order for x in self._operands.values() if len(x.order) == len(shape) and x.order[:1] == (0,)
        )
        order = order or next(alike, None) or natural(len(shape))
        order = order if terms.computed_in(dtype) == FLOAT32 else natural(len(shape))
        name = self.builder.write(value, order)
        self._add(name, shape, order, dtype, element, Held(str(value.name), name, order))

    def stored(self, shape: Sequence[Dim], element: Element) -> Array:
        """Values that are computed once, by a layer of their own, for the node's later layers to read."""
        if product(map(per_sample, shape)) >= MAX_ELEMENTS // 16:
            raise Unsupported("a step that is too large")
        axes = tuple(Position(INT32, size) for size in shape)
        dtype = term(element(*axes)).dtype
        name = self.builder.scratch(self.node, shape or (1,), dtype)
        self._add(name, tuple(shape), natural(len(shape)), dtype, element, None)
        return Array(tuple(shape), dtype, lambda *at: Read(dtype, name, at or (term(0),)))

    def reduced(self, combiner: Combiner, x: Array, axes: Collection[int]) -> Array:
        """`x` combined along these axes, which keep a size of 1. Long runs are first cut into chunks."""
        axes = sorted(axes)
        sizes, kept = permute(x.shape, axes), tuple(1 if a in axes else n for a, n in enumerate(x.shape))
        length, nothing = product(sizes), terms.identity_of(combiner, x.dtype)

        def along(at: Sequence[Term], steps: Sequence[Term]) -> Term:
            moved = dict(zip(axes, steps, strict=True))
            return x[[moved.get(axis, place) for axis, place in enumerate(at)]]

        if length == 0:
            return Array(kept, x.dtype, lambda *at: nothing)
        if usual(length) <= 4 * CHUNK or per_sample(product(kept)) >= 2**16:
            return Array(
                kept, x.dtype, lambda *at: terms.fold(combiner, sizes, lambda *steps: along(at, steps))
            )
        chunks = ceil_divide(length, CHUNK)

        def chunk(*at: Term) -> Term:
            def element(step: Term) -> Term:
                offset = step * chunks + at[-1]  # so that neighbouring threads read neighbouring elements
                return where(offset < length, along(at[:-1], unravel(offset, sizes)), nothing)

            return terms.fold(combiner, [CHUNK], element)

        rest = self.reduced(combiner, self.stored((*kept, chunks), chunk), [len(kept)])
        return Array(kept, x.dtype, lambda *at: rest[(*at, 0)])

    def check_indices(self, sizes: Dims) -> None:
        """If the node's second input comes from the caller's integers, let a bad one show in the outputs."""
        value = operand(self.node, 1)
        if (
            value in self._operands
            and _is_given(value)
            and bound(value) >= min(bounds(size)[0] for size in sizes)
        ):
            self._unchecked = ((self._operands[value].tensor, sizes),)

    def finish(self) -> None:
        """Add the layers. Each output's names all the operands, from which ONNX Runtime computes it."""
        for layer in self._layers:
            whole = replace(layer, operands=tuple(self._operands.values()), unchecked=self._unchecked)
            self.builder.add(whole if layer.result else layer)

    def _add(
        self, name: str, shape: Dims, order: Order, dtype: DType, element: Element, result: Held | None
    ) -> None:
        axes = tuple(Position(INT32, size) for size in shape)
        body = term(element(*axes))
        body = body if body.dtype == terms.computed_in(dtype) else body.to(dtype)
        if per_sample(product(shape) * terms.loop_steps(body)) > _MOST_STEPS:
            raise Unsupported("more work than a general kernel does quickly")
        held = permute(axes, order) or (Position(INT32, 1),)
        self._layers.append(
            Indexed(nodes=(str(self.node.name),), output=name, axes=held, body=body, result=result)
        )
