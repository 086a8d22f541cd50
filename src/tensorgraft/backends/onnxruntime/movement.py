"""Joining and resampling of real or stored values, each on the ONNX operator that does it quickest."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime import epilogue
from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes, Operand, integers
from tensorgraft.ir.axes import AxisMap, Computed, Strided, Taps
from tensorgraft.ir.expression import Constant, Count, Expression, Leaf
from tensorgraft.shapes.dim import Dim, Dims, per_sample


def concat(emit: Nodes, parts: Sequence[Placed], axis: int) -> Placed:
    largest = max(parts, key=lambda part: per_sample(part.shape[axis]))
    value = emit("Concat", *(part.to(largest.layout, emit) for part in parts), axis=largest.axis(axis))
    return _resized(largest, value, axis, sum(part.shape[axis] for part in parts))


def resample(
    emit: Nodes, placed: Placed, axes: Sequence[AxisMap | None], fill: np.generic, shape: Dims
) -> Placed:
    counts = [_repeats(taps, size) for taps, size in zip(axes, placed.shape, strict=True)]
    if placed.layout is Layout.NCHW and all(counts):  # a Gather along the last axis is slow
        scales = np.array(placed.layout.shape(counts), np.float32)
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        value = emit("Resize", placed.value, None, scales, **nearest)
        return replace(placed, value=value, shape=shape)
    changed = [(axis, taps) for axis, taps in enumerate(axes) if taps]
    # Fills go in last: weights along another axis must not change them.
    for axis, taps in sorted(changed, key=lambda pair: (pair[1].fills, -pair[0])):
        if isinstance(taps, Strided):
            value = _strided(emit, placed, axis, taps, shape[axis])
        elif isinstance(taps, Computed):
            value = _computed(emit, placed, axis, taps, shape[axis], fill)
        elif taps.weight is None:
            value = _picked(emit, placed, axis, taps, fill)
        else:
            value = _weighted(emit, placed, axis, list(taps.index.T), list(taps.weight.T))
        placed = _resized(placed, value, axis, shape[axis])
    return placed


def from_cells(
    emit: Nodes, cells: Placed, spread: tuple[int, ...], shift: tuple[int, ...], image: Dims
) -> Placed:
    """The image whose cells of pixels lie along the channels, starting `shift` pixels into the first."""
    (images, *counts, _), rank = cells.shape, len(spread)
    split = emit.reshape(cells.to(Layout.NHWC, emit), (images, *counts, *spread[:-1], spread[-1] * image[-1]))
    shape = images, *(count * gap for count, gap in zip(counts, spread, strict=True)), image[-1]
    order = 0, *(axis + offset for axis in range(1, rank + 1) for offset in (0, rank))
    value = emit.reshape(emit.transpose(split, order), shape)
    if shape != image:
        ends = (start + size for start, size in zip(shift, image[1:-1], strict=True))
        value = emit("Slice", value, integers(*shift), emit.sizes(*ends), integers(*range(1, rank + 1)))
    return Placed(value, image)


def _repeats(taps: AxisMap | None, size: Dim) -> int:
    """How often each element is repeated, or 0 if the taps do something else."""
    if taps is None:
        return 1
    if not isinstance(taps, Taps) or not isinstance(size, int):
        return 0
    count = len(taps.index) // size
    return count * (taps.weight is None and np.array_equal(taps.index[:, 0], np.arange(size).repeat(count)))


def _strided(emit: Nodes, placed: Placed, axis: int, taps: Strided, length: Dim) -> ir.Value:
    at, first = placed.axis(axis), emit.sizes(taps.first)
    if not taps.step:
        element = emit("Gather", placed.value, first, axis=at)
        return emit("Expand", element, emit.sizes(length, *[1] * (len(placed.shape) - 1 - at)))
    # Going backwards, the end counts from the back, since -1 would not mean "before the first".
    last = taps.first + (length - 1) * taps.step
    end = last + 1 if taps.step > 0 else last - 1 - placed.shape[axis]
    return emit("Slice", placed.value, first, emit.sizes(end), integers(at), integers(taps.step))


def _computed(
    emit: Nodes, placed: Placed, axis: int, taps: Computed, length: Dim, fill: np.generic
) -> ir.Value:
    places = emit.arange(length, np.float32)

    def leaf(node: Leaf) -> ir.Value:
        if isinstance(node, Count):
            return emit.number(node.size)
        return emit.constant(node.value) if isinstance(node, Constant) else places

    def column(formula: Expression) -> ir.Value:
        return epilogue.write(emit, formula, leaf)

    indices = [emit.cast(column(formula), np.int64) for formula in taps.index]
    if taps.weight is not None:
        return _weighted(emit, placed, axis, indices, list(map(column, taps.weight)))
    source = _with_fill(emit, placed, axis, fill) if taps.fills else placed.value
    return emit("Gather", source, indices[0], axis=placed.axis(axis))


def _with_fill(emit: Nodes, placed: Placed, axis: int, fill: np.generic) -> ir.Value:
    """The value with one more element along the axis, which an index of -1 finds."""
    chosen = np.arange(len(placed.shape)) == placed.axis(axis)
    return emit("Pad", placed.value, np.outer((0, 1), chosen).ravel(), fill)


def _picked(emit: Nodes, placed: Placed, axis: int, taps: Taps, fill: np.generic) -> ir.Value:
    """Gather can do it all, but along the last axis it moves one element at a time."""
    index, size, at = taps.index[:, 0].astype(np.int64), placed.shape[axis], placed.axis(axis)
    chosen = np.arange(len(placed.shape)) == at
    if isinstance(size, int) and (border := _border(index, size)):
        mode, amounts = border
        return emit("Pad", placed.value, np.outer(amounts, chosen).ravel(), fill, mode=mode)
    if taps.fills:
        return emit("Gather", _with_fill(emit, placed, axis, fill), index, axis=at)
    if isinstance(size, int) and np.array_equal(index, np.tile(np.arange(size), len(index) // size)):
        return emit("Tile", placed.value, np.where(chosen, len(index) // size, 1))
    steps = np.unique(np.diff(index)) if len(index) > 1 else integers(1)
    if len(steps) == 1 and steps[0]:
        return _strided(emit, placed, axis, Strided(int(index[0]), int(steps[0])), len(index))
    return emit("Gather", placed.value, index, axis=at)


def _border(index: NDArray[np.int64], size: int) -> tuple[str, tuple[int, int]] | None:
    """The mode and the amounts of the Pad that takes these places, if there is one."""
    for before in np.flatnonzero(index[: max(len(index) - size + 1, 0)] == 0).tolist():
        amounts = before, len(index) - size - before
        modes: list[Any] = ["constant", "edge", "reflect"] if max(amounts) < size else ["constant", "edge"]
        for mode in modes:
            if np.array_equal(index, np.pad(np.arange(size) + 1, amounts, mode) - 1):
                return mode, amounts
    return None


def _weighted(
    emit: Nodes, placed: Placed, axis: int, indices: Sequence[Operand], weights: Sequence[Operand]
) -> ir.Value:
    at = placed.axis(axis)
    shape = integers(-1, *[1] * (len(placed.shape) - 1 - at))
    terms = (
        emit("Mul", emit("Gather", placed.value, index, axis=at), emit("Reshape", weight, shape))
        for index, weight in zip(indices, weights, strict=True)
    )
    return functools.reduce(functools.partial(emit, "Add"), terms)


def _resized(like: Placed, value: ir.Value, axis: int, size: Dim) -> Placed:
    return replace(like, value=value, shape=(*like.shape[:axis], size, *like.shape[axis + 1 :]))
