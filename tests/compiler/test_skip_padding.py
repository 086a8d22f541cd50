"""`skip_padding` gives zeros at padded tokens, and the model's own values everywhere else."""

import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tests import models
from tests.backends.cuda.test_packing import DEVICES, compiled, packs
from tests.padded_encoders import Encoder, awkward, right_padded


def tagger(seed=0, **options):
    """Its outputs are vectors and scores for each token, and a vector for each sequence."""
    b = Encoder(**options)
    b.random = np.random.default_rng(seed)
    b.layer(b.additive())
    scores = b.op("Squeeze", b.op("MatMul", b.tokens, b.weight(b.width, 1)), [2])
    return b.model(b.tokens, scores, b.first())


def assert_zero_at_padding(engine, model, feeds, tolerance=1e-4):
    (tokens, scores, first), real = models.run(model, feeds).values(), feeds["mask"] != 0
    found = list(engine.run(feeds).values())
    assert not found[0][~real].any() and not found[1][~real].any()
    for actual, expected in zip(found, (tokens * real[..., None], scores * real, first), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_with_outputs_for_each_token_is_packed(device, always_packed):
    engine = compiled(tagger(), awkward(), device, precision="fp16", skip_padding=True)
    assert packs(engine) == [True]
    assert_zero_at_padding(engine, tagger(), awkward(), 0.01)


def test_a_pooled_output_as_wide_as_the_sequences_are_long_is_left_alone():
    model = tagger(width=12, shape=(6, 12))
    assert_zero_at_padding(tg.compile(model, device="cpu", skip_padding=True), model, awkward())


def test_it_is_checked_in_int8_from_saved_scales():
    data = [right_padded(32, seed=seed) for seed in range(2)]
    scales = tg.calibrate(tagger(), data, skip_padding=True, check=False)
    options = {"precision": "int8", "check": data, "tolerance": 0.3, "skip_padding": True}
    engine = tg.compile(tagger(), calibration=scales, device="cpu", **options)
    assert engine.summary().check.status == "passed"
    assert_zero_at_padding(engine, tagger(), data[0], 0.3)


def test_the_command_line_saves_it_and_new_weights_keep_it(tmp_path):
    from tensorgraft.cli.commands.build import build

    onnx.save(tagger(), tmp_path / "tagger.onnx")
    build(tmp_path / "tagger.onnx", tmp_path / "tagger.tge", device="cpu", skip_padding=True)
    engine = tg.load(tmp_path / "tagger.tge", "cpu")
    assert_zero_at_padding(engine, tagger(), awkward())
    engine.refit(tagger(seed=1))
    assert_zero_at_padding(engine, tagger(seed=1), awkward())


def test_a_model_with_no_mask_warns_and_a_bad_value_is_refused():
    with pytest.warns(UserWarning, match="skip_padding has no effect"):
        tg.compile(models.resnet(size=8), device="cpu", check=False, skip_padding=True)
    with pytest.raises(tg.InputError, match="give True or False"):
        tg.compile(tagger(), device="cpu", skip_padding="no")
