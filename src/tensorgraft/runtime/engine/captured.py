"""Calls on a stream that is being captured, as in `torch.cuda.graph`. They add nodes, and run nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorgraft.errors import DeviceError
from tensorgraft.runtime import foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.cuda import capture
from tensorgraft.runtime.cuda.driver import relaxed_capture
from tensorgraft.runtime.engine.libraries import Library
from tensorgraft.runtime.engine.queued import QueuedCall
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.engine.runner import Runner
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.memory import Pool

_REFUSAL = "This call cannot be captured in a CUDA graph:"


class _GraphWorkspace(Workspace):
    """An arena of the graph's own. The stream's moves as it grows, and eager calls use it during replays."""

    capturing = True

    def __init__(
        self, stream: int, pool: Pool, empty: Callable[[tuple[int], DTypeLike], DeviceArray]
    ) -> None:
        super().__init__(stream, pool)
        self._empty = empty
        self._array: DeviceArray | None = None

    def arena(self, size: int) -> int:
        if self._array is None or self._array.nbytes < size:
            self._array = self._empty((max(size, 1),), np.uint8)
        return self._array.address


class CapturedCall(QueuedCall):
    def _workspace(self) -> Workspace:
        return _GraphWorkspace(self.stream, self._resources.transfers.memory, self._empty)

    def _view(self, array: Any, what: str) -> DeviceArray:
        return self._reserved(super()._view(array, what))  # it may be a contiguous copy

    def _empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return self._reserved(super()._empty(shape, dtype))

    def _reserved(self, array: DeviceArray) -> DeviceArray:
        if not self._library.graph_pools:
            with self._platform.current():
                capture.retain(self.stream, array)
        return array

    def _copy(self, destination: Any, source: Any) -> None:
        if source.nbytes:
            with self._platform.current():
                self._platform.copy(destination.address, source.address, source.nbytes, self.stream)


@contextmanager
def recording(resources: Resources, library: Library, arrays: Sequence[Any]) -> Iterator[CapturedCall]:
    """A call on these inputs and outputs. If it is the engine's first, it may upload weights."""
    if not all(map(foreign.on_device, arrays)):
        raise DeviceError(f"{_REFUSAL} one of its arrays is on the host. Move them all to the GPU.")
    with relaxed_capture():
        yield CapturedCall(resources, library)


def checked(runner: Runner | None) -> Runner:
    """The variant that was found for a call's shapes, if a graph can replay all that it does."""
    if runner is None:
        raise DeviceError(f"{_REFUSAL} its shapes are not built. Call engine.prepare before the capture.")
    if not all(isinstance(step, Executor) for step in runner.steps):
        raise DeviceError(
            f"{_REFUSAL} part of the model runs on the CPU (engine.summary() says which and why). "
            "Call the engine outside the capture."
        )
    return runner
