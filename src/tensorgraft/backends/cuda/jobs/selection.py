"""TopK, NonZero and non-maximum suppression."""

from typing import Any, NamedTuple

import numpy as np

from tensorgraft.backends.cuda.arguments import Number, Tactic
from tensorgraft.backends.cuda.jobs import opaque
from tensorgraft.backends.cuda.jobs.job import Job, next_power_of_2
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.custom.detection import exclusive_threshold
from tensorgraft.graph.custom_nodes import attributes, input_types
from tensorgraft.ir.layer import Opaque
from tensorgraft.ir.operators.table import dims
from tensorgraft.shapes.dim import Dim, Dims, ceil_divide, maximum, per_sample, product, upper

_INT64 = np.dtype(np.int64)
_LARGEST_CHUNK = 512  # sorting one by counting takes time in its square
_MOST_COUNTING_BLOCKS = 64


class TopKArguments(NamedTuple):
    x: Any
    values: Any
    indices: Any
    work: Any
    length: Number
    inner: Number
    k: Number
    flip: Number


class NmsArguments(NamedTuple):
    boxes: Any
    scores: Any
    most: Any
    iou: Any
    threshold: Any
    count: Any
    selected: Any
    counts: Any
    work: Any
    length: Number
    classes: Number
    bound: Number
    centred: Number


class EfficientNmsArguments(NamedTuple):
    boxes: Any
    scores: Any
    counts: Any
    out_boxes: Any
    out_scores: Any
    out_classes: Any
    work: Any
    length: Number
    classes: Number
    sharing: Number
    groups: Number
    background: Number
    centred: Number
    sigmoid: Number
    most: Number
    threshold: Number
    iou: Number


class NonZeroArguments(NamedTuple):
    x: Any
    indices: Any
    count: Any
    shape: tuple[Number, ...]
    size: Number
    span: Number


def _tactic(length: Dim, wanted: Dim) -> Tactic:
    """`columns` values are read at a time, and `depth` are sorted at a time."""
    lanes = 128 if per_sample(length) <= 128 else 1024 if per_sample(length) <= 4096 else 4096
    chunk = next_power_of_2(min(max(2 * upper(wanted), 64), max(upper(length), 16), _LARGEST_CHUNK))
    return Tactic(1, lanes, chunk, warps=max(lanes // 256, chunk // 64, 2))


def _input_shapes(layer: Opaque) -> list[Dims]:
    return [each.shape for each in input_types(layer.node) if each]


def top_k(storage: Storage, layer: Opaque) -> Job:
    node, shape = layer.node, _input_shapes(layer)[0]
    axis = node.attributes.get_int("axis", -1) % len(shape)
    inner, k = product(shape[axis + 1 :]), dims(node.outputs[0])[axis]
    rows, tactic = product(shape[:axis]) * inner, _tactic(shape[axis], k)
    flip = 0 if node.attributes.get_int("largest", 1) else -1
    arguments = TopKArguments._make(
        [
            opaque.inputs(storage, layer)[0],
            *opaque.outputs(storage, layer),
            storage.scratch(rows * 2 * tactic.depth, _INT64),
            *map(Number, (shape[axis], inner, k, flip)),
        ]
    )
    return opaque.job(storage, layer, "selection.top_k", arguments, rows, tactic)


def padded_nms(storage: Storage, layer: Opaque) -> Job:
    (images, classes, length), given = _input_shapes(layer)[1], attributes(layer.node)
    tactic = _tactic(length, _LARGEST_CHUNK)._replace(warps=8)
    arguments = NmsArguments._make(
        [
            *opaque.inputs(storage, layer),
            *opaque.outputs(storage, layer),
            storage.scratch(images * classes * (2 * tactic.depth + given["bound"]), _INT64),
            *map(Number, (length, classes, given["bound"], given["center_point_box"])),
        ]
    )
    return opaque.job(storage, layer, "selection.padded_nms", arguments, images * classes, tactic)


def efficient_nms(storage: Storage, layer: Opaque) -> Job:
    boxes, (images, anchors, classes, *_) = _input_shapes(layer)
    given = attributes(layer.node)
    most, sigmoid = given["max_output_boxes"], given.get("score_activation", 0)
    tactic = _tactic(anchors * classes, _LARGEST_CHUNK)._replace(warps=16)
    numbers = (
        anchors * classes,
        classes,
        classes if product(boxes[2:]) == 4 else 1,
        1 if given.get("class_agnostic") else classes,
        given.get("background_class", -1),
        given.get("box_coding", 0),
        sigmoid,
        most,
        float(exclusive_threshold(given["score_threshold"], sigmoid)),
        float(given["iou_threshold"]),
    )
    arguments = EfficientNmsArguments._make(
        [
            *opaque.inputs(storage, layer)[:2],
            *opaque.outputs(storage, layer),
            storage.scratch(images * (2 * tactic.depth + most), _INT64),
            *map(Number, numbers),
        ]
    )
    return opaque.job(storage, layer, "selection.efficient_nms", arguments, images, tactic)


def padded_non_zero(storage: Storage, layer: Opaque) -> Job:
    (shape,) = _input_shapes(layer)
    size = product(shape)
    lanes = 256 if per_sample(size) <= 256 else 2048
    span = maximum(ceil_divide(size, _MOST_COUNTING_BLOCKS * lanes), 1) * lanes
    pointers = *opaque.inputs(storage, layer), *opaque.outputs(storage, layer)
    arguments = NonZeroArguments._make([*pointers, tuple(map(Number, shape)), Number(size), Number(span)])
    blocks = ceil_divide(size, span) if isinstance(size, int) else _MOST_COUNTING_BLOCKS
    return opaque.job(
        storage, layer, "selection.padded_non_zero", arguments, blocks, Tactic(1, lanes, warps=8)
    )
