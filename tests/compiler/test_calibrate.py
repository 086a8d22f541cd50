from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorgraft as tg
from tests import models, networks

MODEL = networks.chain(depth=3)
DATA = networks.data(MODEL, 96)


@pytest.mark.parametrize(
    ("device", "method"), [("cpu", "entropy"), ("cpu", "minmax"), ("interpreter", "auto")]
)
def test_a_saved_calibration_builds_what_its_data_builds(tmp_path, device, method):
    tg.calibrate(MODEL, DATA).save(tmp_path / "model.tgc")
    options = {"precision": "int8", "device": device, "method": method, "check": False}
    saved, direct = (
        tg.compile(MODEL, calibration=data, **options) for data in (tmp_path / "model.tgc", DATA)
    )
    np.testing.assert_array_equal(saved(DATA[:2]), direct(DATA[:2]))


def test_another_models_calibration_is_refused():
    with pytest.raises(tg.CalibrationError, match="another model"):
        tg.compile(networks.chain(depth=4), calibration=tg.calibrate(MODEL, DATA), device="cpu")


def test_live_traffic_gets_float_answers_and_then_gives_a_checked_int8_engine():
    live, plain = tg.LiveCalibration(MODEL), tg.compile(MODEL, device="cpu")
    calls = np.split(DATA, [1, 1, 3, 10, 11, 30, 60])
    with ThreadPoolExecutor(4) as threads:
        for x, answer in zip(calls, threads.map(live, calls), strict=True):
            np.testing.assert_array_equal(answer, plain(x))
    assert live.calibration().samples == 72

    engine = live.compile(device="cpu")
    assert (engine.summary().precision, engine.summary().check.status) == ("int8", "passed")
    assert "24 samples" in engine.summary().check.detail
    assert networks.error(engine, MODEL, DATA) < 0.05
    assert list(live.run({"x": DATA[:1]})) == ["y"]


def test_a_live_call_that_is_not_finite_is_answered_and_not_recorded():
    live = tg.LiveCalibration(MODEL)
    assert live(np.full_like(DATA[:8], np.nan)).shape == DATA[:8].shape
    with pytest.raises(tg.CalibrationError, match="empty"):
        live.compile(device="cpu")


def test_a_batch_whose_inputs_share_no_first_axis_is_said_to_be_one_sample():
    b = models.Builder()
    model = b.model(b.op("Mul", b.gemm(b.input("x", ("batch", 4)), 4, 4), b.input("gain", ())))
    with pytest.raises(tg.CalibrationError, match="differ in their first axis"):
        tg.calibrate(model, {"x": np.eye(40, 4), "gain": 2.0})


def test_an_unknown_option_of_a_live_calibration_gets_a_message():
    with pytest.raises(tg.InputError, match="Did you mean 'outputs'"):
        tg.LiveCalibration(MODEL, output="y")
