import numpy as np
import pytest

from tensorgraft.compiler.checking.scorer import Scorer, Tolerance
from tensorgraft.compiler.checking.tasks.classes import softmax, top1_loss
from tensorgraft.compiler.checking.tasks.lineage import is_embedding
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tests import encoders, models


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def logits(samples=32, classes=200, lead=10.0):
    """Scores in which one class of each sample stands out."""
    scores = noise(samples, classes)
    scores[np.arange(samples), np.arange(samples) * 7 % classes] += lead
    return scores


def score(ending, expected, actual=None, metric="auto", bits=8):
    """The first score that fails, or else the first. The output follows a product and these operators."""
    b = models.Builder()
    x = b.gemm(b.input("x", ("batch", 4)), 4, 4)
    for op in ending:
        x = b.op(op, x)
    scorer = Scorer(clean(read(b.model(x))), [{x: expected}], Tolerance(metric))
    found = scorer.scores([{x: expected if actual is None else actual}], bits)
    return next((each for each in found if not each.passed), found[0])


TWO_CLASSES = 4 * noise(32, 1) * [1, -1] + 0.1 * noise(32, 2, seed=1)


@pytest.mark.parametrize(
    ("ending", "values"),
    [
        ([], logits()),
        ([], logits() - 9),
        ([], logits(samples=4, classes=1000)),
        ([], TWO_CLASSES),
        (["Softmax"], softmax(noise(32, 3))),
        (["LogSoftmax"], np.log(softmax(noise(32, 3)))),
    ],
)
def test_class_scores_are_recognised(ending, values):
    assert score(ending, values).metric == "top-1 loss"


@pytest.mark.parametrize(
    ("ending", "values"),
    [
        pytest.param([], noise(32, 512), id="embedding"),
        pytest.param(
            [], noise(32, 512) + 30 * np.eye(512)[[3, 9]].sum(0), id="embedding with massive channels"
        ),
        pytest.param(["Relu"], noise(32, 512).clip(0) ** 2, id="pooled features"),
        pytest.param([], 100 + 50 * noise(32, 4), id="box"),
        pytest.param([], noise(32, 1), id="scalar"),
        pytest.param([], noise(32, 1) ** 2 * noise(1, 10), id="one factor"),
        pytest.param(["Sigmoid"], 1 / (1 + np.exp(5 - logits())), id="many labels"),
        pytest.param(["Softmax"], softmax(noise(32, 3) + np.array([9, 0, 0])), id="one answer"),
    ],
)
def test_other_outputs_do_not_pass_as_class_scores(ending, values):
    assert score(ending, values).metric == "relative error"


def test_the_caller_can_say_which_it_is():
    assert score([], noise(32, 5), metric="top1").metric == "top-1 loss"
    assert score([], logits(), metric="relative").metric == "relative error"


def test_noisy_logits_pass_while_their_answers_hold():
    assert score([], logits(), logits() + 0.5 * noise(32, 200, seed=1)).passed
    assert not score([], logits(), logits() + 4 * noise(32, 200, seed=1)).passed


def test_a_count_is_allowed_its_standard_error_unless_the_verdict_is_strict():
    b = models.Builder()
    labels = b.op("ArgMax", b.input("x", ("batch", 4)), axis=1, keepdims=0)
    scorer = Scorer(clean(read(b.model(labels))), [{labels: np.arange(25)}], Tolerance())
    two_changed = [{labels: np.arange(25).clip(2)}]
    assert scorer.scores(two_changed, 8)[0].passed
    assert not scorer.scores(two_changed, 8, strict=True)[0].passed


def test_top1_loss_is_the_disagreement_of_a_sure_model():
    expected = logits(samples=1000, lead=30)
    actual = np.concatenate([expected[:900], expected[900:, ::-1]])
    assert top1_loss(expected, actual) == pytest.approx(0.1, rel=0.01)


def test_swapping_a_near_tie_costs_next_to_nothing():
    assert top1_loss(np.array([[5.01, 5, 0]]), np.array([[5, 5.01, 0]])) < 0.05


@pytest.mark.parametrize("spread", [0.01, 1, 100])
def test_guessing_scores_about_one_however_sure_the_model_is(spread):
    assert top1_loss(spread * noise(600, 10), spread * noise(600, 10, seed=1)) == pytest.approx(1, abs=0.1)


def test_the_default_tolerance_follows_the_precision():
    values = noise(32, 8)
    assert score([], values, values * 1.03).passed
    assert not score([], values, values * 1.03, bits=16).passed


def test_an_infinity_fails_unless_the_float_model_has_it_too():
    masked = np.where(np.eye(32, 200, 1), -np.inf, logits())
    assert not score([], logits(), masked).passed
    assert score([], masked, masked).passed


def test_errors_at_padded_tokens_do_not_count():
    model, batch = clean(read(encoders.text())), encoders.padded(8)
    name, expected = model.graph.outputs[0].name, noise(8, encoders.TOKENS, 16)
    scorer = Scorer(model, [{name: expected}], Tolerance(), [batch])
    actual = np.where(batch["mask"][..., None], 1.02 * expected, 100)
    assert scorer.scores([{name: actual}], 8)[0].error == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize(
    ("style", "embedding"),
    [
        ({}, True),
        ({"norm": "pieces", "head": "mean"}, True),
        ({"norm": "rms"}, True),
        ({"head": "first token"}, False),
    ],
)
def test_normalised_vectors_are_embeddings_until_a_product_reads_them(style, embedding):
    assert is_embedding(clean(read(encoders.text(**style))).graph.outputs[0]) == embedding


@pytest.mark.parametrize(("ending", "tolerance"), [(["LpNormalization"], 0.09), (["Abs", "Sqrt"], 0.05)])
def test_embeddings_are_held_to_a_cosine(ending, tolerance):
    assert score(ending, noise(32, 64)).tolerance == tolerance
