"""Files that the last release wrote, with its answers beside them."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tensorgraft as tg
from tensorgraft.cli.main import app
from tensorgraft.runtime.engine.archive import VERSION
from tensorgraft.runtime.plan import Kernel

FILES = Path(__file__).with_name("format_2")


def error(engine, name):
    with np.load(FILES / f"{name}.npz") as arrays:
        return np.linalg.norm(engine(arrays["in:x"]) - arrays["out:0"]) / np.linalg.norm(arrays["out:0"])


def test_a_cpu_build_runs_as_it_is():
    engine = tg.load(FILES / "cnn-cpu-int8.tge", "cpu", build_at_runtime=False, fallback=False)
    assert engine.summary().precision == "int8"
    assert error(engine, "cnn-cpu-int8") < 0.03


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gpu_build_is_made_again_from_its_recipe(device):
    assert error(tg.load(FILES / "sizes-sm90-fp16.tge", device, fallback=False), "sizes-sm90-fp16") < 0.01


def test_the_command_line_brings_a_file_up_to_date(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tensorgraft.backends.cuda.build.compile_all",
        lambda texts, _: {text: Kernel("", text.encode(), 0, 0) for text in texts},
    )
    new = tmp_path / "new.tge"
    command = ["build", str(FILES / "sizes-sm90-fp16.tge"), "--device", "cpu", "-o", str(new)]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    with zipfile.ZipFile(new) as archive:
        assert json.loads(archive.read("engine.json"))["version"] == VERSION
    [built] = tg.load(new, "cpu").builds
    assert (built.target, built.variant.outdated, len(built.summary.sizes)) == ("sm_90", False, 3)
    assert built.variant.steps[0].kernels


def test_a_calibration_still_matches_its_model():
    options = {"calibration": FILES / "cnn.tgc", "precision": "int8", "device": "cpu", "check": False}
    assert error(tg.compile(FILES / "cnn.onnx", **options), "cnn-cpu-int8") < 0.05
