import numpy as np
import pytest

from tests.compiler.checking.outputs import failures, noise, scores

IMAGES, ROWS, CLASSES = 24, 64, 5
RANDOM = np.random.default_rng(0)
CENTRES = np.float32(np.indices((8, 8)).reshape(2, -1).T * 80 + 40) + 5 * noise(IMAGES, ROWS, 2)
BOXES = np.concatenate([CENTRES, RANDOM.uniform(30, 60, CENTRES.shape).astype("f")], axis=2)
LABELS = RANDOM.choice(CLASSES, (IMAGES, ROWS), p=[0.4, 0.3, 0.15, 0.15, 0])
SCORES = np.where(RANDOM.random(LABELS.shape) < 0.1, RANDOM.uniform(0.2, 0.98, LABELS.shape), 0.001).astype(
    "f"
)
LABELS[:3, 0], SCORES[:3, 0] = 4, 0.9


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)


def by_class(scores, labels):
    return scores[..., None] * np.eye(CLASSES, dtype="f")[labels]


def yolo_v8(boxes, scores, labels):
    return np.concatenate([boxes, by_class(scores, labels)], axis=2).transpose(0, 2, 1)


def yolo_v5(boxes, scores, labels):
    return np.concatenate([boxes, scores[..., None], by_class(0 * scores + 0.99, labels)], axis=2)


def boxes_and_scores(boxes, scores, labels):
    return corners(boxes), by_class(scores, labels)


def softmax_with_no_object(boxes, scores, labels):
    return np.log(np.dstack([by_class(scores, labels), 1 - scores]) + np.float32(1e-5)) + 9, boxes / 640


def sigmoid_logits(boxes, scores, labels):
    probabilities = by_class(scores, labels) + np.float32(1e-5)
    return np.log(probabilities / (1 - probabilities)), boxes / 640


def after_nms(boxes, scores, labels):
    return [
        (corners(b)[s > 0.3], s[s > 0.3], c[s > 0.3]) for b, s, c in zip(boxes, scores, labels, strict=True)
    ]


def packed_after_nms(boxes, scores, labels):
    return [(np.column_stack(columns).astype("f"),) for columns in after_nms(boxes, scores, labels)]


def padded_lists(boxes, scores, labels):
    return np.dstack([corners(boxes), scores, labels]).astype("f") * (scores > 0.3)[..., None]


FORMS = [
    yolo_v8,
    yolo_v5,
    boxes_and_scores,
    softmax_with_no_object,
    sigmoid_logits,
    after_nms,
    packed_after_nms,
    padded_lists,
]
each_form = pytest.mark.parametrize("form", FORMS)


def failed(form, boxes=BOXES, scores=SCORES, labels=LABELS):
    return failures(form(BOXES, SCORES, LABELS), form(boxes, scores, labels))


@each_form
def test_detections_that_only_change_order_pass(form):
    order = np.random.default_rng(1).permutation(ROWS)
    found = scores(form(BOXES, SCORES, LABELS), form(BOXES[:, order], SCORES[:, order], LABELS[:, order]))
    assert found[0].metric.startswith("detections lost")
    assert max(score.error for score in found) < 1e-6


@each_form
def test_slight_noise_passes_though_a_score_crosses_the_threshold(form):
    assert not failed(form, BOXES + 0.2 * noise(*BOXES.shape), SCORES * (1 + 0.005 * noise(*SCORES.shape)))


@each_form
def test_zeroed_scores_fail(form):
    assert "detections lost" in failed(form, scores=0 * SCORES)


@each_form
def test_losing_a_tenth_fails(form):
    assert "detections lost" in failed(form, scores=SCORES * (np.arange(ROWS) % 10 != 3))


@each_form
def test_gaining_detections_fails(form):
    assert "detections gained" in failed(form, scores=np.where(np.arange(ROWS) == 5, np.float32(0.9), SCORES))


@each_form
def test_a_missing_rare_class_fails(form):
    assert "detections of a class lost (class 4)" in failed(form, scores=SCORES * (LABELS != 4))


@each_form
def test_boxes_that_drift_fail(form):
    assert "IoU of the boxes" in failed(form, BOXES + 3 * noise(*BOXES.shape))


def test_what_comes_with_a_detection_is_compared_where_there_is_one():
    def with_keypoints(points):
        return np.concatenate([yolo_v8(BOXES, SCORES, LABELS), points.transpose(0, 2, 1)], axis=1)

    points, others = 9 * noise(IMAGES, ROWS, 6), 9 * noise(IMAGES, ROWS, 6, seed=1)
    assert not failures(
        with_keypoints(points), with_keypoints(np.where(SCORES[..., None] > 0.1, points, others))
    )
    assert "other values" in failures(with_keypoints(points), with_keypoints(others))


def test_a_detector_that_finds_nothing_is_judged_by_its_values():
    assert "part" in failed(lambda b, s, c: yolo_v8(b, s / 100, c), scores=0 * SCORES)


@pytest.mark.parametrize("ending", ["Softmax", "Sigmoid"])
def test_sparse_scores_for_each_frame_are_not_taken_for_boxes(ending):
    """As a text or speech recogniser gives: mostly a blank, in the first column, and at times a letter."""
    random = np.random.default_rng(1)
    letters = np.where(random.random((16, 40)) < 0.25, random.integers(1, 60, (16, 40)), 0)
    logits = noise(16, 40, 60) + 14 * np.eye(60, dtype="f")[letters] - 8
    powers = np.exp(logits)
    output = powers / powers.sum(-1, keepdims=True) if ending == "Softmax" else powers / (1 + powers)
    metrics = [score.metric for score in scores(output, output, [ending])]
    assert metrics and not any("detections" in metric for metric in metrics)
    assert ("top-1 loss" in metrics) == (ending == "Softmax")
