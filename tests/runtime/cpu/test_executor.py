import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorgraft
from tensorgraft.ir import reference
from tensorgraft.runtime import cpus
from tensorgraft.runtime.cpu import isa, steps
from tensorgraft.runtime.cpu.executor import CpuExecutor
from tensorgraft.runtime.cpu.pool import pool
from tensorgraft.runtime.cpu.scheduler import Step
from tensorgraft.shapes.dim import BATCH, Scope
from tests import models
from tests.backends.cpu import programs
from tests.backends.cpu.running import GuardedWorkspace, needs_kernels, plan_for, run
from tests.backends.cuda import programs as common
from tests.runtime.cpu.jobs import apart
from tests.runtime.cpu.test_pool import in_child

pytestmark = needs_kernels


def chain(b):
    return b.conv(b.conv(b.input(20, 20, 32), 32, common.window(3, before=1)), 24)


def planned(program):
    return plan_for(program, isa.supported()[0], {BATCH: 1})


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize(("batch", "threads"), [(5, 1), (7, 2), (11, 3)])
def test_slices_of_a_batch_and_its_remainder_equal_each_sample_alone(dtype, batch, threads):
    program = common.make(chain, dtype)
    plan, (x,) = planned(program), common.inputs(program, batch)
    x[batch - 2, 3, 4, 5] = np.nan  # which must stay in its own sample
    records = steps.for_call(plan, dict.fromkeys(plan.kernels, 0), -1, (batch,), threads).records
    assert records[0, Step.KERNEL] == -1
    assert threads == 1 or len(records) > 1
    alone = np.concatenate([run(plan, [sample[None]], {BATCH: 1})[0] for sample in x])
    assert_array_equal(run(plan, [x], {BATCH: batch}, threads=threads)[0], alone)
    assert np.isnan(alone).any((1, 2, 3)).nonzero()[0].tolist() == [batch - 2]


def test_a_layer_with_no_rows_is_not_shared_out():
    b, length = programs.Builder(), Scope().symbol("length", low=0, source=("t0", 1))
    plan = planned(b.program(b.conv(b.input(length, 1, 512), 256)))
    (output,) = run(plan, [np.zeros((1, 0, 1, 512), np.int8)], {BATCH: 1, "length": 0}, threads=3)
    assert output.shape == (1, 0, 1, 256)


def test_callers_at_once_get_exact_answers(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    program = programs.make(chain)
    executor, (x,) = CpuExecutor(planned(program)), programs.inputs(program, {BATCH: 6})
    (expected,) = reference.run(program, [x])

    def call(number):
        own = slice(number % 6, number % 6 + 1 + number % 5)
        output = np.zeros_like(expected[own])
        executor.run([x[own].ctypes.data, output.ctypes.data], (len(output),), GuardedWorkspace(False))
        return np.array_equal(output, expected[own])

    with ThreadPoolExecutor(5) as callers:
        assert all(callers.map(call, range(100)))


def thread_counts_follow_the_environment_and_a_childs_own():
    program = programs.make(chain)
    plan, (x,) = planned(program), programs.inputs(program, {BATCH: 1})
    (expected,) = reference.run(program, [x])

    def workers_started(executor):
        output, before = np.zeros_like(expected), len(os.listdir("/proc/self/task"))  # noqa: PTH208
        executor.run([x.ctypes.data, output.ctypes.data], (1,), GuardedWorkspace(False))
        assert_array_equal(output, expected)
        return len(os.listdir("/proc/self/task")) - before  # noqa: PTH208

    os.environ["OMP_NUM_THREADS"] = "4"
    executor = CpuExecutor(plan)
    assert [workers_started(executor) for _ in range(2)] == [3, 0]
    del os.environ["OMP_NUM_THREADS"]

    def within_a_mask():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert workers_started(executor) == 0

    def within_a_quota():
        os.sched_getaffinity, cpus._core, cpus._quotas = lambda _: set(range(8)), str, lambda: [2.5]
        assert workers_started(executor) == 2

    in_child(within_a_mask)
    in_child(within_a_quota)


def test_threads_follow_the_setting_the_affinity_and_the_quota():
    apart(thread_counts_follow_the_environment_and_a_childs_own)


def is_code(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        if "x" in permissions and address in range(*(int(end, 16) for end in span.split("-"))):
            return True
    return False


def test_closing_an_engine_frees_its_code_and_its_memory(monkeypatch):
    kernels, arrays, initialise = [], [], CpuExecutor.__init__

    def watched(executor, plan):
        initialise(executor, plan)
        kernels.extend(executor.kernels.values())
        arrays.append(weakref.ref(executor._weights.base))

    monkeypatch.setattr(CpuExecutor, "__init__", watched)
    monkeypatch.delenv(isa.VARIABLE, raising=False)
    model = models.resnet(batch=1, size=8, width=4)
    engine = tensorgraft.compile(model, device="cpu", precision="fp32")
    engine(**models.feeds(model, 1))
    assert any(map(is_code, kernels))
    gc.disable()
    try:
        engine.close()
        assert not any(map(is_code, kernels))
        assert not any(array() is not None for array in arrays)
    finally:
        gc.enable()
    assert is_code(pool().slices)
