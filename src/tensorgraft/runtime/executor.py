"""Running a plan on the arrays at given addresses."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import ModelError
from tensorgraft.runtime import dlpack, fork
from tensorgraft.runtime.memory import Memory, Pool, size_class
from tensorgraft.runtime.plan import Plan, Port, resolve

PORT_ALIGNMENT = 16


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

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._ports = plan.inputs + plan.outputs
        self._ruler = 0, 0  # the input and the axis of it that tell the length
        self._lengths: dict[int, int] = {}  # by the size of that axis
        if lengths := plan.lengths:
            shapes = [port.shape for port in plan.inputs]
            self._ruler = number, axis = next(
                (number, axis)
                for number, shape in enumerate(shapes)
                for axis in range(plan.batched, len(shape))
                if shape[axis] < 0
            )
            rows = enumerate(lengths.sizes, lengths.shortest)
            self._lengths = {sizes[shapes[number][axis]]: length for length, sizes in rows}

    def measure(self, inputs: Sequence[Any]) -> tuple[int, int]:
        """The batch size and the length of these arrays. Kernels check no bounds, so this does."""
        plan, length = self.plan, 0
        if plan.lengths:
            number, axis = self._ruler
            shape = inputs[number].shape
            length = self._lengths.get(shape[axis] if axis < len(shape) else 0, plan.lengths.tuned)
        sizes = plan.sizes(length)
        batch: int = inputs[0].shape[0] // resolve(plan.inputs[0].shape[0], sizes) if plan.batched else 1
        for port, array in zip(plan.inputs, inputs, strict=True):
            if array.shape != (expected := port.shape_at(batch, sizes)) or array.dtype != port.dtype:
                raise ModelError(
                    f"Value '{port.name}' is {array.dtype}{list(array.shape)}, but the engine was built for "
                    f"{port.dtype}{list(expected)}. Correct the model's declared shapes."
                )
        return batch, length

    def run(self, addresses: Sequence[int], batch: int, workspace: Workspace, length: int = 0) -> None:
        """Queue the plan on the workspace's stream, given each port's address."""
        limit = self.plan.max_batch
        with workspace.lock:
            while batch > limit:
                self._launch(addresses, limit, length, workspace)
                pairs = zip(addresses, self._ports, strict=True)
                addresses = [at + self._bytes(port, limit, length) for at, port in pairs]
                batch -= limit
            if batch:
                self._launch(addresses, batch, length, workspace)

    def _bytes(self, port: Port, batch: int, length: int) -> int:
        elements = math.prod(port.shape_at(batch, self.plan.sizes(length)))
        return 0 if port.parameter else elements * np.dtype(port.dtype).itemsize

    @abstractmethod
    def _launch(self, addresses: Sequence[int], batch: int, length: int, workspace: Workspace) -> None: ...


class HostExecutor(Executor):
    """Runs a plan on the host platform, through a function of its inputs, batch size and length."""

    def __init__(
        self, plan: Plan, function: Callable[[Sequence[NDArray[Any]], int, int], list[NDArray[Any]]]
    ) -> None:
        super().__init__(plan)
        self._function = function

    def _launch(self, addresses: Sequence[int], batch: int, length: int, workspace: Workspace) -> None:
        arrays = [
            np.array(address, np.uint32).view(np.float32)
            if port.by_value
            else dlpack.view(
                address, port.shape_at(batch, self.plan.sizes(length)), np.dtype(port.dtype), None
            )
            for port, address in zip(self._ports, addresses, strict=True)
        ]
        count = len(self.plan.inputs)
        for output, result in zip(arrays[count:], self._function(arrays[:count], batch, length), strict=True):
            output[...] = result
