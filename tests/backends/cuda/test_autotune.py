"""Autotuning through its real timing process, on a stand-in driver."""

import itertools

import pytest

from tensorgraft.backends.cuda import autotune, targets, timing
from tensorgraft.backends.cuda import build as building
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.errors import DeviceError
from tensorgraft.ir.expression import RESULT, apply
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.runtime.cuda.driver import open_gpu
from tensorgraft.runtime.plan import Grid, Kernel
from tests.backends.cuda import programs

pytest.importorskip("triton")


@pytest.fixture
def chosen(standin, monkeypatch, tmp_path):
    """Builds one convolution, whose tactics behave as given in turn, and returns what the chosen one does."""
    monkeypatch.setenv("TENSORGRAFT_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "PROCESS", "tests.backends.cuda.standin_timer")
    monkeypatch.setattr(timing, "HUNG_SECONDS", 3)

    def build(*behaviours):
        kinds, kernels = itertools.chain(behaviours, itertools.repeat(behaviours[-1])), {}

        def compile_all(texts, target):
            texts = list(texts)
            kernels.update({t: Kernel(next(kinds), t.encode(), 128, 0) for t in texts if t not in kernels})
            return {text: kernels[text] for text in texts}

        monkeypatch.setattr(autotune, "compile_all", compile_all)
        monkeypatch.setattr(building, "compile_all", compile_all)
        b = programs.Builder(FLOAT32)
        y = b.conv(b.port(4, 4, 64), 64)
        program = programs.Program(b.tensors, tuple(b.layers), tuple(b.inputs), (y,), True)
        [plan] = building.build([program], target="sm_90", gpu=open_gpu(0), batches=(1, 1, 1))
        [kernel] = plan.kernels.values()
        return kernel.entry

    return build


def test_the_fastest_tactic_wins_after_one_hangs_and_one_faults(chosen, caplog):
    assert chosen("hangs", "faults", "slow", "quick", "slow") == "quick"
    assert "no answer within 3 s" in caplog.text and "CUDA_ERROR_ILLEGAL_ADDRESS" in caplog.text


def test_a_gpu_on_which_kernels_keep_faulting_is_an_error(chosen, monkeypatch):
    monkeypatch.setattr(autotune, "_MOST_FAILURES", 1)
    with pytest.raises(DeviceError, match=r"ILLEGAL_ADDRESS.*tensorgraft doctor"):
        chosen("faults")


def test_without_a_second_context_the_cost_model_chooses(chosen, monkeypatch, caplog):
    monkeypatch.setenv("CONTEXT_ERROR", "DEVICE_UNAVAILABLE")
    assert chosen("slow", "quick") == "slow"
    assert "without timing" in caplog.text and "exclusive" in caplog.text


def test_layers_of_one_size_with_other_epilogues_do_not_share_a_timing():
    b = programs.Builder("int8")
    x = b.input(4, 4, 64)
    results = [b.conv(x, 64, epilogue=each) for each in (RESULT, RESULT, apply("Gelu", RESULT))]
    starts = options(Storage(b.program(*results), flexible=False), targets.find("sm_80"))
    plain, twin, gelu = (jobs[0] for jobs in starts[1:4])
    assert plain.workload == gelu.workload
    assert plain.timing_key == twin.timing_key != gelu.timing_key


def test_only_a_persistent_grid_follows_the_sm_count_of_the_gpu_that_runs_it():
    persistent, ordinary = Grid(128 * 1000, 128, 1, most=132), Grid(128 * 1000, 128, 1)
    assert [persistent.blocks(1, (), count) for count in (16, 114, 144, 2000)] == [16, 114, 144, 1000]
    assert ordinary.blocks(1, (), 114) == 1000
