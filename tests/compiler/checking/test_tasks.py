"""Segmentation, embeddings, pictures and hidden states."""

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.compiler.checking.tasks.classes import softmax
from tensorgraft.compiler.checking.tasks.embeddings import Embeddings, neighbours_lost
from tensorgraft.compiler.checking.tasks.task import Answer
from tests import models, networks
from tests.compiler.checking.outputs import failures, noise, scores, sigmoid


def scenes():
    """Labels with a sea of 0, a large object of class 1 and, in two images, a small one of class 2."""
    labels = np.zeros((8, 64, 64), np.int64)
    labels[:, 10:40, 10:40] = 1
    labels[:2, 50:56, 50:56] = 2
    return labels


FORMS = {
    "labels": (lambda labels: labels, ["ArgMax"], "auto"),
    "uint8": (lambda labels: labels.astype(np.uint8)[:, None], [], "auto"),
    "logits": (lambda labels: np.moveaxis(8 * np.eye(3, dtype="f")[labels], -1, 1), [], "segmentation"),
    "softmax": (lambda labels: softmax(8 * np.eye(3, dtype="f")[labels]), ["Softmax"], "auto"),
    "masks": (lambda labels: sigmoid(16 * np.eye(3, dtype="f")[labels][..., 1:] - 8), ["Sigmoid"], "auto"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_segmentation_whose_rare_class_is_missing_fails(form):
    write, ending, metric = FORMS[form]
    labels, ragged = scenes(), scenes()
    ragged[:, 10, 10:14] = 0
    assert not failures(write(labels), write(ragged), ending, metric)
    assert "of a class (class 2)" in failures(write(labels), write(labels % 2), ending, metric)


def test_a_classifier_that_never_gives_its_rare_class_fails():
    labels = (np.arange(1000) % 200 == 0).astype(int)
    expected, actual = (softmax(8 * np.eye(2, dtype="f")[each]) for each in (labels, 0 * labels))
    assert failures(expected, actual, ["Softmax"]) == "1 - IoU of a class (class 1)"


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_embeddings_that_keep_their_cosine_but_not_their_neighbours_fail():
    common, own = 10 * noise(1, 64), noise(64, 64, seed=1)
    expected, actual = unit(common + own), unit(common + own + 0.4 * noise(64, 64, seed=2))
    assert (expected * actual).sum(1).min() > 0.998
    assert failures(expected, actual, ["LpNormalization"]) == "nearest neighbours lost"


def test_repair_weighs_an_embeddings_error_by_what_it_does_to_neighbours():
    used = np.arange(64) < 16
    exact = unit(noise(200, 64) * used)
    along, across = (unit(exact + 0.1 * unit(noise(200, 64, seed=1) * mask)) for mask in (used, ~used))
    nearest = [(v @ v.T - 2 * np.eye(200)).argmax(1) for v in (exact, along, across)]
    assert (nearest[1] != nearest[0]).sum() > 3 * (nearest[2] != nearest[0]).sum()
    wanted, *found = ([Answer({"y": vectors}, 200)] for vectors in (exact, along, across))
    harmful, harmless = (Embeddings("y", wanted).noise(wanted, each) for each in found)
    assert harmful > 3 * harmless


@pytest.mark.parametrize("error", [0.02, 0.08])
def test_the_estimate_from_few_vectors_is_near_the_count_among_many(error):
    def nearest(vectors):
        return (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1)

    exact = noise(8, 500, 64)
    pairs = [
        (unit(a), unit(b)) for a, b in zip(exact, exact + error * noise(8, 500, 64, seed=1), strict=True)
    ]
    counted = np.mean([nearest(a) != nearest(b) for a, b in pairs])
    assert np.mean([neighbours_lost(a[:32], b[:32]) for a, b in pairs]) == pytest.approx(counted, rel=0.3)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pictures_are_judged_by_psnr(dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3))
    off = [np.where(pixels < 128, pixels + levels, pixels - levels).astype(dtype) for levels in (0, 1, 4)]
    assert "PSNR 48.1 dB" in scores(off[0], off[1])[0].metric  # 20 log10(255)
    assert not failures(off[0], off[1])
    assert "PSNR 36.1 dB" in failures(off[0], off[2])
    assert failures(off[0], off[1], metric="psnr", tolerance=50)
    assert not failures(off[0], off[2], metric="psnr", tolerance=35)


def test_a_metric_that_fits_no_output_is_an_error():
    with pytest.raises(tg.InputError, match="metric='detection' needs boxes"):
        scores(noise(8, 3), noise(8, 3), metric="detection")


def test_hidden_states_beside_a_task_do_not_cost_int8():
    b = models.Builder()
    hidden = b.op("Relu", b.conv(b.op("Relu", b.conv(b.input("x", ("batch", 4, 6, 6)), 4, 32, 3)), 32, 32))
    hidden = b.op("Add", hidden, np.float32(30))  # which leaves it few levels of its own
    logits = b.conv(b.op("Relu", b.conv(b.op("Sub", hidden, np.float32(30)), 32, 32)), 32, 3)
    model = b.model(b.op("Softmax", logits, axis=1), hidden)
    summary = tg.compile(model, calibration=networks.data(model), precision="int8", device="cpu").summary()
    assert summary.mac_fraction["int8"] > 0.9
    assert "hidden state" in summary.check.scores[-1].metric
    assert "hidden state" in str(summary)


def metrics_of_first_output(model, data):
    engine = tg.compile(model, calibration=data, precision="int8", device="cpu", check=False)
    return {s.metric for s in tg.compare(engine, data).scores if s.output == model.graph.output[0].name}


def test_a_picture_that_feeds_a_classifier_is_no_hidden_state():
    b = models.Builder()
    picture = b.conv(b.op("Relu", b.conv(b.input("x", ("batch", 3, 16, 16)), 3, 8)), 8, 3)
    model = b.model(picture, b.op("Softmax", b.conv(b.op("Relu", b.conv(picture, 3, 8)), 8, 3), axis=1))
    assert "relative error" in metrics_of_first_output(model, networks.data(model))


def test_a_mask_that_is_handed_back_does_not_make_embeddings_hidden_states():
    b = models.Builder(opset=17)
    x = b.input("x", ("batch", 4, 16))
    tokens = b.op("LayerNormalization", b.op("MatMul", x, b.weight(16, 16)), np.ones(16, np.float32))
    model = b.model(tokens, b.op("Greater", x, 0.0))
    assert "nearest neighbours lost" in metrics_of_first_output(model, networks.data(model))
