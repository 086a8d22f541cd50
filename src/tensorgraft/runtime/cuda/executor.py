"""Running a plan on a GPU: one CUDA graph for each stream and batch size."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.cuda.driver import Gpu, check, cu
from tensorgraft.runtime.cuda.graph import Call, Function, Graph
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.plan import Plan, Pointer
from tensorgraft.runtime.platform import on_collection

GRAPHS_PER_STREAM = 256


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    arena: int  # the address that the graph has built in
    arena_bytes: int
    ports: tuple[tuple[int, int, int], ...]  # the call, the argument, and the port that it points to


class GraphExecutor(Executor):
    def __init__(self, plan: Plan, gpu: Gpu, weights: DeviceArray) -> None:
        super().__init__(plan)
        self._gpu = gpu
        self._weights = weights
        self._loading = threading.Lock()
        self._functions: dict[str, Function] = {}
        self._recordings: dict[int, OrderedDict[int, _Recording]] = {}
        on_collection(self, _release, gpu, self._functions, self._recordings)

    def _launch(self, addresses: Sequence[int], batch: int, workspace: Workspace) -> None:
        with self._gpu.launching():
            recording = self._recording(batch, workspace)
            graph = recording.graph
            for call, argument, port in recording.ports:
                graph.point(call, argument, addresses[port])
            graph.launch(workspace.stream)

    def _recording(self, batch: int, workspace: Workspace) -> _Recording:
        recent = self._recordings.get(workspace.stream)
        if recent is None:
            recent = self._recordings[workspace.stream] = OrderedDict()
        if recording := recent.get(batch):
            if recording.arena == workspace.arena(recording.arena_bytes):
                recent.move_to_end(batch)
                return recording
            recent.pop(batch).graph.close()
        if len(recent) >= GRAPHS_PER_STREAM:
            recent.popitem(last=False)[1].graph.close()
        recent[batch] = recording = self._record(batch, workspace)
        return recording

    def _record(self, batch: int, workspace: Workspace) -> _Recording:
        schedule = self.plan.schedule(batch)
        arena_bytes = schedule.arena_bytes * batch
        arena = workspace.arena(arena_bytes)
        bases = self._weights.address, arena, [0] * len(self._ports)  # ports are set before each launch
        calls = [
            Call(self._function(launch.kernel), launch.grid.blocks(batch), launch.values(*bases, batch))
            for launch in schedule.launches
        ]
        ports = tuple(
            (call, position, argument.offset)
            for call, launch in enumerate(schedule.launches)
            for position, argument in enumerate(launch.arguments)
            if isinstance(argument, Pointer) and argument.space == "port"
        )
        return _Recording(Graph(self._gpu, calls), arena, arena_bytes, ports)

    def _function(self, kernel: str) -> Function:
        with self._loading:
            if kernel not in self._functions:
                self._functions[kernel] = Function(self.plan.kernels[kernel])
            return self._functions[kernel]


def _release(
    gpu: Gpu, functions: Mapping[str, Function], recordings: Mapping[int, Mapping[int, _Recording]]
) -> None:
    with gpu.current():
        check(cu.cuCtxSynchronize())  # launches on a framework's stream may still be running
        for recent in recordings.values():
            for recording in recent.values():
                recording.graph.close()
        for function in functions.values():
            function.close()
