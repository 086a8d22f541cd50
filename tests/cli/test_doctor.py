import json

import llvmlite
import numpy as np
import pytest
from typer.testing import CliRunner

from tensorgraft.cli.main import app
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.engine.engine import Engine


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    return result.exit_code, result.stdout


def test_it_says_why_an_old_gpu_is_passed_over_and_tests_the_cpu(standin):
    standin.version, standin.cards[0].name, standin.cards[0].capability = 12020, "Tesla T4", (7, 5)
    status, text = doctor("--json")
    report = json.loads(text)
    facts = report["machine"]
    assert (facts["Driver"], facts["numpy"]) == ("supports CUDA 12.2", np.__version__)
    assert facts["cuda:0"].startswith("Tesla T4, sm_75")
    assert facts["device=auto"].startswith("cpu. cuda:0 (Tesla T4): Kernels cannot be built for 'sm_75'")
    assert {each["precision"]: each["passed"] for each in report["self_test"]} == {"fp32": True, "int8": True}
    assert (status, report["device"]) == (0, "cpu")


def test_a_broken_driver_is_reported_with_the_other_facts(standin):
    standin.init_error = "SYSTEM_DRIVER_MISMATCH"
    status, text = doctor()
    assert status == 1
    assert all(words in text for words in ("onnxruntime", "supports CUDA 13.0", "FAILED", "(803)"))


@pytest.mark.parametrize("name", [*(each.name for each in isa.supported()[-1:]), "none", "mmx"])
def test_it_names_the_instruction_set_that_kernels_are_generated_for(name, monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_ISA", name)
    status, text = doctor("--device", "cpu", "--json")
    facts = json.loads(text)["machine"]
    assert name in facts["CPU kernels"] and facts["llvmlite"] == llvmlite.__version__
    assert status == (name == "mmx")


def test_wrong_answers_fail_the_self_test(monkeypatch):
    answer = Engine.__call__
    monkeypatch.setattr(Engine, "__call__", lambda engine, x: answer(engine, x[::-1]))
    status, text = doctor("--device", "cpu")
    assert (status, text.count("FAILED  relative error")) == (1, 2)


@pytest.mark.gpu
def test_the_kernels_pass_the_self_test():
    status, text = doctor()
    assert (status, text.count("passed")) == (0, 3), text
    assert "Self-test on cuda:0" in text
