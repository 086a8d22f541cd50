"""Operators that pick, repeat or pad elements by constant places: one index table for each axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.ir.layer import Resample, Taps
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
)

Places = Mapping[int, NDArray[Any]]  # by axis: where in the source each element is, or -1 for the fill


@lowers("Split")
def split(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant sizes; not along a free batch."""
    axis, start = axis_of(node, 0), 0
    builder.keep_batch([axis])
    for output in node.outputs:
        size = dims(output)[axis]
        select(builder, node, operand(node, 0), output, {axis: start + np.arange(size)})
        start += size


@lowers("Slice")
def slice_(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant bounds, and any steps; not along a free batch."""
    source = operand(node, 0)
    shape = dims(source)
    starts, ends, axes, steps = (
        integers(node, index, role) for index, role in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    places = {}
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if (start, step) != (0, 1):
            builder.keep_batch([axis % len(shape)])
        # Going backwards from before the start, ONNX takes the first element and Python none.
        places[axis % len(shape)] = np.arange(shape[axis])[max(start, -shape[axis]) : end : step]
    select(builder, node, source, node.outputs[0], places)


@lowers("Pad")
def pad(builder: ProgramBuilder, node: ir.Node) -> None:
    """Every mode, with constant amounts and a constant fill."""
    source, given = operand(node, 0), optional_operand(node, 2)
    shape, amounts = dims(source), np.reshape(integers(node, 1, "pads"), (2, -1))
    mode: Any = node.attributes.get_string("mode", "constant")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"the mode '{mode}'")
    places = {}
    for axis, before, after in zip(integers(node, 3, "axes") or range(len(shape)), *amounts, strict=True):
        kept = np.arange(max(-before, 0), shape[axis] - max(-after, 0))
        if not kept.size:
            raise Unsupported("negative padding that leaves nothing")
        places[axis % len(shape)] = np.pad(kept + 1, (max(before, 0), max(after, 0)), mode) - 1
    builder.keep_batch([axis for axis, pair in zip(places, amounts.T, strict=True) if pair.any()])
    fill = 0.0 if given is None else float(constant_array(given, "fill").flat[0])
    select(builder, node, source, node.outputs[0], places, fill)


def gather(builder: ProgramBuilder, node: ir.Node) -> None:
    source, output, axis = operand(node, 0), node.outputs[0], axis_of(node, 0)
    builder.keep_batch([axis])
    shape, indices = dims(source), constant_array(operand(node, 1), "indices")
    if not -shape[axis] <= indices.min() <= indices.max() < shape[axis]:
        raise Unsupported("indices that are out of range")
    flat = (
        output
        if indices.ndim == 1
        else builder.step(source, (*shape[:axis], indices.size, *shape[axis + 1 :]))
    )
    select(builder, node, source, flat, {axis: indices.ravel() % shape[axis]})
    if flat is not output:
        write_reshaped(builder, node, flat, output)


@lowers("Tile", "Expand")
def tile(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant counts; along a free batch only for a constant, such as a class token."""
    if node.op_type == "Expand" and is_constant(operand(node, 0)):
        builder.fill(node, node.outputs[0], constant_array(operand(node, 0), "an operand"))
    else:
        repeat(builder, node, operand(node, 0), node.outputs[0])


def repeat(builder: ProgramBuilder, node: ir.Node, source: ir.Value, output: ir.Value) -> None:
    """Write `output` as the source over and over, along each axis where it is longer."""
    old, new = dims(source), dims(output)
    if len(old) < len(new):
        builder.keep_batch([0])
        old = (1,) * (len(new) - len(old)) + old
        lower, source = source, builder.step(source, old)
        write_reshaped(builder, node, lower, source)
    select(
        builder, node, source, output, {axis: np.arange(size) % old[axis] for axis, size in enumerate(new)}
    )
    if all(small in (1, large) for small, large in zip(old, new, strict=True)):
        builder.expanded[output] = builder.expanded.get(source, source)


def select(
    builder: ProgramBuilder,
    node: ir.Node,
    source: ir.Value,
    output: ir.Value,
    places: Places,
    fill: float = 0.0,
) -> None:
    shape = dims(source)
    axes = [picking(places[axis], size) if axis in places else None for axis, size in enumerate(shape)]
    builder.keep_batch([axis for axis, taps in enumerate(axes) if taps])
    if dims(output) != tuple(
        len(taps.index) if taps else size for taps, size in zip(axes, shape, strict=True)
    ):
        raise Unsupported("an output shape that does not follow from its inputs")
    order = builder.cheapest_order([source], len(shape))
    nodes, read, written = (str(node.name),), builder.read(source, order), builder.write(output, order)
    if any(axes):
        builder.add(Resample(nodes=nodes, input=read, output=written, axes=permute(axes, order), fill=fill))
    else:
        builder.copy(nodes, read, tuple(sorted(order)), written)


def picking(places: NDArray[Any], size: int) -> Taps | None:
    """The taps that take these places of an axis; None if that is the axis as it is."""
    return None if np.array_equal(places, np.arange(size)) else Taps(places.astype(np.int32)[:, None])
