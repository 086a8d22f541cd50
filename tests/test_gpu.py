"""The whole path on a real GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.runtime.device import resolve
from tests import models, networks

pytestmark = pytest.mark.gpu

MODEL = models.resnet(width=16)
# Images differ in colour. White noise alone would average out to nearly the same logits for all.
DATA = networks.data(MODEL) + np.random.default_rng(0).standard_normal((64, 3, 1, 1), np.float32)
IMPORTABLE = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}  # from any folder


@pytest.mark.parametrize(
    ("precision", "runs_in", "tolerance"),
    [
        ("fp32", "fp32", 1e-5),
        ("auto", "tf32", 5e-3),
        ("fp16", "fp16", 5e-3),
        ("bf16", "bf16", 2e-2),
        ("int8", "int8", 5e-2),
    ],
)
def test_each_precision_is_close_to_float_at_any_batch(precision, runs_in, tolerance):
    calibration = DATA if precision == "int8" else None
    engine = tg.compile(
        MODEL, calibration=calibration, precision=precision, device="cuda", shapes=(4, 3, 32, 32)
    )
    assert engine.summary().mac_fraction[runs_in] > 0.9
    assert not engine.summary().fallbacks
    for batch in (1, 4, 19):
        assert networks.error(engine, MODEL, DATA[:batch]) < tolerance


def test_auto_times_its_candidates_and_checks_the_winner():
    engine = tg.compile(MODEL, calibration=DATA, device="cuda", shapes=(4, 3, 32, 32))
    assert "Timed at batch 4" in engine.summary().notes[0]
    assert engine.summary().check.status != "unchecked"
    assert networks.error(engine, MODEL, DATA) < 0.05


def test_the_check_repairs_the_real_engine():
    model = networks.hostile()
    engine = tg.compile(model, calibration=networks.data(model), precision="int8", device="cuda")
    assert "layer3" in engine.summary().check.raised
    assert engine.summary().check.detail.startswith("the engine")
    assert networks.error(engine, model, networks.data(model, seed=2)) < 0.05


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_segments_and_the_host_take_turns(precision):
    model = networks.segmented()
    engine = tg.compile(model, precision=precision, device="cuda")
    assert networks.error(engine, model, networks.data(model)) < 5e-3


def test_uint8_images_are_normalised_on_the_gpu():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    steps = tg.Preprocessing(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    engine = tg.compile(MODEL, precision="fp32", device="cuda", uint8_images=True, preprocessing=steps)
    x = ((pixels / 255 - steps.mean) / steps.std).transpose(0, 3, 1, 2).astype(np.float32)
    np.testing.assert_allclose(engine(pixels), models.run(MODEL, {"x": x})["logits"], atol=1e-4)


@pytest.mark.parametrize("ahead", [False, True])
def test_a_saved_engine_answers_in_a_process_with_no_compiler(tmp_path, ahead):
    place = {"target": resolve("cuda").target} if ahead else {"device": "cuda"}
    engine = tg.compile(MODEL, calibration=DATA, precision="int8", shapes=(4, 3, 32, 32), **place)
    engine.save(tmp_path / "model.tge")
    np.save(tmp_path / "x.npy", DATA[:4])
    script = (
        "import sys, numpy as np, tensorgraft as tg;"
        "np.save('y.npy', tg.load('model.tge')(np.load('x.npy')));"
        "assert not {'triton', 'torch', 'onnx', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, env=IMPORTABLE)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), engine(DATA[:4]))
