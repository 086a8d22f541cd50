"""Operators that pick, repeat or pad elements by places that follow from the shapes, axis by axis."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.shape_rules import slice_of
from tensorgraft.ir import tables
from tensorgraft.ir.axes import AxisMap, Computed, Strided, Taps
from tensorgraft.ir.expression import RESULT, Expression, apply, count
from tensorgraft.ir.layer import Resample
from tensorgraft.ir.operators.movement import write_reshaped
from tensorgraft.ir.operators.program_builder import ProgramBuilder, permute
from tensorgraft.ir.operators.table import (
    Unsupported,
    axis_of,
    constant_array,
    dims,
    integers,
    is_constant,
    lowers,
    operand,
    optional_operand,
    sizes,
)
from tensorgraft.shapes.dim import Dim, Dims, at_most, fixed, is_free, upper
from tensorgraft.shapes.guards import assume_at_most, limit, simplified

# By axis: its map, or a table of where in the source each element is, with -1 for the fill.
Places = Mapping[int, NDArray[Any] | AxisMap | None]

_EXACT_PLACES = 2**23  # in float32
_LARGEST_TILING = 2**18  # elements to which a constant is repeated among the weights


@lowers("Split")
def split(builder: ProgramBuilder, node: ir.Node) -> None:
    """Sizes that follow from the inputs' shapes."""
    source, axis = operand(node, 0), axis_of(node, 0)
    start: Dim = 0
    for output in node.outputs:
        size = dims(output)[axis]
        select(builder, node, source, output, {axis: strided(start, 1, size, dims(source)[axis])})
        start += size


@lowers("Slice")
def slice_(builder: ProgramBuilder, node: ir.Node) -> None:
    """Bounds that follow from the inputs' shapes, and any constant steps."""
    source, output = operand(node, 0), node.outputs[0]
    shape, wanted = dims(source), dims(output)
    starts, ends = sizes(node, 1, "starts"), sizes(node, 2, "ends")
    axes, steps = integers(node, 3, "axes"), integers(node, 4, "steps")
    places: dict[int, AxisMap | None] = {}
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if (taken := slice_of(node, start, end, step, shape[axis])) is None:
            raise Unsupported("bounds that change their sign")
        places[axis % len(shape)] = strided(simplified(taken[0]), step, wanted[axis], shape[axis])
    if is_constant(source):
        if (table := _start_of(constant_array(source, "an operand"), places, wanted)) is not None:
            builder.fill(node, output, table)
            return
        source = builder.filled(node, source)
    select(builder, node, source, output, places)


def _start_of(table: NDArray[Any], places: Mapping[int, AxisMap | None], shape: Dims) -> NDArray[Any] | None:
    """As much of a constant as a slice can take, if each axis starts at a fixed place."""
    for axis, mapping in places.items():
        if isinstance(mapping, Strided):
            if is_free(mapping.first):
                return None
            mapping = Taps(
                np.arange(table.shape[axis], dtype=np.int32)[int(mapping.first) :: mapping.step][
                    : upper(shape[axis]), None
                ]
            )
        if isinstance(mapping, Taps):
            table = table.take(mapping.index[:, 0], axis)
    return table


@lowers("Pad")
def pad(builder: ProgramBuilder, node: ir.Node) -> None:
    """Every mode, with amounts that follow from the inputs' shapes and a constant fill."""
    source, given = operand(node, 0), optional_operand(node, 2)
    shape, amounts = dims(source), sizes(node, 1, "pads")
    mode: Any = node.attributes.get_string("mode", "constant")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"the mode '{mode}'")
    axes = integers(node, 3, "axes") or range(len(shape))
    places = {
        axis % len(shape): _padded(node, shape[axis], before, after, mode)
        for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True)
    }
    fill = 0.0 if given is None else float(constant_array(given, "fill").flat[0])
    select(builder, node, source, node.outputs[0], places, fill)


def _padded(node: ir.Node, size: Dim, before: Dim, after: Dim, mode: Any) -> NDArray[Any] | AxisMap | None:
    if isinstance(size, int) and isinstance(before, int) and isinstance(after, int):
        kept = np.arange(max(-before, 0), size - max(-after, 0))
        if not kept.size:
            raise Unsupported("negative padding that leaves nothing")
        return np.asarray(np.pad(kept + 1, (max(before, 0), max(after, 0)), mode) - 1)
    if at_most(before, 0) and at_most(after, 0):
        return strided(-before, 1, size + before + after, size)
    require_exact(node, size + before + after)
    place, last, reason = (
        apply("Sub", RESULT, count(before)),
        count(size - 1),
        f"Pad node '{node.name}' needs it",
    )
    if mode == "constant":
        return Computed(
            (apply("Where", apply("Less", last, place), -1, apply("Max", place, -1)),), fills=True
        )
    if not all(assume_at_most(0, amount, reason) for amount in (before, after)):
        raise Unsupported("negative padding of a free size")
    if mode == "edge":
        return Computed((apply("Min", apply("Max", place, 0), last),))
    if mode == "wrap":
        return _wrapped(place, size)
    if not all(assume_at_most(amount + 1, size, reason) for amount in (before, after)):
        raise Unsupported("more reflection than a free size has elements")
    return Computed((apply("Sub", last, apply("Abs", apply("Sub", last, apply("Abs", place)))),))


