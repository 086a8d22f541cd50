"""Timing each kernel of a CPU plan, and the peak rates that its floor comes from."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorgraft.runtime.cpu import jit, steps
from tensorgraft.runtime.cpu.builder import F32, Function, Variable
from tensorgraft.runtime.cpu.executor import CpuExecutor
from tensorgraft.runtime.cpu.isa import Isa
from tensorgraft.runtime.executor import Workspace
from tensorgraft.runtime.plan import Point

_FEWEST_RUNS = 3
_CHAINS, _ROUNDS = 12, 200_000  # independent FMAs, which hide their latency
_COPIED = 4 << 20  # bytes, which is more than any L2


@dataclass(frozen=True)
class CpuPeaks:
    """Measured on one core, and multiplied by the threads."""

    depth: int  # integer products in the time of one in float32
    fmas_a_microsecond: float
    bytes_a_microsecond: float

    def macs_a_microsecond(self, factors: str) -> float:
        return self.fmas_a_microsecond * {"int8": self.depth, "bfloat16": 2}.get(factors, 1)


def microseconds(
    executor: CpuExecutor, addresses: Sequence[int], point: Point, workspace: Workspace, seconds: float
) -> tuple[list[float], float]:
    """Of each kernel on the whole batch, each after the one before; and of the plan as a call runs it."""
    todo = steps.layered(executor.plan, executor.kernels, executor.sizes(point), executor.threads)
    parts = [replace(todo, records=todo.records[index : index + 1]) for index in range(len(todo.records))]
    nothing = replace(todo, records=todo.records[:0])
    with workspace.lock:
        executor.run_steps(todo, addresses, workspace)  # after which the arena does not move
        runs = [partial(executor.run_steps, part, addresses, workspace) for part in (nothing, *parts)]
        overhead, *each = _medians(runs, seconds / 2)
    (whole,) = _medians([partial(executor.run, addresses, point, workspace)], seconds / 2)
    return [max(taken - overhead, 0.1) for taken in each], whole


@functools.cache
def peaks(isa: Isa, threads: int) -> CpuPeaks:
    f = Function(1)
    vector = f.pointer(f.parameters[0], F32)
    totals = [Variable((vector + chain).load(isa.lanes)) for chain in range(_CHAINS)]
    for _ in f.range(0, _ROUNDS):
        for total in totals:
            total.value = f.intrinsic("fma", total.value, total.value, total.value)
    for chain, total in enumerate(totals):
        (vector + chain).store(total.value)
    name, source = f.source("peak")
    library = jit.Library({name: jit.compiled(source, isa)}, isa)
    multiply = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(name))
    zeros, copy = np.full(_COPIED, 0, np.uint8), np.ones(_COPIED, np.uint8)
    multiplying, copying = _medians(
        [partial(multiply, zeros.ctypes.data), partial(np.copyto, copy, zeros)], 0.02
    )
    return CpuPeaks(
        isa.depth, threads * _CHAINS * _ROUNDS * isa.lanes / multiplying, threads * 2 * _COPIED / copying
    )


def _medians(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < _FEWEST_RUNS or time.perf_counter() < deadline:
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(1e6 * (time.perf_counter() - start))
    return list(map(statistics.median, times))
