import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

from tensorgraft.cli.main import app
from tests import models, networks

MODEL = networks.segmented()
MODEL.graph.node[4].name = "[bold]lrn[/nothing]"
DATA = networks.data(MODEL)


def tensorgraft(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def parsed(line):
    result = tensorgraft(f"{line} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.save("data.npy", DATA)


@pytest.fixture
def built():
    return parsed("build model.onnx --calibration data.npy --precision int8 --device cpu -o model.tge")


def test_build_reports_what_inspect_finds_in_the_file(built):
    assert built["mac_fraction"] == {"int8": 1}
    assert parsed("inspect model.tge") == {"builds": [built]}


def test_names_from_the_model_are_printed_as_they_are(built):
    assert "[bold]lrn[/nothing]" in tensorgraft("inspect model.tge --layers").stdout


@pytest.mark.parametrize("inputs", ["data.npy", "x=data.npy", "named.npz", "unnamed.npz"])
def test_run_writes_the_outputs(built, inputs):
    np.savez("named.npz", x=DATA)
    np.savez("unnamed.npz", DATA)
    assert parsed(f"run model.tge {inputs} --device cpu -o out.npz")["outputs"]["y"]["shape"] == [64, 8, 6, 6]
    with np.load("out.npz") as found:
        np.testing.assert_allclose(found["y"], models.run(MODEL, {"x": DATA})["y"], atol=0.25)


def test_run_gives_each_array_to_the_input_that_it_is_named_for():
    b = models.Builder()
    onnx.save(b.model(b.op("Sub", b.input("a", (1,)), b.input("b", (1,)), outputs=["y"])), "minus.onnx")
    parsed("build minus.onnx --device cpu -o model.tge")
    np.savez("five.npz", [5.0])
    np.savez("one.npz", other=[1.0])
    np.savez("mixed.npz", [5.0], b=[1.0])
    for inputs in ("b=one.npz a=five.npz", "b=mixed.npz a=five.npz"):
        assert parsed(f"run model.tge {inputs} --device cpu")["outputs"]["y"]["max"] == 4
    assert "Some inputs are named" in tensorgraft("run model.tge mixed.npz").stderr
    assert "none is named 'a'" in tensorgraft("run model.tge a=mixed.npz b=one.npz").stderr


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ("model.onnx --example x=data.npy", "data.npy"),
        ("model.onnx --calibration .", "data.npy"),
        ("apart.onnx", "weights"),
        ("net-0000.params", "net-0000.params"),
    ],
)
def test_no_part_of_an_input_is_replaced(arguments, part):
    apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("model.onnx"), "apart.onnx", **apart)
    Path("net-0000.params").touch()
    assert "also an input" in tensorgraft(f"build {arguments} -o {part}").stderr


def test_an_older_result_beside_the_data_is_replaced():
    Path("model.tgc").touch()
    assert parsed("calibrate model.onnx --calibration . -o model.tgc")["samples"] == 64


def test_bench_times_each_batch_size(built):
    timings = parsed("bench model.tge --batch 1 --batch 3 --seconds 0 --device cpu")["timings"]
    assert [timing["batch"] for timing in timings] == [1, 3]


def test_bench_times_each_layer(built):
    (profile,) = parsed("bench model.tge --layers --batch 3 --seconds 0 --device cpu")["profiles"]
    assert profile["shapes"] == {"x": [3, 4, 6, 6]}
    assert "[bold]lrn[/nothing]" in [kernel["name"] for kernel in profile["kernels"]]


def test_inspect_writes_a_page_but_not_over_the_engine(built):
    assert tensorgraft("inspect model.tge --html page.html --data data.npy --device cpu").exit_code == 0
    assert "[bold]lrn[/nothing]" in Path("page.html").read_text()
    assert "also an input" in tensorgraft("inspect model.tge --html model.tge").stderr
    assert "Add --html" in tensorgraft("inspect model.tge --data data.npy").stderr


def test_each_verbose_flag_logs_more():
    line = "build model.onnx --device cpu -o model.tge --json"
    quiet, steps, detail = (tensorgraft(f"{flag} {line}") for flag in ("", "-v", "-vv"))
    assert quiet.stderr == "" and quiet.stdout == steps.stdout == detail.stdout
    assert "Building for cpu" in steps.stderr and "lrn" not in steps.stderr
    assert "[bold]lrn[/nothing]" in detail.stderr


def test_check_fails_an_engine_beyond_the_tolerance(built):
    assert parsed("check model.tge --data data.npy --device cpu")["passed"]
    result = tensorgraft("check model.tge --data data.npy --device cpu --tolerance 1e-6")
    assert (result.exit_code, "FAILED" in result.stdout) == (1, True)


