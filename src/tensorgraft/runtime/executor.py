"""Running a plan on the arrays at given addresses."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import ModelError
from tensorgraft.runtime import dlpack
from tensorgraft.runtime.memory import Memory, Pool, size_class
from tensorgraft.runtime.plan import Plan, Port

PORT_ALIGNMENT = 16


class Workspace:
    """A stream and its arena. Work on a stream runs in order, so its plans and shapes share the arena."""

    def __init__(self, stream: int, pool: Pool) -> None:
        self.stream = stream
        self.lock = threading.Lock()  # held while launching
        self._pool = pool
        self._arena: Memory | None = None

    def arena(self, size: int) -> int:
        """The address of at least that many bytes. It changes when the arena grows."""
        if self._arena is None or self._arena.size < size:
            self._arena = None  # first, so that the new one can take its place
            self._arena = self._pool.allocate(size_class(size))
        return self._arena.address


def port_shape(port: Port, batch: int) -> tuple[int, ...]:
    return port.shape if port.parameter or not port.shape else (port.shape[0] * batch, *port.shape[1:])


class Executor(ABC):
    """A plan that is ready to run, from any number of threads."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._ports = plan.inputs + plan.outputs
        self._sample_bytes = [
            0 if port.parameter else math.prod(port.shape) * np.dtype(port.dtype).itemsize
            for port in self._ports
        ]

    def batch(self, inputs: Sequence[Any]) -> int:
        """The batch size of these arrays. Kernels check no bounds, so the arrays are checked here."""
        ports = self.plan.inputs
        batch: int = inputs[0].shape[0] // ports[0].shape[0] if self.plan.batched else 1
        for port, array in zip(ports, inputs, strict=True):
            if array.shape != port_shape(port, batch) or array.dtype != port.dtype:
                raise ModelError(
                    f"Value '{port.name}' is {array.dtype}{list(array.shape)}, but the engine was built for "
                    f"{port.dtype}{list(port_shape(port, batch))}. Correct the model's declared shapes."
                )
        return batch

    def run(self, addresses: Sequence[int], batch: int, workspace: Workspace) -> None:
        """Queue the plan on the workspace's stream, given each port's address."""
        limit = self.plan.max_batch
        with workspace.lock:
            while batch > limit:
                self._launch(addresses, limit, workspace)
                addresses = [
                    at + limit * size for at, size in zip(addresses, self._sample_bytes, strict=True)
                ]
                batch -= limit
            if batch:
                self._launch(addresses, batch, workspace)

    @abstractmethod
    def _launch(self, addresses: Sequence[int], batch: int, workspace: Workspace) -> None: ...


class HostExecutor(Executor):
    """Runs a plan on the host platform, through a function of its inputs and batch size."""

    def __init__(
        self, plan: Plan, function: Callable[[Sequence[NDArray[Any]], int], list[NDArray[Any]]]
    ) -> None:
        super().__init__(plan)
        self._function = function

    def _launch(self, addresses: Sequence[int], batch: int, workspace: Workspace) -> None:
        arrays = [
            np.array(address, np.uint32).view(np.float32)
            if port.by_value
            else dlpack.view(address, port_shape(port, batch), np.dtype(port.dtype), None)
            for port, address in zip(self._ports, addresses, strict=True)
        ]
        count = len(self.plan.inputs)
        for output, result in zip(arrays[count:], self._function(arrays[:count], batch), strict=True):
            output[...] = result
