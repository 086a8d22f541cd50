"""Gathers whose indices only say "the same places in each sample", as plain Gathers by constant places.

`mask[arange(batch)[:, None], keys]` is exported with indices computed from the batch size, and that is how
Hugging Face models read their attention masks.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import constant, standard_op, written_by
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.specialising.rebuilding import Rebuilder

# Two arrays stacked, each of the value's shape at batch 1: sample i holds `first + i * second`.
Ramp = NDArray[np.int64]

_LARGEST = 1 << 20


def settle_indices(model: ir.Model, editor: Editor) -> None:
    ramps: dict[ir.Value | None, Ramp] = {}
    for node in list(model.graph):
        op, builder = standard_op(node), Rebuilder(model, editor, node)
        if op in ("Gather", "GatherND", "GatherElements"):
            data, indices = node.inputs
            assert data is not None and indices is not None
            if op == "GatherElements":
                _from_one_row(builder, data, indices)
                _from_each_matrix(builder, data, indices)
            elif op == "GatherND" and (places := constant(indices)) is not None:
                _by_constant(builder, data, places)
            elif indices in ramps:
                _within_samples(builder, data, ramps[indices])
        elif (ramp := _follow(node, ramps)) is not None:
            ramps[node.outputs[0]] = ramp


def _follow(node: ir.Node, ramps: dict[ir.Value | None, Ramp]) -> Ramp | None:
    op, shape = standard_op(node), known_shape(node.outputs[0]) if node.outputs else None
    if not shape or not shape.batched or shape.dims[0] != 1 or node.outputs[0].dtype != ir.DataType.INT64:
        return None
    if math.prod(shape.dims) > _LARGEST:
        return None
    if op == "Range":  # it has this shape only if it counts the samples
        return np.array([[0], [1]])

    def ramp(value: ir.Value | None) -> Ramp | None:
        if (array := constant(value)) is None:
            return ramps.get(value)
        return np.stack([array, 0 * array]).reshape(2, *[1] * (len(shape.dims) - array.ndim), *array.shape)

    operands = [ramp(value) for value in node.inputs[: None if op in ("Add", "Mul", "Concat") else 1]]
    if op not in _RULES or any(each is None for each in operands):
        return None
    return _RULES[op](node, (2, *shape.dims), *operands)


def _multiply(node: ir.Node, shape: tuple[int, ...], a: Ramp, b: Ramp) -> Ramp | None:
    return None if (a[1] * b[1]).any() else np.stack([a[0] * b[0], a[0] * b[1] + a[1] * b[0]])


def _join(node: ir.Node, shape: tuple[int, ...], *parts: Ramp) -> Ramp | None:
    axis = node.attributes.get_int("axis", 0) % (len(shape) - 1)
    return np.concatenate(parts, axis + 1) if axis else None


_RULES: dict[str | None, Callable[..., Ramp | None]] = {
    "Add": lambda node, shape, a, b: a + b,
    "Concat": _join,
    "Expand": lambda node, shape, x: np.broadcast_to(x, shape) if x.ndim == len(shape) else None,
    "Mul": _multiply,
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), lambda node, shape, x: x.reshape(shape)),
}


def _within_samples(builder: Rebuilder, data: ir.Value, ramp: Ramp) -> None:
    node, shape, (first, step) = builder.node, known_shape(data), ramp
    if not shape or not shape.batched:
        return
    if node.op_type == "Gather":
        if node.attributes.get_int("axis", 0) % len(shape.dims):
            return
        first, step = first[..., None], step[..., None]
    if (step[..., 0] == shape.dims[0]).all() and not step[..., 1:].any() and (first[..., 0] >= 0).all():
        _pick(builder, data, first[0], [-1])


def _by_constant(builder: Rebuilder, data: ir.Value, places: NDArray[Any]) -> None:
    if (shape := known_shape(data)) and not shape.batched:
        _pick(builder, data, places, [])


def _pick(builder: Rebuilder, data: ir.Value, places: NDArray[Any], samples: list[int]) -> None:
    """Gather by coordinates, which lie along the last axis of `places`."""
    shape = known_shape(data)
    assert shape is not None
    picked, rest = shape.dims[: places.shape[-1]], shape.dims[places.shape[-1] :]
    inside = ((places >= np.negative(picked)) & (places < picked)).all()
    if inside and places.size and 0 not in rest and not builder.node.attributes.get_int("batch_dims", 0):
        flat = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), picked, mode="wrap")
        rows = builder.reshape(data, [*samples, math.prod(picked), *rest])
        builder.finish(builder.add("Gather", rows, np.asarray(flat, np.int64), axis=len(samples)))


def _from_one_row(builder: Rebuilder, data: ir.Value, indices: ir.Value) -> None:
    """GatherElements from a constant whose rows are all alike is a look-up in that row."""
    rows = _unexpanded(data)
    if rows is None or not rows.ndim or not rows.size or not data.shape or data.shape[-1] != rows.shape[-1]:
        return
    rows = rows.reshape(-1, rows.shape[-1])
    if builder.node.attributes.get_int("axis", 0) in (-1, len(data.shape) - 1) and (rows == rows[0]).all():
        builder.finish(builder.add("Gather", rows[0], indices))


def _from_each_matrix(builder: Rebuilder, data: ir.Value, indices: ir.Value) -> None:
    """GatherElements along the rows of a stack of matrices, by the same constant places in each."""
    places, shape, wanted = _unexpanded(indices), known_shape(data), known_shape(indices)
    if not builder.node.graph or places is None or not shape or not wanted or len(shape.dims) != 3:
        return
    alike = (
        places.size
        and places.shape[-2:] == wanted.dims[1:]
        and (places == places.reshape(-1, *wanted.dims[1:])[0]).all()
    )
    whole = (shape.batched, shape.dims[:2]) == (wanted.batched, wanted.dims[:2])
    _, height, width = shape.dims
    if (
        alike
        and whole
        and builder.node.attributes.get_int("axis", 0) in (2, -1)
        and -width <= places.min() <= places.max() < width
    ):
        flat = places.reshape(-1, *wanted.dims[1:])[0] % width + np.arange(height)[:, None] * width
        builder.finish(builder.add("Gather", builder.reshape(data, [-1, height * width]), flat, axis=1))


def _unexpanded(value: ir.Value) -> NDArray[Any] | None:
    """The constant that the value is, or broadcasts."""
    expand = written_by(value, "Expand")
    return constant(expand.inputs[0] if expand else value)
