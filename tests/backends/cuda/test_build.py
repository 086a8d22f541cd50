import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tensorgraft.backends.cuda import autotune, compiler, pool, targets
from tensorgraft.backends.cuda import build as building
from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.ranking import Ranking, Table
from tensorgraft.backends.cuda.worker import Worker, WorkerError
from tensorgraft.errors import DeviceError
from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, Load, apply
from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.plan import resolve as resolve_size
from tests.backends.cuda import programs
from tests.backends.cuda.running import run


def network(height, width):
    def case(b):
        image = b.add(
            programs.Copy,
            (1, height, width, 3),
            None,
            False,
            input=b.port(3, height, width),
            order=(0, 2, 3, 1),
        )
        x = b.conv(image, 16, programs.window(3, stride=2, before=1), epilogue=programs.RELU)
        x = b.pool(x, "max", programs.window(3, stride=2, before=1), zero_points=False)
        x = b.conv(x, 24, programs.window(3, before=1))
        _, rows, columns, channels = b.tensors[x].shape
        return b.add(programs.Copy, (1, channels, rows, columns), input=x, order=(0, 3, 1, 2))

    return programs.make(case, "float16")


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *args, **kwargs: pytest.fail(f"{name} was called"))


@pytest.mark.parametrize("target", ["sm_80", "sm_86"])
def test_kernels_compile_without_a_gpu_and_fit_its_shared_memory(target):
    cases = programs.bottleneck, programs.stem, programs.depthwise_padding_with_zero_points
    plans = build(
        [programs.make(case, "int8") for case in cases], target=target, gpu=None, points=[{"batch": 4096}]
    )
    for kernel in (kernel for plan in plans for kernel in plan.kernels.values()):
        assert kernel.code.startswith(b"\x7fELF")
        assert kernel.shared_bytes <= targets.find(target).shared_bytes


def test_second_build_comes_from_the_cache_and_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_CACHE", str(tmp_path))

    def plan():
        program = programs.make(programs.strided_product, "int8")
        return build([program], target="sm_90", gpu=None)[0]

    first = plan()
    damaged = next(tmp_path.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-9] + b"123456789")
    assert plan() == first
    forbid(monkeypatch, pool, "borrowed")
    assert plan() == first


def arena_bytes(plan):
    return resolve_size(plan.schedules[0].arena_bytes, plan.sizes((1,)))


def test_arena_of_a_long_chain_holds_only_two_tensors():
    b = programs.Builder("float32")
    x = b.input(4, 4, 64)
    for _ in range(6):
        x = b.conv(x, 64)
    [plan] = build([b.program(x)], target="interpreter", gpu=None)
    assert arena_bytes(plan) == 2 * (4 * 4 * 64 * 4)


def test_residual_sums_are_written_over_their_last_addend_only_once_it_is_spent():
    b = programs.Builder("float32")
    x = b.input(4, 4, 64)
    for _ in range(3):
        residual = apply("Add", RESULT, Load(x))
        x = b.conv(b.conv(x, 16), 64, epilogue=residual)
    spent = b.program(x)
    [plan] = build([spent], target="interpreter", gpu=None)
    assert arena_bytes(plan) == 4 * 4 * (64 + 16) * 4

    b.layers.pop()
    reread = b.program(b.conv(x, 64, programs.window(3, before=1), epilogue=apply("Add", RESULT, Load(x))))
    [plan] = build([reread], target="interpreter", gpu=None)
    inputs = programs.inputs(reread, 40)
    programs.assert_matches(reread, run(plan, inputs, "interpreter"), reference.run(reread, inputs))


def test_concatenations_and_slices_of_aligned_channels_need_no_kernel():
    [plan] = build(
        [programs.make(programs.channels_shared_in_place, "int8")],
        target="interpreter",
        gpu=None,
    )
    conversions, convolutions, pools = 3, 4, 1
    assert len(plan.schedules[0].launches) == conversions + convolutions + pools


def test_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(DeviceError, match=r"sm_61.*sm_80"):
        targets.require("sm_61")


def test_worker_reports_a_failure_and_goes_on():
    pytest.importorskip("triton")
    worker = Worker()
    try:
        for _ in range(2):
            with pytest.raises(WorkerError, match="missing"):
                worker.call("compile", description='{"kernel": "gemm.missing"}', target="sm_90")
    finally:
        worker.close()


def test_shipped_table_holds_tactics_that_jobs_offer():
    b = programs.Builder("int8")
    b.conv(b.input(14, 14, 256, zero_points=False), 256, programs.window(3, before=1))
    [job] = building.options(building.Storage(b.program("t2")), targets.find("sm_80"))[1]
    target = targets.find("sm_90")
    small, large = (Table(target).lookup(job, {"batch": batch}).tactic for batch in (1, 100))
    assert {small, large} <= set(job.tactics(target))
    assert small.rows * small.columns < large.rows * large.columns


def test_a_timing_at_a_large_batch_does_not_win_a_small_one():
    b, target = programs.Builder("int8"), targets.find("sm_90")
    b.conv(b.input(14, 14, 1024), 256)
    jobs, ranking = building.options(building.Storage(b.program("t2")), target)[1], Ranking(target)

    def fastest(batch):
        return min(jobs, key=lambda job: ranking.best(job, {"batch": batch}).microseconds)

    assert [fastest(batch).optional for batch in (1, 2, 4, 128)] == [False, False, False, True]


def test_a_shipped_timing_is_scaled_to_a_fixed_batch_as_to_a_free_one():
    b, target = programs.Builder("int8"), targets.find("sm_90")
    b.conv(b.input(14, 14, 256), 256, programs.window(3, before=1))
    free = b.program("t2")
    tensors = {name: replace(t, shape=(40, *t.shape[1:])) for name, t in free.tensors.items()}
    jobs = (
        building.options(building.Storage(p), target)[1][0] for p in (free, replace(free, tensors=tensors))
    )
    for_free, for_fixed = map(Table(target).lookup, jobs, [{"batch": 40}, {}])
    assert for_fixed.microseconds == pytest.approx(for_free.microseconds, rel=0.35)


@pytest.mark.gpu
def test_timed_build_is_right_and_is_not_timed_again(monkeypatch):
    device, program = resolve("cuda"), programs.make(programs.bottleneck, "int8")
    options = {"target": device.target, "gpu": device.gpu, "points": [{"batch": n} for n in (1, 2, 4, 8)]}
    [plan] = build([program], **options)
    inputs = programs.inputs(program, 5)
    programs.assert_matches(program, run(plan, inputs, "cuda"), reference.run(program, inputs))
    forbid(monkeypatch, autotune, "compile_all")
    assert build([program], **options) == [plan]
    np.testing.assert_equal(run(plan, inputs, "cuda"), run(plan, inputs, "cuda"))


def test_integer_gemms_overlap_their_loads_as_float_ones_do(tmp_path):
    triton = pytest.importorskip("triton")

    def waits(dtype):
        program = programs.make(programs.padded_convolution, dtype)
        [job] = building.options(building.Storage(program), targets.find("sm_80"))[1]
        tactic = next(t for t in job.tactics(targets.find("sm_90")) if t.stages == 3)
        [kernel] = compiler.compile_all([job.description(tactic)], targets.find("sm_90")).values()
        (tmp_path / "kernel.cubin").write_bytes(kernel.code)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel.cubin"]
        return re.findall(r"DEPBAR.LE gsb0, 0x(\d)", subprocess.check_output(command, text=True))

    for dtype in ("float16", "int8"):
        *in_loop, after_loop = waits(dtype)
        assert (set(in_loop), after_loop) == ({"1"}, "0")
