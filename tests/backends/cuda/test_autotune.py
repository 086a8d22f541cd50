"""Autotuning through its real timing process, mostly on a stand-in driver."""

import itertools

import numpy as np
import pytest

from tensorgraft.backends.cuda import autotune, short_list, targets, timing
from tensorgraft.backends.cuda import build as building
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.errors import DeviceError
from tensorgraft.ir.expression import RESULT, apply
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.runtime.cuda.driver import check, cu, open_gpu
from tensorgraft.runtime.plan import Kernel, Launch
from tests.backends.cuda import programs, test_tma_gemm
from tests.backends.cuda.running import run
from tests.backends.cuda.test_kernels import each_way

pytest.importorskip("triton")

NANOSECONDS = {"quick": 0, "slow": 200_000, "hangs": 500_000_000}  # each of a trial's 48 launches


def behaving(kind, number):
    """A kernel in PTX for a real GPU. The stand-in goes by its name."""
    spin = f"""mov.u64 end, %globaltimer; add.u64 end, end, {NANOSECONDS.get(kind)};
        again: mov.u64 now, %globaltimer; setp.lt.u64 early, now, end; @early bra again;"""
    ptx = f""".version 7.0\n.target sm_80\n.address_size 64\n// {number}\n.visible .entry {kind}() {{
        .reg .u64 now, end; .reg .pred early; {"trap;" if kind == "faults" else spin} ret; }}\n\0"""
    return Kernel(kind, ptx.encode(), 128, 0)


@pytest.fixture
def on_standin(standin, monkeypatch):
    monkeypatch.setattr(timing, "PROCESS", "tests.backends.cuda.standin_timer")


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """Builds one convolution, whose tactics behave as given in turn, and returns what the chosen one does."""
    monkeypatch.setenv("TENSORGRAFT_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "HUNG_SECONDS", 3)
    monkeypatch.setattr(short_list, "MOST_EACH", 5)

    def build(*behaviours):
        kinds, kernels = itertools.chain(behaviours, itertools.repeat(behaviours[-1])), {}

        def compile_all(texts, target):
            texts = list(texts)
            kernels.update({t: behaving(next(kinds), len(kernels)) for t in texts if t not in kernels})
            return {text: kernels[text] for text in texts}

        monkeypatch.setattr(autotune, "compile_all", compile_all)
        monkeypatch.setattr(building, "compile_all", compile_all)
        b = programs.Builder(FLOAT32)
        y = b.conv(b.port(4, 4, 64), 64)
        program = programs.Program(b.tensors, tuple(b.layers), tuple(b.inputs), (y,), True)
        [plan] = building.build([program], target="sm_90", gpu=open_gpu(0))
        [kernel] = plan.kernels.values()
        return kernel.entry

    return build


def test_the_fastest_tactic_wins_after_one_hangs_and_one_faults(on_standin, chosen, caplog):
    assert chosen("hangs", "faults", "slow", "quick", "slow") == "quick"
    assert "no answer within 3 s" in caplog.text and "CUDA_ERROR_ILLEGAL_ADDRESS" in caplog.text


@pytest.mark.gpu
def test_this_process_keeps_its_gpu_after_a_real_hang_and_a_real_fault(chosen, caplog):
    assert chosen("hangs", "faults", "slow", "quick", "slow") == "quick"
    assert caplog.text.count("failed in autotuning") == 2
    with open_gpu(0).current():
        check(cu.cuCtxSynchronize())


def test_a_gpu_on_which_kernels_keep_faulting_is_an_error(on_standin, chosen, monkeypatch):
    monkeypatch.setattr(autotune, "_MOST_FAILURES", 1)
    with pytest.raises(DeviceError, match=r"ILLEGAL_ADDRESS.*tensorgraft doctor"):
        chosen("faults")


def test_without_a_second_context_the_cost_model_chooses(on_standin, chosen, monkeypatch, caplog):
    monkeypatch.setenv("CONTEXT_ERROR", "DEVICE_UNAVAILABLE")
    assert chosen("slow", "quick") == "slow"
    assert "without timing" in caplog.text and "exclusive" in caplog.text


def test_layers_of_one_size_with_other_epilogues_do_not_share_a_timing():
    b = programs.Builder("int8")
    x = b.input(4, 4, 64)
    results = [b.conv(x, 64, epilogue=each) for each in (RESULT, RESULT, apply("Gelu", RESULT))]
    starts = options(Storage(b.program(*results)), targets.find("sm_80"))
    plain, twin, gelu = (jobs[0] for jobs in starts[1:4])
    assert plain.workload({}) == gelu.workload({})
    assert plain.timing_key({}) == twin.timing_key({}) != gelu.timing_key({})


@pytest.mark.gpu
@pytest.mark.parametrize("case", [programs.bottleneck, test_tma_gemm.deep_product_with_a_residual_and_a_gate])
def test_persistent_kernels_give_the_same_bits_with_any_sm_count(case, monkeypatch):
    if open_gpu(0).target != "sm_90":
        pytest.skip("needs Hopper")
    program = programs.make(case, "int8")
    plans, inputs = each_way(program, "cuda", limit=1), programs.inputs(program, 150)
    persistent = [p for p in plans if any(each.persistent for each in p.schedules[0].launches)]
    assert persistent
    expected = run(plans[0], inputs, "cuda")
    for count, plan in itertools.product((1, 14, 114, 144), persistent):
        monkeypatch.setattr(open_gpu(0), "sm_count", count)
        np.testing.assert_equal(run(plan, inputs, "cuda"), expected)


def test_only_a_persistent_grid_follows_the_sm_count_of_the_gpu_that_runs_it():
    persistent, ordinary = Launch("", "", (), 1000, persistent=True), Launch("", "", (), 1000)
    assert [persistent.blocks((), count) for count in (16, 114, 144, 2000)] == [16, 114, 144, 1000]
    assert ordinary.blocks((), 114) == 1000
