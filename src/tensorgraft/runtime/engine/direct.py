"""The short path for NumPy arrays on the CPU, once a call of the same shapes and types has been checked."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tensorgraft.runtime.engine.runner import Runner
from tensorgraft.runtime.executor import Executor, Workspace
from tensorgraft.runtime.plan import Point


def key(inputs: Sequence[Any]) -> object:
    """Everything about a call's arrays that its checks depend on. None unless they are dense and NumPy's."""
    found = []
    for array in inputs:
        if type(array) is not np.ndarray or not array.flags.c_contiguous:
            return None
        found.append((array.shape, array.dtype))
    return tuple(found)


@dataclass(frozen=True)
class DirectCall:
    runner: Runner
    executor: Executor
    point: Point
    sources: Sequence[int]  # for each input port, which of the call's arrays it is
    ports: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]  # the outputs
    results: Sequence[int]  # for each of the model's outputs, which of those it is

    @classmethod
    def of(cls, runner: Runner, arrays: Mapping[str, Any], outputs: Sequence[str]) -> Self | None:
        """None unless one plan takes the arrays as they are, and writes each output."""
        executor, inputs = runner.only_executor, list(arrays)
        if not (executor and executor.takes_host_arrays):
            return None
        plan, written = executor.plan, [port.name for port in executor.plan.outputs]
        if sorted(written) != sorted(outputs) or any(
            arrays[spec.name].dtype != spec.dtype for spec in runner.variant.inputs
        ):
            return None
        symbols = runner.variant.symbols({name: array.shape for name, array in arrays.items()})
        point = executor.measure([arrays[port.name] for port in plan.inputs], symbols)
        ports = [(port.shape_at(executor.sizes(point)), np.dtype(port.dtype)) for port in plan.outputs]
        sources = [inputs.index(port.name) for port in plan.inputs]
        return cls(runner, executor, point, sources, ports, list(map(written.index, outputs)))

    def __call__(self, inputs: Sequence[Any], workspace: Workspace) -> list[Any]:
        self.runner.used = time.monotonic()
        outputs = [np.empty(*port) for port in self.ports]
        arrays = [inputs[index] for index in self.sources] + outputs
        self.executor.run([array.ctypes.data for array in arrays], self.point, workspace)
        return [outputs[index] for index in self.results]
