"""A program being written, and the axis order in which it holds each ONNX value.

An order lists the value's axes as the tensor has them: `tensor = value.transpose(order)`. A value stays in
the order it was made in, so a Transpose is free and a Copy appears only when a reader needs another order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.layers.expression import Constant, compact
from tensorgraft.layers.layer import Copy, Layer
from tensorgraft.layers.operators.table import Unsupported, dims, dtype, is_batched, is_constant
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import UINT8, Origin, Tensor

T = TypeVar("T")
Order = tuple[int, ...]


def natural(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int, channel_axis: int = 1) -> Order:
    return (*(axis for axis in range(rank) if axis != channel_axis), channel_axis)


def permute(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


@dataclass(frozen=True)
class View:
    tensor: str
    order: Order

    def moves(self, order: Order) -> Order:
        """The permutation of the tensor that puts the value in this order."""
        return tuple(self.order.index(axis) for axis in order)


class Draft:
    def __init__(self, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value]) -> None:
        self.batched = any(map(is_batched, inputs))
        self._layers: list[Layer] = []
        self._tensors: dict[str, Tensor] = {}
        self._views: dict[ir.Value, View] = {}
        self._copies: dict[tuple[str, Order, tuple[int, ...]], str] = {}
        self._names = {value.name for node in nodes for value in (*node.inputs, *node.outputs) if value}
        self._pixels = {value for value in inputs if value.dtype == ir.DataType.UINT8}
        self._inputs = tuple(self.write(value, natural(len(dims(value)))) for value in inputs)

    def add(self, layer: Layer) -> None:
        self._layers.append(layer)

    def view(self, value: ir.Value) -> View:
        """Where the value was made."""
        if is_constant(value):
            raise Unsupported(f"'{value.name}' is a constant where an activation is expected")
        return self._views[value]

    def write(self, value: ir.Value, order: Order) -> str:
        """A new tensor to hold the value in this order."""
        self._check(value, order)
        name = self._declare(value, order)
        self._views[value] = View(name, order)
        return name

    def alias(self, value: ir.Value, source: ir.Value, permutation: Order) -> None:
        """Hold `value = source.transpose(permutation)` in the tensor of `source`."""
        view = self.view(source)
        order = tuple(permutation.index(axis) for axis in view.order)
        self._check(value, order)
        self._views[value] = View(view.tensor, order)

    def read(self, value: ir.Value, order: Order) -> str:
        """A tensor that holds the value in this order, copied once if there is none.

        An order of higher rank gives the value leading axes of size 1, as broadcasting does.
        """
        view = self.view(value)
        if order == view.order:
            return view.tensor
        self._check(value, order)
        added = len(order) - len(view.order)
        moves = view.moves(tuple(axis - added for axis in order if axis >= added))
        key = (view.tensor, moves, _shape(value, order))
        if key not in self._copies:
            self._copies[key] = self._declare(value, order)
            self.copy((), view.tensor, moves, self._copies[key])
        return self._copies[key]

    def orders(self, value: ir.Value) -> list[Order]:
        """The orders in which the value can be read with no new copy."""
        view = self.view(value)
        copies = [(moves, shape) for source, moves, shape in self._copies if source == view.tensor]
        return [view.order, *(permute(view.order, m) for m, shape in copies if len(shape) == len(m))]

    def copy(self, nodes: tuple[str, ...], source: str, moves: Order, output: str) -> None:
        shape = self._tensors[source].shape
        moved = [axis for axis in moves if shape[axis] > 1]
        order = natural(len(shape)) if moved == sorted(moved) else moves
        self.add(Copy(nodes=nodes, input=source, output=output, order=order))

    def broadcast(self, array: NDArray[Any], order: Order) -> Constant:
        """A constant operand of a value that is held in this order."""
        array = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
        if self.batched and len(array) > 1:
            raise Unsupported("a constant that varies along the free batch")
        return compact(array.transpose(order))

    def finish(self, outputs: Sequence[ir.Value]) -> Program:
        for value in outputs:
            order = natural(len(dims(value)))
            source = self.read(value, order)
            if source != value.name:
                self.copy((), source, order, self._declare(value, order))
        names = tuple(str(value.name) for value in outputs)
        return Program(self._tensors, tuple(self._layers), self._inputs, names, self.batched)

    def _check(self, value: ir.Value, order: Order) -> None:
        dims(value)
        if is_batched(value) != self.batched:
            raise Unsupported(f"'{value.name}' does not follow the free batch, and another value does")
        if self.batched and (order[0] != 0 or len(order) != len(dims(value))):
            raise Unsupported("it mixes values along the free batch")

    def _declare(self, value: ir.Value, order: Order) -> str:
        name, rank = str(value.name), len(dims(value))
        origin = Origin(name, order[-1] - (len(order) - rank))
        if order != natural(rank):
            name += "@" + "".join(map(str, order))
            while name in self._names:
                name += "'"
            self._names.add(name)
        # uint8 can come in, for a Cast to read. No layer writes it, so other readers are refused.
        held = UINT8 if value in self._pixels and name == value.name else dtype(value)
        self._tensors[name] = Tensor(_shape(value, order), held, origin)
        return name


def _shape(value: ir.Value, order: Order) -> tuple[int, ...]:
    shape = dims(value)
    return permute((1,) * (len(order) - len(shape)) + shape, order)
