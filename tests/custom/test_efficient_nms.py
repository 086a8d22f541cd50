"""TensorRT's EfficientNMS_TRT node, against ONNX Runtime's NonMaxSuppression."""

import numpy as np
import pytest

import tensorgraft as tg
from tests import models
from tests.custom.running import DEVICES, compiled, random_boxes


def standard_nms(boxes, scores, iou, threshold):
    b = models.Builder()
    given = b.input("boxes", boxes.shape), b.input("scores", scores.shape)
    model = b.model(b.op("NonMaxSuppression", *given, [10**6], [iou], [threshold]))
    (selected,) = models.run(model, {"boxes": boxes, "scores": scores}).values()
    return selected


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
@pytest.mark.parametrize(
    ("anchors", "most", "attributes"),
    [
        (300, 400, {}),  # several chunks, and fewer detections than fit
        (40, 7, {"box_coding": 1, "score_activation": 1, "background_class": 0}),
        (40, 50, {"class_agnostic": 1}),
    ],
)
def test_the_detections_are_those_of_standard_nms(anchors, most, attributes, device):
    b = models.Builder()
    corners, scores = (
        random_boxes(b.random, 2, anchors, size=60),
        b.random.random((2, anchors, 3), np.float32),
    )
    scores[1] *= 0.1  # nothing is found in this image
    boxes, raw = corners, scores
    if attributes.get("box_coding"):
        boxes = (
            np.concatenate(
                [corners[..., :2] + corners[..., 2:], 2 * (corners[..., 2:] - corners[..., :2])], -1
            )
            / 2
        )
        raw = np.log(scores / (1 - scores))
    given = b.input("boxes", ("batch", anchors, 4)), b.input("scores", ("batch", anchors, 3))
    limits = {"max_output_boxes": most, "iou_threshold": 0.4, "score_threshold": 0.25, "plugin_version": "1"}
    model = b.model(*b.op("EfficientNMS_TRT", *given, domain="TRT", outputs=4, **limits, **attributes))
    count, found_boxes, found_scores, labels = compiled(model, device)(boxes, raw)

    competing = scores[:1].copy()
    if "background_class" in attributes:
        competing[..., 0] = 0
    if "class_agnostic" in attributes:
        places = standard_nms(corners[:1], competing.max(-1)[:, None], 0.4, 0.25)[:, 2]
        classes = competing[0].argmax(-1)[places]
    else:
        _, classes, places = standard_nms(corners[:1], competing.transpose(0, 2, 1).copy(), 0.4, 0.25).T
    best = np.argsort(-scores[0, places, classes])[:most]
    assert count.tolist() == [[len(best)], [0]]
    assert (count.dtype, labels.dtype, found_boxes.shape) == (np.int32, np.int32, (2, most, 4))
    np.testing.assert_array_equal(labels[0, : len(best)], classes[best])
    np.testing.assert_allclose(found_boxes[0, : len(best)], corners[0, places[best]], atol=1e-4)
    np.testing.assert_allclose(found_scores[0, : len(best)], scores[0, places, classes][best], atol=1e-5)
    for padded in (found_boxes, found_scores, labels):
        assert not padded[0, len(best) :].any()
        assert not padded[1].any()


def test_anchors_are_refused_by_name():
    b = models.Builder()
    given = [b.input(name, (1, 8, 4)) for name in ("boxes", "scores", "anchors")]
    model = b.model(*b.op("EfficientNMS_TRT", *given, domain="TRT", outputs=4, max_output_boxes=4))
    with pytest.raises(tg.ModelError, match="anchors"):
        tg.compile(model, device="cpu")
