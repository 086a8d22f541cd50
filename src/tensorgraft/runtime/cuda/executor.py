"""Running a plan on a GPU: CUDA graphs for each stream and batch size."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.cuda.driver import Gpu, check, cu
from tensorgraft.runtime.cuda.graph import Call, Function, Graph
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.plan import Plan, Pointer, Schedule
from tensorgraft.runtime.platform import on_collection

BATCHES_PER_STREAM = 128
# Pointing a graph elsewhere costs more than the rest of a call, and allocators reuse a few addresses.
GRAPHS_PER_BATCH = 4


class _Recording:
    """A schedule's graphs for one batch size and arena, by the addresses of their ports."""

    def __init__(self, gpu: Gpu, schedule: Schedule, calls: Sequence[Call], arena: int, batch: int) -> None:
        self.arena, self.arena_bytes = arena, schedule.arena_bytes * batch
        self._gpu, self._calls = gpu, calls
        self._graphs: dict[tuple[int, ...], Graph] = {}
        self._ports = [
            (call, position, argument.offset)
            for call, launch in enumerate(schedule.launches)
            for position, argument in enumerate(launch.arguments)
            if isinstance(argument, Pointer) and argument.space == "port"
        ]

    def graph(self, addresses: tuple[int, ...]) -> Graph:
        graph = self._graphs.get(addresses)
        if graph is None:
            full = len(self._graphs) >= GRAPHS_PER_BATCH
            graph = self._graphs.pop(next(iter(self._graphs))) if full else Graph(self._gpu, self._calls)
            for call, argument, port in self._ports:
                graph.point(call, argument, addresses[port])
            self._graphs[addresses] = graph
        return graph

    def close(self) -> None:
        for graph in self._graphs.values():
            graph.close()


class GraphExecutor(Executor):
    def __init__(self, plan: Plan, gpu: Gpu, weights: DeviceArray) -> None:
        super().__init__(plan)
        self._gpu = gpu
        self._weights = weights
        self._loading = threading.Lock()
        self._functions: dict[str, Function] = {}
        self._recordings: dict[int, OrderedDict[int, _Recording]] = {}
        on_collection(self, _release, gpu, self._functions, self._recordings)

    def calls(self, addresses: Sequence[int], batch: int, workspace: Workspace) -> list[Call]:
        """What a run launches. The caller makes the GPU current."""
        schedule = self.plan.schedule(batch)
        bases = self._weights.address, workspace.arena(schedule.arena_bytes * batch), addresses
        return [
            Call(self._function(launch.kernel), launch.grid.blocks(batch), launch.values(*bases, batch))
            for launch in schedule.launches
        ]

    def _launch(self, addresses: Sequence[int], batch: int, workspace: Workspace) -> None:
        with self._gpu.current():
            self._recording(batch, workspace).graph(tuple(addresses)).launch(workspace.stream)

    def _recording(self, batch: int, workspace: Workspace) -> _Recording:
        recent = self._recordings.get(workspace.stream)
        if recent is None:
            recent = self._recordings[workspace.stream] = OrderedDict()
        if recording := recent.get(batch):
            if recording.arena == workspace.arena(recording.arena_bytes):
                recent.move_to_end(batch)
                return recording
            recent.pop(batch).close()
        if len(recent) >= BATCHES_PER_STREAM:
            recent.popitem(last=False)[1].close()
        recent[batch] = recording = self._record(batch, workspace)
        return recording

    def _record(self, batch: int, workspace: Workspace) -> _Recording:
        schedule = self.plan.schedule(batch)
        arena = workspace.arena(schedule.arena_bytes * batch)
        calls = self.calls([0] * len(self._ports), batch, workspace)  # ports are set before each launch
        return _Recording(self._gpu, schedule, calls, arena, batch)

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
                recording.close()
        for function in functions.values():
            function.close()
