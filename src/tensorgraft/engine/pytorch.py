"""Calls on PyTorch's CUDA tensors, which run on its current stream, in its memory, and do not block."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorgraft.engine.call import Call
from tensorgraft.engine.resources import Resources
from tensorgraft.engine.runner import Runner
from tensorgraft.errors import OutOfMemoryError
from tensorgraft.runtime import foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.executor import PORT_ALIGNMENT, Executor


def torch_for(arrays: Sequence[Any], resources: Resources) -> Any:
    """The torch module, if some of the arrays are on a GPU and all those are its tensors."""
    libraries = {foreign.torch_of(array) for array in arrays if foreign.on_device(array)}
    return libraries.pop() if len(libraries) == 1 and resources.device.gpu else None


def stream_getter(torch: Any) -> Any:
    # What torch.compile's own code calls; the public current_stream() takes microseconds longer.
    return torch._C._cuda_getCurrentRawStream


class TorchCall(Call):
    def __init__(self, resources: Resources, torch: Any) -> None:
        super().__init__(resources, stream_getter(torch)(resources.device.index))
        self._torch = torch

    def _view(self, array: Any, what: str) -> DeviceArray:
        foreign.require_device(array, self._resources.device, what)
        return _wrap(array.contiguous(), self._resources)

    def _empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        torch, device = self._torch, str(self._resources.device)
        try:
            tensor = torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device=device)
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"The GPU is out of memory for shape {shape}. Free some, or use a smaller batch."
            ) from error
        return _wrap(tensor, self._resources)

    def _settle(self) -> None:
        """PyTorch's allocator reuses memory in stream order, so there is nothing to wait for."""

    def _export(self, value: Any) -> Any:
        return value.owner if isinstance(value, DeviceArray) else value


def _wrap(tensor: Any, resources: Resources) -> DeviceArray:
    dtype = foreign.dtype_of(tensor)
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), dtype, resources.device, tensor)


def signature(inputs: tuple[Any, ...], out: tuple[Any, ...]) -> object:
    """Everything about a call's tensors that its checks depend on. None if they are not all tensors."""
    try:
        return len(out), *[(tensor.get_device(), tensor.shape, tensor.dtype) for tensor in inputs + out]
    except AttributeError:
        return None


class Replay:
    """Repeats a checked call of one plan on tensors of the same signature, in as little Python as can be."""

    def __init__(
        self,
        torch: Any,
        resources: Resources,
        runner: Runner,
        executor: Executor,
        inputs: dict[str, Any],
        outputs: dict[str, Any],
    ) -> None:
        self._torch = torch
        self._stream = stream_getter(torch)
        self._index = resources.device.index
        self._workspace = resources.workspace
        self._runner = runner
        self._executor = executor
        plan, names = executor.plan, [*inputs, *outputs]
        self._ports = [names.index(port.name) for port in plan.inputs + plan.outputs]
        self._batch, self._length = executor.measure(
            [_wrap(inputs[port.name], resources) for port in plan.inputs]
        )
        self._allocators = [  # the quickest of its public ways to allocate
            partial(torch.empty_strided, tuple(t.shape), t.stride(), dtype=t.dtype, device=t.device)
            for t in outputs.values()
        ]

    @classmethod
    def of(
        cls, torch: Any, resources: Resources, runner: Runner, inputs: dict[str, Any], outputs: dict[str, Any]
    ) -> "Replay | None":
        executor = runner.only_executor
        if executor is None or not all(map(foreign.on_device, (*inputs.values(), *outputs.values()))):
            return None
        if {port.name for port in executor.plan.outputs} != outputs.keys():
            return None
        return cls(torch, resources, runner, executor, inputs, outputs)

    def __call__(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any] | None:
        """The outputs, or None if the tensors need more than a launch."""
        if out and _overlap(inputs, out):
            return None
        try:
            outputs = out or [allocate() for allocate in self._allocators]
        except self._torch.OutOfMemoryError:
            return None
        tensors = (*inputs, *outputs)
        addresses = []
        for port in self._ports:
            tensor = tensors[port]
            address = tensor.data_ptr()
            if address % PORT_ALIGNMENT or not tensor.is_contiguous():
                return None
            addresses.append(address)
        self._executor.run(addresses, self._batch, self._workspace(self._stream(self._index)), self._length)
        self._runner.used = time.monotonic()
        return outputs


def _overlap(inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    for output in outputs:
        for tensor in inputs:
            if -tensor.nbytes < tensor.data_ptr() - output.data_ptr() < output.nbytes:
                return True
    return False
