import inspect
import subprocess
import sys

import pytest

import tensorgraft as tg

HEAVY = {"onnx", "onnx_ir", "onnxscript", "onnxruntime", "triton", "torch", "sympy", "rich", "PIL", "jinja2"}


def test_the_public_names_are_these():
    assert dir(tg) == [
        *("AccuracyError", "Calibration", "CalibrationError", "DeviceError", "Engine", "FileError"),
        *("InputError", "LiveCalibration", "ModelError", "OutOfMemoryError", "Preprocessing", "Summary"),
        *("TensorType", "TensorgraftError", "calibrate", "compare", "compile", "custom_op", "export", "load"),
        *("ops", "report", "transfer"),
    ]
    assert all(getattr(tg, name) for name in tg.__all__)
    assert tg.transfer.TransferManager


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="optimise"):
        _ = tg.optimise


def test_ray_asks_for_its_extra():
    script = "import sys, tensorgraft; sys.modules['ray'] = None; tensorgraft.ray"
    assert (
        "'ray' extra" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_every_error_is_a_tensorgraft_error():
    assert all(
        issubclass(getattr(tg, name), tg.TensorgraftError) for name in dir(tg) if name.endswith("Error")
    )


def test_compile_keeps_its_signature():
    parameters = inspect.signature(tg.compile).parameters
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    assert positional == ["model", "example_inputs"]
    defaults = {
        **dict.fromkeys(("example_inputs", "calibration", "target", "shapes", "inputs", "outputs")),
        **{"precision": "auto", "device": "auto", "min_segment_size": 3, "check": True},
    }
    assert {name: parameters[name].default for name in defaults} == defaults
    assert all(f"{name}:" in tg.compile.__doc__ for name in parameters)


@pytest.mark.parametrize(
    "use", ["import tensorgraft as tg; tg.load, tg.Summary", "import tensorgraft.cli.main"]
)
def test_loading_and_the_command_line_start_without_the_compiler(use):
    script = f"import sys; {use}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not HEAVY & set(loaded.split())


@pytest.mark.parametrize("arguments", [["-c", "import tensorgraft"], ["-m", "tensorgraft", "--help"]])
def test_importing_and_asking_for_help_load_nothing_slow(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "tensorgraft" in loaded
    assert not (HEAVY | {"numpy", "cuda"}) & loaded


def test_the_library_logs_nothing_until_it_is_asked_to():
    script = """
import logging, tensorgraft
log = logging.getLogger("tensorgraft.runtime.engine")
log.warning("unasked")
logging.basicConfig()
log.warning("asked")
"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert found.stderr == "WARNING:tensorgraft.runtime.engine:asked\n"
