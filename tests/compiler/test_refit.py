import threading

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import tensorgraft as tg
from tests import models, networks
from tests.backends.cpu.running import needs_kernels
from tests.manual.stand_ins import tuned

MODEL = networks.chain(depth=3)
TUNED = tuned(MODEL)
DATA = networks.data(MODEL)


def int8(**options):
    return tg.compile(MODEL, calibration=DATA, precision="int8", **{"device": "cpu"} | options)


def scaled(model, factor):
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    weight = changed.graph.initializer[0]
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(factor)).tobytes()
    return changed


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_loaded_engine_takes_new_weights_with_its_own_kernels(device, tmp_path, monkeypatch):
    int8(device=device).save(path := tmp_path / "model.tge", lean=True)
    engine = tg.load(path, device)
    for name in ("build.compile_all", "autotune.measure"):
        monkeypatch.setattr(f"tensorgraft.backends.cuda.{name}", None)
    (before,) = engine.builds[0].variant.steps
    engine.refit(TUNED, check=DATA)
    (after,) = engine.builds[0].variant.steps
    assert [[x.kernel for x in s.launches] for s in after.schedules] == [
        [x.kernel for x in s.launches] for s in before.schedules
    ]
    assert engine.summary().check.status == "passed"
    assert networks.error(engine, TUNED, DATA[:2]) < 0.05 < networks.error(engine, MODEL, DATA[:2])


def test_weights_that_outgrow_the_scales_are_calibrated_again(tmp_path):
    engine, louder = int8(), scaled(TUNED, 8)
    engine.refit(louder, check=iter(np.split(DATA, 8)))
    assert engine.summary().mac_fraction == {"int8": 1} and networks.error(engine, louder, DATA) < 0.05
    engine.save(tmp_path / "model.tge")
    assert_array_equal(tg.load(tmp_path / "model.tge", "cpu")(DATA), engine(DATA))


@needs_kernels
@pytest.mark.parametrize("first", [True, False])
def test_a_refit_on_another_kind_of_processor_is_checked_for_that_one(first, tmp_path, monkeypatch):
    def choose(kernels):
        monkeypatch.setenv("TENSORGRAFT_ISA", "" if kernels else "none")

    choose(first)
    int8().save(path := tmp_path / "model.tge")
    choose(not first)
    engine = tg.load(path, "cpu")
    engine.refit(TUNED, check=DATA)
    assert (engine.summary().mac_fraction, engine.summary().check.status) == ({"int8": 1}, "passed")
    engine.save(path)
    recipe = tg.load(path, "cpu").recipe.parsed
    assert recipe.checked_by == ("onnxruntime" if first else "cpu")
    assert recipe.build("cpu", None, {"x": DATA.shape})[1].mac_fraction == {"int8": 1}
    assert networks.error(engine, TUNED, DATA) < 0.05


def test_names_may_differ_and_the_engine_keeps_its_own():
    renamed = onnx.compose.add_prefix(TUNED, "other/")
    engine = int8(layer_precisions={"layer0": "fp32"})
    engine.refit(renamed, check={"x": DATA})
    assert engine.summary().layers[0].precision == "fp32" and networks.error(engine, TUNED, DATA) < 0.05


def test_a_cut_and_uint8_inputs_are_made_again():
    model, steps = models.resnet(size=8), tg.Preprocessing(mean=0.5, std=0.25)
    options = {"outputs": model.graph.node[-2].output[0], "uint8_images": True, "preprocessing": steps}
    engine, pixels = (
        tg.compile(model, device="cpu", **options),
        np.uint8(DATA[:2, :8, :, :3].repeat(2, 2)[:, :, :8]),
    )
    engine.refit(tuned(model))
    assert_array_equal(engine(pixels), tg.compile(tuned(model), device="cpu", **options)(pixels))


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        (networks.chain(depth=4), {"check": DATA}, tg.ModelError, "architecture"),
        (TUNED, {}, tg.CalibrationError, "check=False"),
        (scaled(TUNED, 8), {"check": DATA[:1]}, tg.AccuracyError, "new scales"),
        ("absent.onnx", {"check": False}, tg.ModelError, "does not exist"),
    ],
)
def test_a_failed_refit_leaves_the_engine_as_it_was(model, options, error, cause):
    engine = int8()
    before = engine(DATA), engine.summary()
    with pytest.raises(error, match=cause):
        engine.refit(model, **options)
    assert_array_equal(engine(DATA), before[0])
    assert engine.summary() == before[1]


def test_calls_in_flight_finish_on_the_old_weights(monkeypatch):
    engine, go = int8(), threading.Event()
    old, finish = engine(DATA), engine._dispatcher._finish
    monkeypatch.setattr(engine._dispatcher, "_finish", lambda *arguments: go.wait() and finish(*arguments))
    futures = [engine.submit(DATA) for _ in range(5)]
    try:
        engine.refit(TUNED, check=False)
        assert networks.error(engine, TUNED, DATA) < 0.05 and engine.summary().check.status == "unchecked"
    finally:
        go.set()
    for future in futures:
        assert_array_equal(future.result(), old)
