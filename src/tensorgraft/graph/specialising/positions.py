"""Integer tensors that are affine in their coordinates, as `arange` and sums of its results are."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph import traits
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.nodes import constant, operand, standard_op
from tensorgraft.graph.shape_rules import slice_of
from tensorgraft.graph.shapes import known_shape, set_value_range
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import Dim, Dims, is_free, maximum, minimum

_INTEGERS = ir.DataType.INT32, ir.DataType.INT64
_LARGEST = 1 << 20


@dataclass(frozen=True)
class Positions:
    """The element at coordinates `c` is `offset + sum(steps * c) + table[c]`."""

    shape: Dims
    offset: Dim
    steps: Dims
    table: NDArray[np.int64] | None = None  # what is not affine; it has size 1 along every free axis

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Positions":
        first = int(array.flat[0])
        units = np.eye(array.ndim, dtype=np.intp)
        steps = [
            int(array[tuple(unit)]) - first if n > 1 else 0
            for unit, n in zip(units, array.shape, strict=True)
        ]
        rest = array - first - sum(map(np.multiply, steps, np.indices(array.shape, sparse=True)))
        if rest.any():
            return cls(array.shape, 0, (0,) * array.ndim, array.astype(np.int64))
        return cls(array.shape, first, tuple(steps))

    @property
    def is_uniform(self) -> bool:
        return self.table is None and not any(self.steps)

    @property
    def ends(self) -> tuple[Dim, Dim]:
        """The least and the greatest element, or bounds on them if there is a table."""
        reaches = [step * (size - 1) for step, size in zip(self.steps, self.shape, strict=True)]
        low, high = (0, 0) if self.table is None else (int(self.table.min()), int(self.table.max()))
        return (
            sum((minimum(reach, 0) for reach in reaches), self.offset + low),
            sum((maximum(reach, 0) for reach in reaches), self.offset + high),
        )

    def broadcast(self, shape: Dims) -> "Positions":
        added = len(shape) - len(self.shape)
        steps = (0,) * added + tuple(0 if n == 1 else s for s, n in zip(self.steps, self.shape, strict=True))
        return Positions(
            shape, self.offset, steps, None if self.table is None else self.table[(None,) * added]
        )

    def plus(self, other: "Positions") -> "Positions":
        tables = [table for table in (self.table, other.table) if table is not None]
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        return Positions(
            self.shape,
            self.offset + other.offset,
            steps,
            functools.reduce(np.add, tables) if tables else None,
        )

    def times(self, factor: Dim) -> "Positions | None":
        if self.table is not None and not isinstance(factor, int):
            return None
        table = None if self.table is None else self.table * int(factor)
        return Positions(self.shape, self.offset * factor, tuple(s * factor for s in self.steps), table)

    def reshaped(self, shape: Dims) -> "Positions | None":
        """None unless only axes of size 1 come and go."""
        old = [axis for axis, size in enumerate(self.shape) if size != 1]
        if self.is_uniform:
            return Positions(shape, self.offset, (0,) * len(shape))
        if [self.shape[axis] for axis in old] != [size for size in shape if size != 1]:
            return None
        order = iter(old)
        axes = [None if size == 1 else next(order) for size in shape]
        table = self.table
        if table is not None:
            table = table.reshape([1 if axis is None else table.shape[axis] for axis in axes])
        return Positions(shape, self.offset, tuple(0 if a is None else self.steps[a] for a in axes), table)


class PositionAnalysis:
    """Follows such tensors, as nodes are shown to it in running order."""

    def __init__(self) -> None:
        self._found: dict[ir.Value | None, Positions] = {}

    def __call__(self, value: ir.Value | None) -> Positions | None:
        if value is None or value.dtype not in _INTEGERS or value in self._found:
            return self._found.get(value)
        if (array := constant(value)) is not None:
            return Positions.of(array) if 0 < array.size <= _LARGEST else None
        sizes, shape = sizes_in(value), known_shape(value)
        return (
            Positions(shape, sizes[0], (0,) * len(shape))
            if shape is not None and sizes and len(sizes) == 1
            else None
        )

    def follow(self, node: ir.Node) -> None:
        output = node.outputs[0]
        if output.dtype not in _INTEGERS or (shape := known_shape(output)) is None or 0 in shape:
            return
        if math.prod(size for size in shape if isinstance(size, int)) <= _LARGEST and (
            found := self._result(node, shape)
        ):
            self._found[output] = found
            if is_free(*shape, found.offset):
                set_value_range(output, found.ends)

    def _result(self, node: ir.Node, shape: Dims) -> Positions | None:
        op = standard_op(node)
        if op == "Range":
            start, step = sizes_in(node.inputs[0]), sizes_in(node.inputs[2])
            return Positions(shape, start[0], (step[0],)) if start and step else None
        if op == "ConstantOfShape":
            return Positions(
                shape, int(node.attributes["value"].as_tensor().numpy().item()), (0,) * len(shape)
            )
        if (first := self(operand(node, 0))) is None:
            return None
        if traits.has(node, Trait.RESHAPES):
            return first.reshaped(shape)
        if op in ("Cast", "Expand") or (
            op == "Tile" and all(a in (1, b) for a, b in zip(first.shape, shape, strict=True))
        ):
            return first.broadcast(shape)
        if op == "Neg":
            return first.times(-1)
        if op == "Slice":
            return _sliced(node, first, shape)
        if op not in ("Add", "Sub", "Mul") or (second := self(node.inputs[1])) is None:
            return None
        first, second = first.broadcast(shape), second.broadcast(shape)
        if op == "Mul":
            factor, other = (first, second) if first.is_uniform else (second, first)
            return other.times(factor.offset) if factor.is_uniform else None
        term = second.times(1 if op == "Add" else -1)
        return term and first.plus(term)


def _sliced(node: ir.Node, whole: Positions, shape: Dims) -> Positions | None:
    starts, ends, axes, steps = (sizes_in(operand(node, index)) for index in range(1, 5))
    if whole.table is not None or not starts or not ends or any(step != 1 for step in steps or ()):
        return None
    offset = whole.offset
    for start, end, axis in zip(starts, ends, axes or range(len(starts)), strict=False):
        if (taken := slice_of(node, start, end, 1, whole.shape[axis])) is None:
            return None
        offset = offset + taken[0] * whole.steps[axis]
    return replace(whole, shape=shape, offset=offset)
