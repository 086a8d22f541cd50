"""Building a problem's plans, keeping them, and launching them."""

import ctypes
import functools
import math
import threading
from collections.abc import Sequence

import numpy as np

from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.jobs.job import next_power_of_2
from tensorgraft.ops.problem import Problem
from tensorgraft.ops.programs import WEIGHTS, programs
from tensorgraft.runtime import fork
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.memory import Pool
from tensorgraft.shapes.dim import BATCH

KEPT = 256

_building = fork.safe(threading.Lock())  # tactics are timed, and two builds would disturb each other


class Scratch(Workspace):
    """Memory for one call, held until this is dropped. Each request gets its own."""

    def __init__(self, stream: int, pool: Pool) -> None:
        super().__init__(stream, pool)
        self.held: list[object] = []

    def arena(self, size: int) -> int:
        self.held.append(lease := self._pool.lease(size))
        return lease.memory.address


class Pipeline:
    def __init__(self, executors: Sequence[Executor]) -> None:
        self._steps = []
        for executor in executors:
            (result,) = executor.plan.outputs
            shape = result.shape_at(executor.sizes((1,) * len(executor.plan.symbols)))
            names = [port.name for port in (*executor.plan.inputs, result)]
            self._steps.append((executor, names, math.prod(shape) * np.dtype(result.dtype).itemsize))

    def run(self, addresses: dict[str, int], batch: int, scratch: Scratch) -> None:
        """`addresses` is by the name of each operand and of the output. A number is given by its `bits`."""
        for executor, names, result_bytes in self._steps:
            point = (batch,) if executor.plan.symbols else ()
            if names[-1] not in addresses:
                addresses[names[-1]] = scratch.arena(result_bytes * math.prod(point))
            addresses.setdefault(WEIGHTS, addresses["filter"])
            executor.run([addresses[name] for name in names], point, scratch)


def bits(number: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(number)).value


@functools.cache
def resources(device: Device) -> Resources:
    return Resources(device)


def pipeline(device: Device, problem: Problem, batch: int) -> Pipeline:
    """It runs any batch size, and is tuned for the power of two at or above this one."""
    return _pipeline(device, problem, next_power_of_2(batch))


@functools.lru_cache(KEPT)
def _pipeline(device: Device, problem: Problem, batch: int) -> Pipeline:
    with _building:
        plans = build(programs(problem), target=device.target, gpu=device.gpu, points=[{BATCH: batch}])
    return Pipeline([resources(device).executor(plan, direct=True) for plan in plans])
