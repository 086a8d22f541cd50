import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tests import models, networks

MODEL = networks.chain(depth=3)
DATA = networks.data(MODEL)


def distance(path, reference):
    actual = models.run(onnx.load(path), {"x": DATA[:4]})["y"]
    return np.linalg.norm(actual - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_an_exported_engine_agrees_with_it_in_onnx_runtime(tmp_path, device):
    tg.compile(MODEL, calibration=DATA, precision="int8", device=device).save(tmp_path / "e")
    engine = tg.load(tmp_path / "e", device)
    assert tg.export(engine, tmp_path / "q.onnx") == engine.summary()
    onnx.checker.check_model(tmp_path / "q.onnx", full_check=True)
    assert distance(tmp_path / "q.onnx", engine(DATA[:4])) < 3e-3


def test_the_symmetric_form_has_no_zero_points_and_is_checked_in_that_form(tmp_path):
    model = networks.chain(depth=4, gains={1: np.geomspace(1, 300, 16)})
    assert not tg.export(model, tmp_path / "q.onnx", calibration=DATA).check.raised
    assert "layer2" in tg.export(model, tmp_path / "q.onnx", calibration=DATA, symmetric=True).check.raised
    assert distance(tmp_path / "q.onnx", models.run(model, {"x": DATA[:4]})["y"]) < 0.05
    graph = onnx.load(tmp_path / "q.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            assert (constants[node.input[1]].size, constants[node.input[2]].any()) == (1, False)


def test_a_symmetric_export_of_an_engine_is_checked_again_or_refused(tmp_path):
    model, path = networks.chain(depth=4, gains={1: np.geomspace(1, 300, 16)}), tmp_path / "q.onnx"
    engine = tg.compile(model, calibration=DATA, precision="int8", device="cpu")
    with pytest.raises(tg.CalibrationError, match="other scales"):
        tg.export(engine, path, symmetric=True)
    assert not path.exists()
    assert tg.export(engine, path, symmetric=True, check=False).check.status == "unchecked"
    assert "layer2" in tg.export(engine, path, symmetric=True, check=DATA).check.raised
    assert distance(path, models.run(model, {"x": DATA[:4]})["y"]) < 0.05


def test_a_qdq_model_compiles_to_int8_with_its_own_scales(tmp_path):
    tg.export(MODEL, tmp_path / "q.onnx", calibration=DATA, symmetric=True)
    engine = tg.compile(tmp_path / "q.onnx", device="cpu")
    assert engine.summary().mac_fraction == {"int8": 1}
    assert distance(tmp_path / "q.onnx", engine(DATA[:4])) < 5e-3


def test_a_tensorrt_cache_is_written_and_read_back(tmp_path):
    tg.export(MODEL, tmp_path / "cache", calibration=DATA, format="tensorrt-cache")
    with pytest.raises(tg.CalibrationError, match="check=False"):
        tg.compile(MODEL, calibration=tmp_path / "cache", device="cpu")
    engine = tg.compile(MODEL, calibration=tmp_path / "cache", precision="int8", device="cpu", check=False)
    assert (engine.summary().mac_fraction, engine.summary().check.status) == ({"int8": 1}, "unchecked")
    assert networks.error(engine, MODEL, DATA) < 0.05


def test_a_float_engine_has_nothing_to_export(tmp_path):
    with pytest.raises(tg.CalibrationError, match="no scales"):
        tg.export(tg.compile(MODEL, device="cpu"), tmp_path / "q.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("option", "value"), [("precision", "fp16"), ("device", "cpu")])
def test_an_option_that_an_export_cannot_follow_is_named(tmp_path, option, value):
    with pytest.raises(tg.InputError, match=option):
        tg.export(MODEL, tmp_path / "q.onnx", calibration=DATA, **{option: value})


def test_an_engine_that_is_not_in_8_bits_says_that_its_export_has_no_pairs(tmp_path):
    model = networks.chain(depth=2)
    calibration = tg.calibrate(model, networks.data(model))
    engine = tg.compile(model, calibration=calibration, precision="fp32", device="cpu")
    assert "no Q/DQ" in tg.export(engine, tmp_path / "model.onnx").notes[-1]
