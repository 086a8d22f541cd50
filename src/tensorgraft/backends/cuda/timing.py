"""Timing kernels on the GPU, for autotuning."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import (
    Packed,
    Stored,
    Tactic,
    TmaMatrix,
    passed,
    pointers,
    run_arguments,
)
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.runtime.cuda.driver import Gpu, check, cu, elapsed_microseconds
from tensorgraft.runtime.cuda.graph import Call, Function, Graph
from tensorgraft.runtime.plan import Kernel, Mapped, Pointer

# Zeros draw less power than real data, and run faster. With this bit clear, bytes are finite in any type.
_NOISE = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8) & 0xBF
_ROUNDS = 3


def footprint(job: Job, batch: int) -> dict[Stored | Packed, int]:
    """The bytes behind each pointer that a job passes."""
    return {
        leaf: round_up(
            leaf.array.nbytes if isinstance(leaf, Packed) else job.storage.buffer_bytes(leaf.buffer) * batch,
            1024,
        )
        for leaf in pointers(job.arguments)
    }


def _turns(nbytes: int) -> int:
    """Launches per timed graph: enough to hide its launch latency, few enough to be seldom preempted."""
    return 12 if nbytes <= 1 << 25 else 4 if nbytes <= 1 << 28 else 2


class KernelTimer:
    """Times kernels on random data. Its GPU resources are freed when `cleanup` closes."""

    def __init__(self, gpu: Gpu, nbytes: int, cleanup: ExitStack) -> None:
        self._gpu, self._cleanup = gpu, cleanup
        self._functions: dict[Kernel, Function] = {}
        self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        cleanup.callback(cu.cuStreamDestroy, self._stream)
        self._events = [check(cu.cuEventCreate(0)) for _ in range(_ROUNDS + 1)]
        for event in self._events:
            cleanup.callback(cu.cuEventDestroy, event)
        self._memory = int(check(cu.cuMemAlloc(nbytes + len(_NOISE))))
        cleanup.callback(cu.cuMemFree, self._memory)
        check(cu.cuMemcpyHtoDAsync(self._memory, _NOISE.ctypes.data, len(_NOISE), self._stream))

    def microseconds(self, job: Job, batch: int, kernels: dict[Tactic, Kernel]) -> dict[Tactic, float]:
        addresses, end = {}, self._memory + len(_NOISE)
        for leaf, nbytes in footprint(job, batch).items():
            addresses[leaf], end = end, end + nbytes
        self._spread_noise(end - self._memory)
        for leaf, address in addresses.items():  # tables of indices cannot be noise
            if isinstance(leaf, Packed) and leaf.array.dtype == np.int32:
                check(cu.cuMemcpyHtoDAsync(address, leaf.array.ctypes.data, leaf.array.nbytes, self._stream))

        def value(leaf: Stored | Packed | TmaMatrix | int) -> int | Mapped:
            if isinstance(leaf, TmaMatrix):
                space = Pointer("arena" if isinstance(leaf.pointer, Stored) else "weights", 0)
                return leaf.map(space).at(addresses[leaf.pointer], batch)
            return leaf if isinstance(leaf, int) else addresses[leaf]

        arguments = list(map(value, passed((job.arguments, job.rows))))
        turns = range(_turns(end - self._memory))
        calls = [[*arguments, *run_arguments(turn, self._memory), batch] for turn in turns]
        times = {}
        for tactic, kernel in kernels.items():
            function, blocks = self._function(kernel), job.grid(tactic).blocks(batch)
            times[tactic] = self._time([Call(function, blocks, each) for each in calls])
        return times

    def _spread_noise(self, nbytes: int) -> None:
        filled = len(_NOISE)
        while filled < nbytes:
            size = min(filled, nbytes - filled)
            check(cu.cuMemcpyDtoDAsync(self._memory + filled, self._memory, size, self._stream))
            filled += size

    def _function(self, kernel: Kernel) -> Function:
        if kernel not in self._functions:
            self._functions[kernel] = Function(kernel)
            self._cleanup.callback(self._functions[kernel].close)
        return self._functions[kernel]

    def _time(self, calls: list[Call]) -> float:
        graph = Graph(self._gpu, calls)
        try:
            for event in self._events:
                graph.launch(self._stream)
                check(cu.cuEventRecord(event, self._stream))
            check(cu.cuStreamSynchronize(self._stream))
        finally:
            graph.close()
        pairs = zip(self._events, self._events[1:], strict=False)
        return min(elapsed_microseconds(*pair) for pair in pairs) / len(calls)


@contextmanager
def kernel_timer(gpu: Gpu, nbytes: int) -> Iterator[KernelTimer]:
    with gpu.current(), ExitStack() as cleanup:
        yield KernelTimer(gpu, nbytes, cleanup)
