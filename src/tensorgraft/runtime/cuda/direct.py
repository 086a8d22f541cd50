"""Running a plan one kernel at a time. Unlike a graph, that can be captured in the caller's graph."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.cuda.driver import Gpu, check, cu
from tensorgraft.runtime.cuda.graph import Arguments, Function
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.platform import on_collection

# Nothing says when a caller's graph is destroyed, so the kernels and weights that it uses are kept for good.
_captured: set[Executor] = set()


class _Launcher:
    def __init__(self, gpu: Gpu, function: Function, argument_count: int) -> None:
        self._handle = function.handle
        self._arguments = Arguments([0] * argument_count)
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self._config = config = cu.CUlaunchConfig()
        config.gridDimY, config.gridDimZ = 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = function.kernel.threads, 1, 1
        config.sharedMemBytes = function.kernel.shared_bytes
        config.attrs, config.numAttrs = [overlap], int(gpu.overlaps)

    def launch(self, blocks: int, values: Sequence[Any], stream: int) -> None:
        self._arguments.values[: len(values)] = list(values)
        self._config.gridDimX, self._config.hStream = blocks, stream
        check(cu.cuLaunchKernelEx(self._config, self._handle, self._arguments.address, 0))


class DirectExecutor(Executor):
    """For a plan of one schedule and one length, with no `TensorMap`."""

    def __init__(self, plan: Plan, gpu: Gpu, weights: DeviceArray) -> None:
        super().__init__(plan)
        self._gpu = gpu
        self._weights = weights
        self._lock = threading.Lock()  # the launchers serve every stream
        (self._schedule,) = plan.schedules
        with gpu.current():
            functions = {key: Function(kernel) for key, kernel in plan.kernels.items()}
        on_collection(self, _release, gpu, functions.values())
        self._launchers = [
            (launch, _Launcher(gpu, functions[launch.kernel], len(launch.arguments) + 1))
            for launch in self._schedule.launches
        ]

    def _launch(self, addresses: Sequence[int], batch: int, length: int, workspace: Workspace) -> None:
        arena = workspace.arena(self._schedule.arena_bytes * batch) if self._schedule.arena_bytes else 0
        with self._lock, self._gpu.current():
            if check(cu.cuStreamIsCapturing(workspace.stream)):
                _captured.add(self)
            for launch, launcher in self._launchers:
                values = launch.values(self._weights.address, arena, addresses, batch)
                launcher.launch(launch.grid.blocks(batch), values, workspace.stream)


def _release(gpu: Gpu, functions: Iterable[Function]) -> None:
    with gpu.current():
        check(cu.cuCtxSynchronize())  # launches on a framework's stream may still be running
        for function in functions:
            function.close()
