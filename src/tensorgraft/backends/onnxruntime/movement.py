"""Joining and resampling of real or stored values, each on the ONNX operator that does it quickest."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes, integers
from tensorgraft.ir.layer import Taps


def concat(emit: Nodes, parts: Sequence[Placed], axis: int) -> Placed:
    largest = max(parts, key=lambda part: part.shape[axis])
    value = emit("Concat", *(part.to(largest.layout, emit) for part in parts), axis=largest.axis(axis))
    return _resized(largest, value, axis, sum(part.shape[axis] for part in parts))


def resample(emit: Nodes, placed: Placed, axes: Sequence[Taps | None], fill: np.generic) -> Placed:
    counts = [_repeats(taps, size) for taps, size in zip(axes, placed.shape, strict=True)]
    if placed.layout is Layout.NCHW and all(counts):  # a Gather along the last axis is slow
        scales = np.array(placed.layout.shape(counts), np.float32)
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        value = emit("Resize", placed.value, None, scales, **nearest)
        return replace(placed, value=value, shape=tuple(np.multiply(placed.shape, counts).tolist()))
    changed = [(axis, taps) for axis, taps in enumerate(axes) if taps]
    # Fills go in last: weights along another axis must not change them.
    for axis, taps in sorted(changed, key=lambda pair: (pair[1].fills, -pair[0])):
        value = (
            _picked(emit, placed, axis, taps, fill)
            if taps.weight is None
            else _weighted(emit, placed, axis, taps)
        )
        placed = _resized(placed, value, axis, len(taps.index))
    return placed


def from_cells(
    emit: Nodes, cells: Placed, spread: tuple[int, int], shift: tuple[int, int], image: tuple[int, ...]
) -> Placed:
    """The image whose cells of pixels lie along the channels, starting `shift` pixels into the first."""
    (images, rows, columns, _), (down, across) = cells.shape, spread
    split = emit.reshape(cells.to(Layout.NHWC, emit), (images, rows, columns, down, across * image[3]))
    shape = images, rows * down, columns * across, image[3]
    value = emit.reshape(emit.transpose(split, (0, 1, 3, 2, 4)), shape)
    if shape != image:
        value = emit("Slice", value, integers(*shift), integers(*np.add(shift, image[1:3])), integers(1, 2))
    return Placed(value, image)


def _repeats(taps: Taps | None, size: int) -> int:
    """How often each element is repeated, or 0 if the taps do something else."""
    if taps is None:
        return 1
    count = len(taps.index) // size
    return count * (taps.weight is None and np.array_equal(taps.index[:, 0], np.arange(size).repeat(count)))


def _picked(emit: Nodes, placed: Placed, axis: int, taps: Taps, fill: np.generic) -> ir.Value:
    """Gather can do it all, but along the last axis it moves one element at a time."""
    index, size, at = taps.index[:, 0].astype(np.int64), placed.shape[axis], placed.axis(axis)
    chosen = np.arange(len(placed.shape)) == at
    if border := _border(index, size):
        mode, amounts = border
        return emit("Pad", placed.value, np.outer(amounts, chosen).ravel(), fill, mode=mode)
    if taps.fills:  # an index of -1 finds the last element
        return emit(
            "Gather", emit("Pad", placed.value, np.outer((0, 1), chosen).ravel(), fill), index, axis=at
        )
    if np.array_equal(index, np.tile(np.arange(size), len(index) // size)):
        return emit("Tile", placed.value, np.where(chosen, len(index) // size, 1))
    steps = np.unique(np.diff(index)) if len(index) > 1 else integers(1)
    if len(steps) == 1 and steps[0]:
        end = index[-1] + 1 if steps[0] > 0 else index[-1] - 1 - size
        return emit("Slice", placed.value, index[:1], integers(end), integers(at), steps)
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


def _weighted(emit: Nodes, placed: Placed, axis: int, taps: Taps) -> ir.Value:
    assert taps.weight is not None
    at = placed.axis(axis)
    shape = (-1, *[1] * (len(placed.shape) - 1 - at))
    terms = (
        emit("Mul", emit("Gather", placed.value, index, axis=at), weight.reshape(shape))
        for index, weight in zip(taps.index.T, taps.weight.T, strict=True)
    )
    return functools.reduce(functools.partial(emit, "Add"), terms)


def _resized(like: Placed, value: ir.Value, axis: int, size: int) -> Placed:
    return replace(like, value=value, shape=(*like.shape[:axis], size, *like.shape[axis + 1 :]))
