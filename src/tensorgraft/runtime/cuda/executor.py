"""Running a plan on a GPU: CUDA graphs for each stream and set of sizes."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.cuda import capture
from tensorgraft.runtime.cuda.driver import Gpu
from tensorgraft.runtime.cuda.graph import Call, Function, Graph, Launcher, release
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.plan import Plan, Point, Pointer, Schedule, resolve
from tensorgraft.runtime.platform import on_collection
from tensorgraft.shapes.dim import BATCH

SHAPES_PER_STREAM = 512
# Updating a graph's kernel nodes costs more than the rest of a call, and allocators reuse a few addresses.
GRAPHS_PER_SHAPE = 4
_FEW_SHAPES = 128  # those that come after so many get one graph each


class _Recording:
    """A schedule's instantiated CUDA graphs for one shape and arena, keyed by input and output addresses."""

    def __init__(
        self, gpu: Gpu, schedule: Schedule, calls: Sequence[Call], arena: int, arena_bytes: int, most: int
    ) -> None:
        self.arena, self.arena_bytes = arena, arena_bytes
        self._gpu, self._calls, self._most = gpu, calls, most
        self._dependencies = schedule.dependencies
        self.graphs: dict[tuple[int, ...], Graph] = {}
        self._ports = [
            (call, position, argument.offset)
            for call, launch in enumerate(schedule.launches)
            for position, argument in enumerate(launch.arguments)
            if isinstance(argument, Pointer) and argument.space == "port"
        ]

    def graph(self, addresses: tuple[int, ...]) -> Graph:
        graph = self.graphs.get(addresses)
        if graph is None:
            if len(self.graphs) >= self._most:
                graph = self.graphs.pop(next(iter(self.graphs)))
            else:
                graph = Graph(self._gpu, self._calls, self._dependencies)
            for call, argument, port in self._ports:
                graph.point(call, argument, addresses[port])
            self.graphs[addresses] = graph
        return graph

    def close(self) -> None:
        for graph in self.graphs.values():
            graph.close()


class GraphExecutor(Executor):
    def __init__(self, plan: Plan, gpu: Gpu, weights: DeviceArray) -> None:
        super().__init__(plan)
        self._gpu = gpu
        self._weights = weights
        self._loading = threading.Lock()
        self._functions: dict[str, Function] = {}
        self._recordings: dict[int, OrderedDict[Point, _Recording]] = {}
        on_collection(self, release, gpu, partial(_resources, self._functions, self._recordings))

    def calls(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> list[Call]:
        """What a run launches. The caller makes the GPU current."""
        sizes, sm_count = self.sizes(point), self._gpu.sm_count
        schedule = self.plan.schedule(sizes)
        bases = self._weights.address, workspace.arena(resolve(schedule.arena_bytes, sizes)), addresses
        if not self._functions and set(self.plan.symbols) - {BATCH}:
            for kernel in self.plan.kernels:  # or a new size would wait for its schedule's modules to load
                self._function(kernel)
        return [
            Call(self._function(each.kernel), each.blocks(sizes, sm_count), each.values(*bases, sizes))
            for each in schedule.launches
        ]

    def _launch(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> None:
        with self._gpu.current():
            if workspace.capturing:
                self._capture(self.calls(addresses, point, workspace), workspace.stream)
            else:
                self._recording(point, workspace).graph(tuple(addresses)).launch(workspace.stream)

    def _capture(self, calls: Sequence[Call], stream: int) -> None:
        """Add the kernels to the caller's graph, in which a launch of our own graph cannot be captured."""
        capture.retain(stream, self)
        for number, call in enumerate(calls):
            # The first follows the caller's own node, which need not be a kernel.
            Launcher(call, self._gpu.dependent_launch and number > 0).launch(stream)

    def _recording(self, shape: Point, workspace: Workspace) -> _Recording:
        recent = self._recordings.get(workspace.stream)
        if recent is None:
            recent = self._recordings[workspace.stream] = OrderedDict()
        if recording := recent.get(shape):
            if recording.arena == workspace.arena(recording.arena_bytes):
                recent.move_to_end(shape)
                return recording
            recent.pop(shape).close()
        if len(recent) >= SHAPES_PER_STREAM:
            recent.popitem(last=False)[1].close()
        graphs = GRAPHS_PER_SHAPE if len(recent) < _FEW_SHAPES else 1
        recent[shape] = recording = self._record(shape, workspace, graphs)
        return recording

    def _record(self, point: Point, workspace: Workspace, graphs: int) -> _Recording:
        schedule = self.plan.schedule(self.sizes(point))
        nbytes = resolve(schedule.arena_bytes, self.sizes(point))
        calls = self.calls([0] * len(self._ports), point, workspace)  # ports are set before each launch
        return _Recording(self._gpu, schedule, calls, workspace.arena(nbytes), nbytes, graphs)

    def _function(self, kernel: str) -> Function:
        with self._loading:
            if kernel not in self._functions:
                self._functions[kernel] = Function(self.plan.kernels[kernel])
            return self._functions[kernel]


def _resources(
    functions: Mapping[str, Function], recordings: Mapping[int, Mapping[Point, _Recording]]
) -> Iterator[Graph | Function]:
    for recent in recordings.values():
        for recording in recent.values():
            yield from recording.graphs.values()
    yield from functions.values()
