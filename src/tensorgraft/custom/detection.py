"""The package's own custom operators: NonZero and NMS with outputs of a fixed size, and TensorRT's NMS."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.custom.definition import CustomOp, TensorType
from tensorgraft.errors import ModelError

DOMAIN = "tensorgraft"

Array = NDArray[Any]


def _non_zero_types(x: TensorType) -> list[TensorType]:
    return [TensorType((len(x.shape), x.size), np.int64), TensorType((1,), np.int64)]


def _non_zero(x: Array) -> tuple[Array, Array]:
    """NonZero's output followed by zeros, and its length."""
    found = np.array(np.nonzero(x))
    return np.pad(found, [(0, 0), (0, x.size - found.shape[1])]), np.array([found.shape[1]])


def _nms_types(
    boxes: TensorType, scores: TensorType, *_: TensorType, bound: int, **__: Any
) -> list[TensorType]:
    rows = scores.shape[0] * scores.shape[1]
    return [TensorType((rows * bound, 3), np.int64), TensorType((rows,), np.int64)]


def _nms(
    boxes: Array, scores: Array, most: Array, iou: Array, threshold: Array, count: Array,
    *, bound: int, center_point_box: int,
) -> tuple[Array, Array]:  # fmt: skip
    """NonMaxSuppression of the first `count` boxes. A score `threshold` of NaN stands for none.

    Each image and class has `bound` rows of the output, and a count of those in use. The others name box 0.
    """
    selected, counts = np.zeros((*scores.shape[:2], bound, 3), np.int64), np.zeros(scores.shape[:2], np.int64)
    for image, label in np.ndindex(*counts.shape):
        row = scores[image, label, : count.item()].astype(np.float32)
        order = _descending(row, (row > threshold.item()) | np.isnan(threshold.item()))
        corners = _corners(boxes[image, order], center_point_box)
        kept = order[_greedy(corners, np.zeros_like(order), iou.item(), min(most.item(), bound))]
        selected[image, label] = image, label, 0
        selected[image, label, : len(kept), 2], counts[image, label] = kept, len(kept)
    return selected.reshape(-1, 3), counts.ravel()


def _efficient_types(
    boxes: TensorType,
    scores: TensorType,
    anchors: TensorType | None = None,
    *,
    max_output_boxes: int,
    **_: Any,
) -> list[TensorType]:
    if anchors is not None:
        raise ModelError("EfficientNMS_TRT has anchors as a third input. Decode the boxes before the node.")
    images = scores.shape[0]
    return [
        TensorType((images, 1), np.int32),
        TensorType((images, max_output_boxes, 4), boxes.dtype),
        TensorType((images, max_output_boxes), boxes.dtype),
        TensorType((images, max_output_boxes), np.int32),
    ]


def exclusive_threshold(score_threshold: float, score_activation: int) -> np.float32:
    """The largest raw score that EfficientNMS_TRT drops. It keeps one that equals its threshold."""
    least = np.float64(score_threshold)
    if score_activation:
        with np.errstate(divide="ignore"):
            least = np.log(np.clip(least, 0, 1)) - np.log1p(-np.clip(least, 0, 1))
    return np.float32(np.nextafter(np.float32(least), np.float32(-np.inf)))


def _efficient(
    boxes: Array, scores: Array, *, max_output_boxes: int, score_threshold: float, iou_threshold: float,
    background_class: int = -1, score_activation: int = 0, class_agnostic: int = 0, box_coding: int = 0,
    **_: Any,
) -> list[Array]:  # fmt: skip
    """For each image: the number of detections, and their corners, scores and classes, followed by zeros."""
    images, anchors, classes = scores.shape[:3]
    boxes = np.broadcast_to(boxes.reshape(images, anchors, -1, 4), (images, anchors, classes, 4))
    labels, most = np.tile(np.arange(classes), anchors), max_output_boxes
    outputs = [np.zeros((images, *shape)) for shape in [(1,), (most, 4), (most,), (most,)]]
    for image in range(images):
        row = scores[image].ravel().astype(np.float32)
        wanted = (row > exclusive_threshold(score_threshold, score_activation)) & (labels != background_class)
        order = _descending(row, wanted)
        corners = _corners(boxes[image, order // classes, order % classes], box_coding)
        groups = np.zeros_like(order) if class_agnostic else labels[order]
        kept = _greedy(corners, groups, iou_threshold, most)
        found = row[order[kept]].astype(np.float64)
        outputs[0][image] = len(kept)
        outputs[1][image, : len(kept)] = corners[kept]
        outputs[2][image, : len(kept)] = np.exp(-np.logaddexp(0, -found)) if score_activation else found
        outputs[3][image, : len(kept)] = labels[order[kept]]
    return outputs


def _descending(scores: Array, wanted: Array) -> NDArray[np.intp]:
    """The wanted places by falling score. NaN is the largest, and ties go by place."""
    places = np.flatnonzero(wanted)
    return places[np.lexsort((-scores[places], ~np.isnan(scores[places])))]


def _corners(boxes: Array, centred: int) -> NDArray[np.float32]:
    first, second = np.split(boxes.astype(np.float32), 2, axis=-1)
    if centred:
        return np.concatenate([first - second / 2, first + second / 2], axis=-1)
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


@np.errstate(all="ignore")
def _greedy(corners: Array, groups: Array, iou: float, most: int) -> list[int]:
    """The boxes, given in order, that no earlier kept box of their group overlaps by more than `iou`."""
    areas = np.prod(corners[:, 2:] - corners[:, :2], axis=1)
    left, kept = np.arange(len(corners)), list[int]()
    while left.size and len(kept) < most:
        kept.append(best := left[0])
        left = left[1:]
        sides = np.minimum(corners[left, 2:], corners[best, 2:]) - np.maximum(
            corners[left, :2], corners[best, :2]
        )
        shared = sides[:, 0] * sides[:, 1]
        overlaps = (sides > 0).all(axis=1) & (shared / (areas[left] + areas[best] - shared) > np.float32(iou))
        left = left[~overlaps | (groups[left] != groups[best])]
    return kept


NON_ZERO = CustomOp(DOMAIN, "PaddedNonZero", _non_zero_types, _non_zero)
NMS = CustomOp(DOMAIN, "PaddedNMS", _nms_types, _nms)
# Exporters put TensorRT's plugins in any of these domains.
EFFICIENT_NMS = tuple(
    CustomOp(domain, "EfficientNMS_TRT", _efficient_types, _efficient)
    for domain in ("", "TRT", "trt", "trt.plugins")
)
OPERATORS = NON_ZERO, NMS, *EFFICIENT_NMS
