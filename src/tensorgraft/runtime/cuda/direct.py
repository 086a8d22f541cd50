"""Running a plan with one launch for each kernel, which suits short plans whose addresses keep changing."""

import threading
from collections.abc import Sequence

from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.cuda import capture
from tensorgraft.runtime.cuda.driver import Gpu
from tensorgraft.runtime.cuda.graph import Call, Function, Launcher, release
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.plan import Plan, Point, resolve
from tensorgraft.runtime.platform import on_collection


class DirectExecutor(Executor):
    """For a plan of one schedule."""

    def __init__(self, plan: Plan, gpu: Gpu, weights: DeviceArray) -> None:
        super().__init__(plan)
        self._gpu = gpu
        self._weights = weights
        self._lock = threading.Lock()  # the launchers serve every stream
        (self._schedule,) = plan.schedules
        with gpu.current():
            functions = {key: Function(kernel) for key, kernel in plan.kernels.items()}
        on_collection(self, release, gpu, functions.values)
        self._launchers = []
        for launch in self._schedule.launches:
            blank = Call(functions[launch.kernel], 0, [0] * (len(launch.arguments)))
            self._launchers.append((launch, Launcher(blank, gpu.dependent_launch)))

    def _launch(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> None:
        sizes, nbytes = self.sizes(point), self._schedule.arena_bytes
        arena = workspace.arena(resolve(nbytes, sizes)) if nbytes else 0
        with self._lock, self._gpu.current():
            if capture.is_capturing(workspace.stream):
                capture.retain(workspace.stream, self)
            for launch, launcher in self._launchers:
                launcher.fill(launch.values(self._weights.address, arena, addresses, sizes))
                launcher.config.gridDimX = launch.blocks(sizes, self._gpu.sm_count)
                launcher.launch(workspace.stream)
