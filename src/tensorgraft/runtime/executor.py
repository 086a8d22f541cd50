"""Running a plan on the arrays at given addresses."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import InputError, ModelError
from tensorgraft.runtime import dlpack, fork
from tensorgraft.runtime.memory import Memory, Pool, size_class
from tensorgraft.runtime.plan import MOST_ELEMENTS, Plan, Point, Port, resolve
from tensorgraft.shapes.dim import BATCH, Values

PORT_ALIGNMENT = 16
_REMEMBERED = 1024  # shapes


class Workspace:
    """A stream and its arena. Work on a stream runs in order, so its plans and shapes share the arena."""

    capturing = False  # whether the stream is being captured into a caller's CUDA graph

    def __init__(self, stream: int, pool: Pool) -> None:
        self.stream = stream
        self.lock = fork.safe(threading.Lock())  # held while launching
        self._pool = pool
        self._arena: Memory | None = None

    def arena(self, size: int) -> int:
        """The address of at least that many bytes. It changes when the arena grows."""
        if self._arena is None or self._arena.size < size:
            self._arena = None  # first, so that the new one can take its place
            self._arena = self._pool.allocate(size_class(size))
        return self._arena.address


class Executor(ABC):
    """A plan that is ready to run, from any number of threads."""

    takes_host_arrays = False  # whether its ports are NumPy's own memory, at any alignment

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._ports = plan.inputs + plan.outputs
        self.sizes = lru_cache(_REMEMBERED)(plan.sizes)
        self._slices = lru_cache(_REMEMBERED)(partial(_slices, plan))

    def measure(self, inputs: Sequence[Any], symbols: Values) -> Point:
        """The plan's symbols for a call, if its arrays fit them. Kernels check no bounds, so this does."""
        point = tuple(symbols[name] for name in self.plan.symbols)
        sizes = self.sizes(point)
        for port, array in zip(self.plan.inputs, inputs, strict=True):
            if array.shape != (expected := port.shape_at(sizes)) or array.dtype != port.dtype:
                raise ModelError(
                    f"Value '{port.name}' is {array.dtype}{list(array.shape)}, but the engine was built for "
                    f"{port.dtype}{list(expected)}. Correct the model's declared shapes."
                )
        return point

    def slices(self, point: Point) -> Sequence[Point]:
        return [part for part, _ in self._slices(point)]

    def run(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> None:
        """Queue the plan on the workspace's stream, given each port's address."""
        with workspace.lock:
            for part, offsets in self._slices(point):
                self._launch(list(map(add, addresses, offsets)) if offsets else addresses, part, workspace)

    @abstractmethod
    def _launch(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> None: ...


def _slices(plan: Plan, point: Point) -> list[tuple[Point, Sequence[int]]]:
    """The parts of a batch that 32-bit indices can address, each with its offset into every port."""
    symbols = dict(zip(plan.symbols, point, strict=True))
    if plan.separate_samples and not symbols[BATCH]:
        return []
    if resolve(plan.largest, plan.sizes(point)) <= MOST_ELEMENTS:
        return [(point, ())]

    def of(samples: int) -> Point:
        return tuple({**symbols, BATCH: samples}.values())

    def nbytes(port: Port, samples: int) -> int:
        return math.prod(port.shape_at(plan.sizes(of(samples)))) * np.dtype(port.dtype).itemsize

    if plan.separate_samples:
        strides = [nbytes(port, 2) - nbytes(port, 1) for port in plan.inputs + plan.outputs]
        step = PORT_ALIGNMENT // math.gcd(PORT_ALIGNMENT, *strides)
        if most := MOST_ELEMENTS // resolve(plan.largest, plan.sizes(of(1))) // step * step:
            starts = range(0, symbols[BATCH], most)
            return [(of(min(most, symbols[BATCH] - at)), [at * each for each in strides]) for at in starts]
    raise InputError(
        f"At the sizes {symbols}, a tensor is too large for the GPU kernels' 32-bit indices. "
        "Use smaller inputs, or device='cpu'."
    )


class HostExecutor(Executor):
    """Runs a plan on the host platform, through a function of its inputs and symbols."""

    def __init__(
        self, plan: Plan, function: Callable[[Sequence[NDArray[Any]], Point], list[NDArray[Any]]]
    ) -> None:
        super().__init__(plan)
        self._function = function

    def _launch(self, addresses: Sequence[int], point: Point, workspace: Workspace) -> None:
        arrays = [
            np.array(address, np.uint32).view(np.float32)
            if port.by_value
            else dlpack.view(address, port.shape_at(self.sizes(point)), np.dtype(port.dtype), None)
            for port, address in zip(self._ports, addresses, strict=True)
        ]
        count = len(self.plan.inputs)
        for output, result in zip(arrays[count:], self._function(arrays[:count], point), strict=True):
            output[...] = result
