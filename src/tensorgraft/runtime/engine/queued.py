"""Calls on the GPU arrays of a `Library`. They run on its current stream, in its memory, and do not block."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorgraft.errors import OutOfMemoryError
from tensorgraft.runtime import foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.engine.call import Call
from tensorgraft.runtime.engine.libraries import PER_THREAD, Library
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.engine.runner import Runner
from tensorgraft.runtime.executor import PORT_ALIGNMENT, Executor


class QueuedCall(Call):
    def __init__(self, resources: Resources, library: Library) -> None:
        super().__init__(resources, library.stream(resources.device.index))
        self._library = library

    def _view(self, array: Any, what: str) -> DeviceArray:
        foreign.require_device(array, self._resources.device, what)
        return _wrap(self._library.dense(array), self._library, self._resources)

    def _empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        library = self._library
        try:
            array = library.allocator(shape, np.dtype(dtype), self._resources.device.index)()
        except library.out_of_memory as error:
            raise OutOfMemoryError(
                f"The GPU is out of memory for shape {shape}. Free some, or use a smaller batch."
            ) from error
        return _wrap(array, library, self._resources)

    def _settle(self) -> None:
        """The library's allocator reuses memory in stream order, so there is nothing to wait for."""

    def _export(self, value: Any) -> Any:
        return value.owner if isinstance(value, DeviceArray) else value


def _wrap(array: Any, library: Library, resources: Resources) -> DeviceArray:
    dtype = foreign.dtype_of(array)
    return DeviceArray(library.address(array), tuple(array.shape), dtype, resources.device, array)


class Replay:
    """Repeats a checked call of one plan on arrays of the same signature, in as little Python as can be."""

    def __init__(
        self,
        library: Library,
        resources: Resources,
        runner: Runner,
        executor: Executor,
        inputs: dict[str, Any],
        outputs: dict[str, Any],
    ) -> None:
        self._stream, self._address, self._is_dense = library.stream, library.address, library.is_dense
        self._out_of_memory = library.out_of_memory
        self._index = resources.device.index
        self._is_capturing = resources.device.platform.is_capturing
        self._workspace = resources.workspace
        self._runner = runner
        self._executor = executor
        plan, names = executor.plan, [*inputs, *outputs]
        self._ports = [names.index(port.name) for port in plan.inputs + plan.outputs]
        symbols = runner.variant.symbols({name: tuple(array.shape) for name, array in inputs.items()})
        sources = [_wrap(inputs[port.name], library, resources) for port in plan.inputs]
        self._point = executor.measure(sources, symbols)
        self._allocators = [
            library.allocator(tuple(array.shape), foreign.dtype_of(array), self._index)
            for array in outputs.values()
        ]

    @classmethod
    def of(
        cls,
        library: Library,
        resources: Resources,
        runner: Runner,
        inputs: dict[str, Any],
        outputs: dict[str, Any],
    ) -> "Replay | None":
        executor = runner.only_executor
        if executor is None or not all(map(foreign.on_device, (*inputs.values(), *outputs.values()))):
            return None
        if {port.name for port in executor.plan.outputs} != outputs.keys():
            return None
        return cls(library, resources, runner, executor, inputs, outputs)

    def __call__(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any] | None:
        """The outputs, or None if the arrays need more than a launch."""
        stream = self._stream(self._index)
        if stream == PER_THREAD or self._is_capturing(stream) or (out and self._overlap(inputs, out)):
            return None
        try:
            outputs = out or [allocate() for allocate in self._allocators]
        except self._out_of_memory:
            return None
        arrays = (*inputs, *outputs)
        addresses = []
        for port in self._ports:
            array = arrays[port]
            address = self._address(array)
            if address % PORT_ALIGNMENT or not self._is_dense(array):
                return None
            addresses.append(address)
        self._executor.run(addresses, self._point, self._workspace(stream))
        self._runner.used = time.monotonic()
        return outputs

    def _overlap(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        for output in outputs:
            for array in inputs:
                if -array.nbytes < self._address(array) - self._address(output) < output.nbytes:
                    return True
        return False
