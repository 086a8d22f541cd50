"""Running a plan on the CPU: one native call for the whole segment."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import InputError
from tensorgraft.runtime import cpus, fork
from tensorgraft.runtime.cpu import isa, jit, steps
from tensorgraft.runtime.cpu.pool import pool
from tensorgraft.runtime.cpu.scheduler import Base, Job
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.plan import EXPANDED, Plan, Point
from tensorgraft.runtime.platform import aligned_bytes
from tensorgraft.shapes.dim import BATCH

_REMEMBERED = 256  # shapes


class CpuExecutor(Executor):
    takes_host_arrays = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.isa = next(each for each in isa.supported() if each.name == plan.target)
        self._threads: int | None = cpus.thread_count(physical=True)
        fork.reset_in_child(self, lambda executor: setattr(executor, "_threads", None))
        self._pool = pool()
        self._library = jit.Library({kernel.entry: kernel.code for kernel in plan.kernels.values()}, self.isa)
        self.kernels = {key: self._library.address(kernel.entry) for key, kernel in plan.kernels.items()}
        self._weights = _aligned(np.frombuffer(plan.weights, np.uint8))
        self._expanded = _expanded(plan, self._weights)
        self._constants = 0, self._weights.ctypes.data, self._expanded.ctypes.data
        self._steps = lru_cache(_REMEMBERED)(partial(steps.for_call, plan, self.kernels, self._pool.slices))
        self._record = ctypes.c_int64 * (len(Job) + Base.PORTS + len(self._ports))

    @property
    def threads(self) -> int:
        """A forked child counts again at its first call, having perhaps narrowed its affinity by then."""
        self._threads = self._threads or cpus.thread_count(physical=True)
        return self._threads

    def run(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> None:
        with workspace.lock:
            if not self.plan.separate_samples or point[self.plan.symbols.index(BATCH)]:
                self._launch(addresses, point, workspace)

    def _launch(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> None:
        self.run_steps(self._steps(point, self.threads), addresses, workspace)

    def run_steps(self, todo: steps.Steps, addresses: Sequence[int], workspace: Workspace) -> None:
        """The workspace holds the arena, each thread's scratch, and the scheduler's counters."""
        threads, count = self.threads if todo.parallel else 1, len(todo.records)
        pitch = -(-count // 8) * 8
        counters = todo.arena_bytes + threads * todo.scratch_bytes
        arena = workspace.arena(counters + 8 * pitch * (threads + 1))
        fault = ctypes.c_int64()
        job = self._record(
            *(
                todo.address,
                count,
                threads,
                arena + counters,
                pitch,
                arena + todo.arena_bytes,
                todo.scratch_bytes,
            ),
            *(*self._constants, arena, ctypes.addressof(fault), *addresses),
        )
        self._pool.run(ctypes.addressof(job), self.threads)
        if fault.value:
            raise InputError(self.plan.faults[fault.value - 1])


def _aligned(weights: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """In memory of their own: a mapped file may be written over, and has no huge pages."""
    copy = aligned_bytes(len(weights))
    copy[:] = weights
    return copy


def _expanded(plan: Plan, weights: NDArray[np.uint8]) -> NDArray[np.uint8]:
    memory = aligned_bytes(max((each.destination + each.nbytes for each in plan.expansions), default=0))
    for each in plan.expansions:
        sources = np.ndarray(each.shape, each.dtype, weights, each.offset)
        shape = len(sources), len(each.matrix), each.shape[2]
        results = np.ndarray(shape, EXPANDED[each.dtype], memory, each.destination)
        # 16-bit results are exact in float32.
        matrix = np.array(each.matrix, np.float64 if sources.dtype.kind == "f" else np.float32)
        for source, result in zip(sources, results, strict=True):
            result[:] = matrix @ source
    return memory