def _wrapped(place: Expression, size: Dim) -> Computed:
    turns = apply("Floor", apply("Div", place, count(size)))
    return Computed((apply("Sub", place, apply("Mul", turns, count(size))),))


def require_exact(node: ir.Node, size: Dim) -> None:
    """Places along an axis of this size are to be computed in float32."""
    if not limit(size, _EXACT_PLACES, f"{node.op_type} node '{node.name}' computes places along it"):
        raise Unsupported(f"an axis of more than {_EXACT_PLACES:,} elements")


def gather(builder: ProgramBuilder, node: ir.Node) -> None:
    source, output, axis = operand(node, 0), node.outputs[0], axis_of(node, 0)
    shape, indices = dims(source), constant_array(operand(node, 1), "indices")
    size = shape[axis]
    if not at_most(max(int(indices.max()) + 1, -int(indices.min())), size):
        raise Unsupported("indices that are out of range")
    flat = (
        output
        if indices.ndim == 1
        else builder.step(source, (*shape[:axis], indices.size, *shape[axis + 1 :]))
    )
    places: NDArray[Any] | AxisMap | None = indices.ravel()
    if indices.size == 1:
        places = strided(indices.item() + size * (indices.item() < 0), 1, 1, size)
    elif indices.min() < 0:
        places = indices.ravel() % fixed(size)
    select(builder, node, source, flat, {axis: places})
    if flat is not output:
        write_reshaped(builder, node, flat, output)


@lowers("Tile", "Expand")
def tile(builder: ProgramBuilder, node: ir.Node) -> None:
    """Counts that follow from the inputs' shapes."""
    source, output = operand(node, 0), node.outputs[0]
    unit = constant_array(source, "an operand") if is_constant(source) else None
    if node.op_type == "Expand" and (unit is not None or source in builder.repeated):
        builder.fill(node, output, builder.repeated[source] if unit is None else unit)
    elif unit is not None:  # a constant repeats along a free axis by itself
        whole = [
            size if isinstance(size, int) else own for size, own in zip(dims(output), unit.shape, strict=True)
        ]
        if math.prod(whole) > max(unit.size, _LARGEST_TILING):
            raise Unsupported("a constant that is better read in place")
        builder.fill(node, output, tables.fitted(unit, whole))
    else:
        repeat(builder, node, source, output)


def repeat(builder: ProgramBuilder, node: ir.Node, source: ir.Value, output: ir.Value) -> None:
    """Write `output` as the source over and over, along each axis where it is longer."""
    old, new = dims(source), dims(output)
    if len(old) < len(new):
        old = (1,) * (len(new) - len(old)) + old
        lower, source = source, builder.step(source, old)
        write_reshaped(builder, node, lower, source)
    places = {axis: _repeated(node, *pair) for axis, pair in enumerate(zip(old, new, strict=True))}
    select(builder, node, source, output, places)
    if all(small in (1, large) for small, large in zip(old, new, strict=True)):
        builder.expanded[output] = builder.expanded.get(source, source)


def _repeated(node: ir.Node, old: Dim, new: Dim) -> NDArray[Any] | AxisMap | None:
    if isinstance(old, int) and isinstance(new, int):
        return np.arange(new) % old
    if old in (1, new):
        return None if old == new else Strided(0, 0)
    require_exact(node, new)
    return _wrapped(RESULT, old)


def select(
    builder: ProgramBuilder,
    node: ir.Node,
    source: ir.Value,
    output: ir.Value,
    places: Places,
    fill: float = 0.0,
) -> None:
    shape = dims(source)
    given = (places.get(axis) for axis in range(len(shape)))
    axes = [
        picking(x, size) if isinstance(x, np.ndarray) else x for x, size in zip(given, shape, strict=True)
    ]
    if len(dims(output)) != len(shape) or any(
        new != (old if taps is None else len(taps.index) if isinstance(taps, Taps) else new)
        for taps, old, new in zip(axes, shape, dims(output), strict=True)
    ):
        raise Unsupported("an output shape that does not follow from its inputs")
    order = builder.cheapest_order([source], len(shape))
    nodes, read, written = (str(node.name),), builder.read(source, order), builder.write(output, order)
    if any(axes):
        builder.add(Resample(nodes=nodes, input=read, output=written, axes=permute(axes, order), fill=fill))
    else:
        builder.copy(nodes, read, tuple(sorted(order)), written)


def strided(first: Dim, step: int, length: Dim, size: Dim) -> AxisMap | None:
    """The map that takes `length` evenly spaced elements of an axis; None if that is the axis as it is."""
    if isinstance(first, int) and isinstance(length, int):
        return picking(first + step * np.arange(length), size)
    return None if (first, step, length) == (0, 1, size) else Strided(first, step)


def picking(places: NDArray[Any], size: Dim) -> Taps | None:
    """The taps that take these places of an axis; None if that is the axis as it is."""
    whole = len(places) == size and np.array_equal(places, np.arange(len(places)))
    return None if whole else Taps(places.astype(np.int32)[:, None])