def test_a_calibration_file_serves_build_and_export():
    assert parsed("calibrate model.onnx --calibration data.npy -o model.tgc")["samples"] == 64
    options = "model.onnx --calibration model.tgc --pin conv0=fp32"
    summary = parsed(f"build {options} --precision int8 --device cpu --check-data data.npy -o model.tge")
    assert (summary["check"]["status"], summary["segments"][0]["layers"][0]["precision"]) == (
        "passed",
        "fp32",
    )
    assert (
        parsed(f"export {options} --no-check --format tensorrt-cache -o cache")["check"]["status"]
        == "unchecked"
    )
    assert Path("cache").read_text().startswith("TRT-")
    assert parsed("export model.tge -o qdq.onnx") == summary


def test_images_are_prepared_as_the_options_say():
    onnx.save(models.resnet(), "resnet.onnx")
    Path("images").mkdir()
    for index, image in enumerate(np.random.default_rng(0).integers(0, 256, (8, 40, 50, 3), np.uint8)):
        Image.fromarray(image).save(f"images/{index}.png")
    options = "--resize 36 --crop 32x32 --mean 0.4,0.5,0.6 --std 0.25 --uint8-images"
    options += " --shape 1x32x32x3:2x32x32x3:4x32x32x3"
    result = tensorgraft(f"build resnet.onnx --calibration images {options} --device cpu -o model.tge --json")
    assert json.loads(result.stdout)["shapes"] == {"x": ["batch", 32, 32, 3]}
    assert result.stderr.startswith("Warning: ")


def test_a_model_with_free_sizes_is_saved_unbuilt_and_still_runs():
    onnx.save(networks.chain(depth=2, width=4, shape=("n", 4, "h", "w")), "free.onnx")
    assert "first call" in tensorgraft("build free.onnx --device cpu -o model.tge").stdout
    assert parsed("run model.tge data.npy --device cpu")["outputs"]["y"]["shape"] == [64, 4, 6, 6]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build absent.onnx -o out", "does not exist"),
        ("build truncated.onnx -o out", "truncated"),
        ("build data.npy -o out", "ONNX"),
        ("build model.onnx -o model.onnx", "also an input"),
        ("build model.onnx -o link.onnx", "also an input"),
        ("build absent.onnx -o absent/out", "Cannot write"),
        ("build model.onnx -o .", "folder"),
        ("build model.onnx -o out --device cuda:99", "GPU"),
        ("build model.onnx -o out --precision int8", "needs calibration data"),
        ("build model.onnx -o out --calibration empty.npy", "empty"),
        ("build model.onnx -o out --calibration nan.npy", "NaN"),
        ("build model.onnx -o out --calibration absent", "does not exist"),
        ("build model.onnx -o out --calibration wide.npy", "expects (batch, 4, 6, 6)"),
        ("build model.onnx -o out --shape y=1x4x6x6", "no input named 'y'"),
        ("build model.onnx -o out --shape large", "whole numbers"),
        ("build model.onnx -o out --shape 1x4x6x6 --shape 2x4x6x6", "name each input once"),
        ("build model.onnx -o out --mean grey", "--mean"),
        ("build model.onnx -o out --pin conv0", "--pin"),
        ("run model.onnx data.npy -o out", "engine file"),
        ("run model.tge absent.npy -o out", "does not exist"),
        ("run model.tge model.onnx -o out", "NumPy"),
        ("run model.tge y=data.npy -o out", "no input 'y'"),
        ("run model.tge x=wide.npy x=data.npy -o out", "given twice"),
        ("run model.tge wide.npy -o out", "expects (batch, 4, 6, 6)"),
        ("run model.tge whole.npy -o out", "int64"),
        ("run model.tge data.npy -o model.tge", "also an input"),
        ("inspect absent.tge", "Cannot read"),
        ("export model.tge --calibration data.npy -o out", "applies to a model"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(line, cause):
    parsed("build model.onnx --device cpu -o model.tge")
    Path("truncated.onnx").write_bytes(Path("model.onnx").read_bytes()[:500])
    Path("link.onnx").symlink_to("model.onnx")
    for name, array in {
        "empty": DATA[:0],
        "nan": DATA * np.nan,
        "wide": DATA[..., :5],
        "whole": DATA.astype(int),
    }.items():
        np.save(name, array)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = tensorgraft(f"{line} --json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ")
    assert cause in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_help_lists_the_commands(monkeypatch):
    monkeypatch.undo()
    text = subprocess.run(
        [sys.executable, "-m", "tensorgraft", "--help"], capture_output=True, text=True
    ).stdout
    assert all(name in text for name in ("build", "run", "bench", "inspect", "check", "calibrate", "export"))
