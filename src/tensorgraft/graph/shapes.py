"""The shapes of ONNX values in terms of `Dim`, and the sizes that shape arithmetic holds."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.shapes.dim import Dim, Dims, Expr
from tensorgraft.shapes.guards import simplified

_SIZES, _RANGE, _TRIANGLE = "tensorgraft.sizes", "tensorgraft.range", "tensorgraft.triangle"


class FreeDim(ir.SymbolicDim):
    """A dimension that is a known expression of the inputs' free sizes. ONNX sees only its text."""

    __slots__ = ("expression",)

    def __init__(self, expression: Expr) -> None:
        super().__init__(str(expression))
        self.expression = expression


def to_shape(dims: Iterable[Dim | ir.SymbolicDim | str | None]) -> ir.Shape:
    settled = (simplified(dim) if isinstance(dim, Expr) else dim for dim in dims)
    return ir.Shape([FreeDim(dim) if isinstance(dim, Expr) else dim for dim in settled])


def partial_shape(value: ir.Value | None) -> list[Dim | None] | None:
    """The value's sizes, with None for any that is unknown. None if its rank is."""
    if value is None or value.shape is None:
        return None
    return [
        dim if isinstance(dim, int) else dim.expression if isinstance(dim, FreeDim) else None
        for dim in value.shape
    ]


def known_shape(value: ir.Value | None) -> Dims | None:
    """The value's shape, if every size follows from those of the model's inputs."""
    dims = partial_shape(value)
    return None if dims is None or None in dims else tuple(dim for dim in dims if dim is not None)


def resimplify(value: ir.Value) -> None:
    """Bring the value's sizes into the form that the latest guards give them."""
    if value.shape is not None and any(isinstance(dim, FreeDim) for dim in value.shape):
        value.shape = to_shape(dim.expression if isinstance(dim, FreeDim) else dim for dim in value.shape)


def held_sizes(value: ir.Value | None) -> NDArray[Any] | None:
    """What a small tensor that is computed from shapes holds: an array of `arithmetic.Term`."""
    sizes: NDArray[Any] | None = None if value is None else value.meta.get(_SIZES)
    return sizes


def hold_sizes(value: ir.Value, sizes: NDArray[Any] | None) -> None:
    value.meta[_SIZES] = sizes


def value_range(value: ir.Value) -> tuple[Dim, Dim] | None:
    """The least and the greatest element of a tensor of positions, where a pass has worked them out."""
    ends: tuple[Dim, Dim] | None = value.meta.get(_RANGE)
    return ends


def set_value_range(value: ir.Value, ends: tuple[Dim, Dim]) -> None:
    value.meta[_RANGE] = ends


def triangle(value: ir.Value) -> bool | None:
    """For a square of truth values that changes just above its diagonal, the value on and below that."""
    below: bool | None = value.meta.get(_TRIANGLE)
    return below


def set_triangle(value: ir.Value, below: bool) -> None:
    value.meta[_TRIANGLE] = below
