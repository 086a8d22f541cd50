"""A program being written, and the axis order in which it holds each ONNX value.

An order lists the value's axes as the tensor has them: `tensor = value.transpose(order)`. A value stays in
the order it was made in, so a Transpose is free and a Copy appears only when a reader needs another order.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.names import source_of
from tensorgraft.graph.shapes import to_shape
from tensorgraft.ir.expression import Constant, Expression, Load, compact
from tensorgraft.ir.layer import Composite, Copy, Layer, Pointwise
from tensorgraft.ir.operators.table import Unsupported, constant_array, dims, is_constant
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Origin, Tensor, unused_name
from tensorgraft.shapes.dim import Dim, Dims, per_sample, product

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


class ProgramBuilder:
    def __init__(self, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value]) -> None:
        self.nodes = set(nodes)  # those that a pattern may take as its pieces
        self.repeated: dict[ir.Value, NDArray[Any]] = {}  # the constants that these values broadcast
        self.expanded: dict[ir.Value, ir.Value] = {}  # the smaller values that these broadcast
        self.masks: dict[object, str] = {}  # the tensors that hold attention masks, by what they hold
        self.triangles: dict[str, bool] = {}  # of those, which are true where key <= query, or just elsewhere
        self.reshaped_from: dict[ir.Value, ir.Value] = {}  # the same elements, in an earlier shape
        self._steps: set[ir.Value] = set()
        self._layers: list[Layer] = []
        self._tensors: dict[str, Tensor] = {}
        self._views: dict[ir.Value, View] = {}
        self._copies: dict[tuple[str, Order, Dims], str] = {}
        self._names = {value.name for node in nodes for value in (*node.inputs, *node.outputs) if value}
        self._inputs = tuple(self.write(value, natural(len(dims(value, scalar=True)))) for value in inputs)
        self._scalars = {str(value.name) for value in inputs if not dims(value, scalar=True)}

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Forget what was added within, if that ends in a refusal."""
        records: list[dict[Any, Any]] = [
            self._tensors, self._views, self._copies, self.repeated, self.expanded, self.masks,
            self.reshaped_from,
        ]  # fmt: skip
        layers, counts = len(self._layers), list(map(len, records))
        try:
            yield
        except Unsupported:
            del self._layers[layers:]
            for record, count in zip(records, counts, strict=True):
                while len(record) > count:
                    record.popitem()
            raise

    def add(self, layer: Layer) -> None:
        self._layers.append(layer)

    def pointwise(self, node: ir.Node, output: ir.Value, order: Order, epilogue: Expression) -> None:
        self.add(Pointwise(nodes=(str(node.name),), output=self.write(output, order), epilogue=epilogue))

    def fill(self, node: ir.Node, output: ir.Value, array: NDArray[Any]) -> None:
        """Write a value that repeats a constant. Most readers take the constant instead."""
        order = natural(len(dims(output)))
        self.pointwise(node, output, order, self.broadcast(array, order))
        self.repeated[output] = array.reshape((1,) * (len(order) - array.ndim) + array.shape)

    def filled(self, node: ir.Node, constant: ir.Value) -> ir.Value:
        """A constant as an activation."""
        array = constant_array(constant, "an operand")
        self.fill(node, value := self.step(constant, array.shape or (1,)), array)
        return value

    def step(self, like: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """A value of the same type that the model lacks, for a node that takes several steps."""
        value = ir.Value(name=self._fresh(str(like.name)), type=like.type, shape=to_shape(shape))
        self._steps.add(value)
        return value

    def scratch(self, node: ir.Node, shape: Sequence[Dim], dtype: np.dtype[Any] = FLOAT32) -> str:
        """A tensor for numbers that a node needs on the way to its output."""
        name = self._fresh(str(node.outputs[0].name))
        self._tensors[name] = Tensor(tuple(shape), dtype, None)
        return name

    @contextmanager
    def composite(self, node: ir.Node, source: str, order: Order) -> Iterator[None]:
        """Wrap the layers added within, which lead from `source` to the node's output."""
        start = len(self._layers)
        yield
        layers, output = tuple(self._layers[start:]), self._layers[-1].output
        tensors = {layer.output: self._tensors.pop(layer.output) for layer in layers}
        self._tensors[output] = tensors[output]
        steps = Program({source: self._tensors[source], **tensors}, layers, (source,), (output,))
        value = str(node.outputs[0].name)
        self._layers[start:] = [
            Composite(
                nodes=(str(node.name),), input=source, output=output, steps=steps, value=value, order=order
            )
        ]

    def shape(self, tensor: str) -> Dims:
        return self._tensors[tensor].shape

    def holds(self, value: ir.Value) -> bool:
        return value in self._views

    def view(self, value: ir.Value) -> View:
        """Where the value was made."""
        if is_constant(value):
            raise Unsupported(f"'{value.name}' is a constant where an activation is expected")
        return self._views[value]

    def write(self, value: ir.Value, order: Order) -> str:
        """A new tensor to hold the value in this order."""
        name = self._declare(value, order)
        self._views[value] = View(name, order)
        return name

    def alias(self, value: ir.Value, source: ir.Value, permutation: Order) -> None:
        """Hold `value = source.transpose(permutation)` in the tensor of `source`."""
        view = self.view(source)
        order = tuple(permutation.index(axis) for axis in view.order)
        dims(value)
        self._views[value] = View(view.tensor, order)

    def read(self, value: ir.Value, order: Order) -> str:
        """A tensor that holds the value in this order, copied once if there is none.

        An order of higher rank gives the value leading axes of size 1, as broadcasting does.
        """
        view = self.view(value)
        if order == view.order:
            return view.tensor
        added = len(order) - len(view.order)
        moves = view.moves(tuple(axis - added for axis in order if axis >= added)) or (0,)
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

    def cheapest_order(self, values: Sequence[ir.Value], rank: int) -> Order:
        """The order that copies the fewest elements. On a tie, one that an earlier layer asked for wins."""
        values = [self.expanded.get(value, value) for value in values]
        held = {
            value: self.orders(value)
            for value in values
            if not is_constant(value) and dims(value, scalar=True)
        }
        held = {value: orders for value, orders in held.items() if value not in self.repeated} or held
        if not held:
            return natural(rank)

        def cost(order: Order) -> tuple[int, bool]:
            return sum(per_sample(product(dims(v))) for v in held if order not in held[v]), order == natural(
                rank
            )

        # Channels must run along an axis that every operand has, or its tensor would have no origin.
        added = rank - min(len(dims(value)) for value in held)
        usable = [order for orders in held.values() for order in orders if len(order) == rank]
        return min([*(order for order in usable if order[-1] >= added), natural(rank)], key=cost)

    def leaf(self, value: ir.Value, order: Order) -> Expression:
        """An operand of a value that is held in this order."""
        if is_constant(value):
            return self.broadcast(constant_array(value, "an operand"), order)
        if value in self.repeated:
            return self.broadcast(self.repeated[value], order)
        return Load(self.read(self.expanded.get(value, value), order))

    def copy(self, nodes: tuple[str, ...], source: str, moves: Order, output: str) -> None:
        shape = self._tensors[source].shape
        moved = [axis for axis in moves if shape[axis] != 1]
        order = natural(len(shape)) if moved == sorted(moved) else moves
        self.add(Copy(nodes=nodes, input=source, output=output, order=order))

    def broadcast(self, array: NDArray[Any], order: Order) -> Constant:
        """A constant operand of a value that is held in this order."""
        array = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
        return compact(array.transpose(order))

    def finish(self, outputs: Sequence[ir.Value]) -> Program:
        for value in outputs:
            order = natural(len(dims(value, scalar=True)))
            source = self.read(value, order)
            if source != value.name:
                self.copy((), source, order, self._declare(value, order))
        names = tuple(str(value.name) for value in outputs)
        scalars = self._scalars | {str(value.name) for value in outputs if not dims(value, scalar=True)}
        return Program(self._tensors, tuple(self._layers), self._inputs, names, scalars=frozenset(scalars))

    def _declare(self, value: ir.Value, order: Order) -> str:
        name, rank = str(value.name), len(dims(value, scalar=True))
        axis = order[-1] - (len(order) - rank) if order else -1
        origin = None if value in self._steps or axis < 0 else Origin(*source_of(value, axis))
        if order != natural(rank):
            name = self._fresh(f"{name}@{''.join(map(str, order))}")
        assert value.dtype is not None
        self._tensors[name] = Tensor(_shape(value, order), value.dtype.numpy(), origin)
        return name

    def _fresh(self, name: str) -> str:
        name = unused_name(name, self._names)
        self._names.add(name)
        return name


def _shape(value: ir.Value, order: Order) -> Dims:
    shape = dims(value, scalar=True)
    return permute((1,) * (len(order) - len(shape)) + shape, order) or (1,)
