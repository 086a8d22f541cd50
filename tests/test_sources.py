"""No public function writes over a file that its result was made from."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tests import networks

MODEL = networks.chain(depth=2)
BUILD = {"calibration": "data", "precision": "int8", "check": False}
INPUTS = ["model.onnx", "weights", "link.onnx", "data/a.npy", "elsewhere.npy"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.ModelProto.FromString(MODEL.SerializeToString()), "model.onnx", **apart)
    Path("link.onnx").symlink_to("model.onnx")
    Path("data").mkdir()
    np.save("data/a.npy", networks.data(MODEL))
    np.save("elsewhere.npy", -networks.data(MODEL))
    Path("data/b.npy").symlink_to("../elsewhere.npy")


def assert_spares(write, paths):
    for path in paths:
        before = Path(path).read_bytes()
        with pytest.raises(tg.FileError, match="also an input"):
            write(path)
        assert Path(path).read_bytes() == before


def test_an_export_spares_the_model_and_the_data():
    assert_spares(lambda path: tg.export("model.onnx", path, **BUILD), INPUTS)
    for _ in range(2):
        tg.export("model.onnx", "data/int8.onnx", **BUILD)


def test_a_calibration_spares_them():
    calibration = tg.calibrate("model.onnx", "data")
    assert_spares(calibration.merge(calibration).save, INPUTS)
    calibration.save("model.tgc")
    tg.Calibration.load("model.tgc").merge(calibration).save("model.tgc")
    engine = tg.compile("model.onnx", device="cpu", **BUILD | {"calibration": "model.tgc"})
    assert_spares(engine.save, ["model.tgc"])


def test_an_engine_spares_them_and_replaces_only_its_own_file():
    engine = tg.compile("model.onnx", device="cpu", **BUILD)
    for write in (engine.save, lambda path: tg.export(engine, path), lambda path: tg.report(engine, path)):
        assert_spares(write, INPUTS)
    engine.save("model.tge")
    loaded = tg.load("model.tge", "cpu")
    assert_spares(lambda path: tg.export(loaded, path, format="tensorrt-cache"), ["model.tge"])
    assert_spares(lambda path: tg.report(loaded, path, "elsewhere.npy"), ["model.tge", "elsewhere.npy"])
    loaded.save("model.tge")
