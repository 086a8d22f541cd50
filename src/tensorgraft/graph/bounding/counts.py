"""The sizes that depend on the data, and the nodes that work with them.

Each is a symbol whose usual value is its upper bound, and whose real value is a tensor of one int64. A value
with such a size in its shape is *padded*: it is computed at the usual sizes, with its real elements first
along each axis and anything after them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.custom.definition import CustomOp
from tensorgraft.graph.editor import Editor, Operand
from tensorgraft.graph.names import same_values
from tensorgraft.graph.shapes import known_shape, partial_shape, to_shape
from tensorgraft.graph.size_nodes import SizeNodes
from tensorgraft.shapes.dim import Atom, Dim, Dims, Expr, Scope, Symbol, usual

CROP = "tensorgraft.crop"  # in the `meta` of a Slice node that takes the real elements of a padded value


class NeedsRealSize(Exception):
    """The node cannot run on padded values."""


def require(condition: object) -> None:
    if not condition:
        raise NeedsRealSize


def shape_of(value: ir.Value | None) -> Dims:
    if (shape := known_shape(value)) is None:
        raise NeedsRealSize
    return shape


def padded_axes(value: ir.Value | None) -> list[int]:
    return (
        [] if value is None else [axis for axis, size in enumerate(shape_of(value)) if isinstance(size, Expr)]
    )


def int64(*numbers: int) -> NDArray[np.int64]:
    return np.array(numbers, np.int64)


class Counts(SizeNodes):
    """New nodes go before `node`, or to the graph's start. The graph is to be sorted afterwards."""

    node: ir.Node

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self.editor, self.scope = editor, Scope(guarding=False)
        self.places: set[ir.Value] = set()  # indices that are in range and not negative, in the padding too
        self.zeroed: set[ir.Value] = set()  # values whose padding has been computed from zeros alone
        self._values: dict[Symbol, ir.Value] = {}
        self._masks: dict[tuple[Expr, int], ir.Value] = {}
        self._crops: dict[ir.Value, ir.Value] = {}

    def new(self, count: ir.Value, bound: int) -> Expr:
        """A size that this tensor holds."""
        size = self.scope.symbol(f"count#{len(self._values)}", low=0, high=bound, usual=bound)
        self._values[self.scope.symbols[-1]] = count
        return size

    def owns(self, size: object) -> bool:
        return isinstance(size, Expr) and size.scope is self.scope

    def is_padded(self, value: ir.Value | None) -> bool:
        return any(map(self.owns, partial_shape(value) or ()))

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.editor.insert(self.node, op, *inputs, **attributes)

    def add_custom(self, operator: CustomOp, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """A padded result, and its counts."""
        node = self.add(operator.name, *inputs, **attributes).producer()
        assert node is not None
        node.domain = operator.domain
        node.resize_outputs(2)
        node.outputs[1].name = self.editor.names.fresh(f"{node.name}/count")
        return node.outputs

    def give(self, result: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """Make `node` pass on this result in place of its own."""
        self.editor.rewrite(self.node, "Identity", result)
        self.node.outputs[0].shape = to_shape(shape)
        return self.node.outputs[0]

    def exists(self, size: Expr, later_axes: int = 0) -> ir.Value:
        """Whether each place along an axis of this size is real."""
        if (size, later_axes) not in self._masks:
            places = np.arange(usual(size), dtype=np.int64).reshape(-1, *[1] * later_axes)
            self._masks[size, later_axes] = self.add("Less", places, self.vector([size]))
        return self._masks[size, later_axes]

    def filled(self, value: ir.Value, fill: Any, axes: Sequence[int] | None = None) -> ir.Value:
        """The value with this number, or tensor, in its padding."""
        shape, result = shape_of(value), value
        assert value.dtype is not None
        boolean = value.dtype == ir.DataType.BOOL
        require(not boolean or (not isinstance(fill, ir.Value) and not fill))
        other = fill if isinstance(fill, ir.Value) else np.array(fill, value.dtype.numpy())
        for axis in padded_axes(value) if axes is None else axes:
            if isinstance(size := shape[axis], Expr):
                mask = self.exists(size, len(shape) - 1 - axis % len(shape))
                result = self.add("And", mask, result) if boolean else self.add("Where", mask, result, other)
                result.type, result.shape = value.type, value.shape
                same_values(result, value)
        return result

    def cropped(self, value: ir.Value) -> ir.Value:
        """The real elements of a padded value."""
        if value not in self._crops:
            shape, axes = shape_of(value), padded_axes(value)
            ends = self.vector([shape[axis] for axis in axes])
            self._crops[value] = result = self.add(
                "Slice", value, int64(*[0] * len(axes)), ends, int64(*axes)
            )
            result.type = value.type
            result.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
            producer = result.producer()
            assert producer is not None
            producer.meta[CROP] = True
        return self._crops[value]

    def _atom(self, atom: Atom) -> ir.Value:
        return self._values[atom] if isinstance(atom, Symbol) else super()._atom(atom)
