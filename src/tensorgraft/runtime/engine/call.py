"""One call's values, each moved between host and device only when a step needs it there."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorgraft.errors import InputError
from tensorgraft.runtime import foreign, inputs
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.executor import PORT_ALIGNMENT, Executor, Workspace
from tensorgraft.runtime.variant import Crop, ReadBack, Spec
from tensorgraft.shapes.dim import Values
from tensorgraft.transfer.manager import writable


class Call:
    """Runs on a stream that the caller lends it, and must outlive that stream's work."""

    def __init__(self, resources: Resources, stream: int) -> None:
        self.stream = stream
        self.compute_stream = stream  # where plans run
        self._resources = resources
        self._platform = resources.device.platform
        self._copier = resources.transfers.copier
        self._host: dict[str, Any] = {}
        self._device: dict[str, DeviceArray] = {}
        self._given: list[Any] = []  # the inputs, as the steps see them
        self._example: object = None  # the input whose type the results take
        self._to_device = False
        self.shapes: inputs.Shapes = {}  # of the inputs

    def accept(self, arrays: Mapping[str, Any], specs: Sequence[Spec]) -> dict[str, inputs.Shape]:
        """Check and take the inputs. Returns their shapes."""
        resident = []
        for spec in specs:
            array = arrays[spec.name]
            if foreign.on_device(array):
                self._device[spec.name] = self._view(array, f"Input '{spec.name}'")
                inputs.check_type(self._device[spec.name], spec)
                resident.append(array)
            else:
                self._host[spec.name] = inputs.host_input(array, spec)
        self._to_device = bool(resident)
        self._example = next(iter(resident or arrays.values()), None)
        values = self._host | self._device
        self._given = list(values.values())
        self.shapes = shapes = inputs.shapes_of({spec.name: values[spec.name] for spec in specs})
        inputs.check_shapes(shapes, specs)
        return shapes

    def snapshot(self, uploaded: Collection[str]) -> None:
        """Copy the inputs, so that the caller may reuse them. Those named are bound for the device."""
        for name, array in self._device.items():
            self._device[name] = self._on_device(array)
        for name, array in self._host.items():
            if name in uploaded:  # their upload then overlaps the next call's copy
                self._host[name] = self._copier.staged(array)
            elif isinstance(array, np.ndarray):
                self._host[name] = array.copy()
        self._given = []

    def host(self, name: str) -> Any:
        if name not in self._host:
            source = self._device[name]
            self._host[name] = np.empty(source.shape, source.dtype)
            self._copier.copy(self._host[name], source, self.stream)
        return self._host[name]

    def device(self, name: str) -> DeviceArray:
        if name not in self._device:
            self._device[name] = self._on_device(self._host[name])
        elif self._device[name].address % PORT_ALIGNMENT:
            self._device[name] = self._on_device(self._device[name])
        return self._device[name]

    def store(self, values: Iterable[tuple[str, Any]]) -> None:
        """Take values that were computed on the host."""
        self._host.update(values)

    def launch(self, executor: Executor, symbols: Values) -> None:
        if executor.takes_host_arrays:
            self._launch_in_place(executor, symbols)
            return
        sources = [self.device(port.name) for port in executor.plan.inputs]
        point = executor.measure(sources, symbols)
        sizes = executor.sizes(point)
        results = {port.name: self._empty(port.shape_at(sizes), port.dtype) for port in executor.plan.outputs}
        self._device |= results
        addresses = [array.address for array in (*sources, *results.values())]
        try:
            executor.run(addresses, point, self._workspace())
        finally:
            # The other direction needs nothing: copies block, and earlier plans ran on the same stream.
            if self.compute_stream != self.stream:
                self._platform.order(self.compute_stream, self.stream)

    def _launch_in_place(self, executor: Executor, symbols: Values) -> None:
        sources = [np.asarray(self.host(port.name), order="C") for port in executor.plan.inputs]
        point = executor.measure(sources, symbols)
        sizes = executor.sizes(point)
        results = {port.name: np.empty(port.shape_at(sizes), port.dtype) for port in executor.plan.outputs}
        self._host |= results
        executor.run([array.ctypes.data for array in (*sources, *results.values())], point, self._workspace())

    def crop(self, crops: Iterable[Crop]) -> None:
        """Only the counts come to the host."""
        for crop in crops:
            source, count = self.device(crop.source), int(self.host(crop.count).item())
            part = source.view((*source.shape[: crop.axis], count, *source.shape[crop.axis + 1 :]))
            self._device[crop.output] = self._on_device(part) if self._to_device else part

    def read_back(self, sizes: Iterable[ReadBack]) -> dict[str, int]:
        """The symbols that the data has decided."""
        symbols = {}
        for size in sizes:
            symbols[size.symbol] = found = int(self.host(size.value))
            if found > size.most:
                raise InputError(
                    f"These inputs make '{size.value}' a length of {found:,}, and GPU kernels take at most "
                    f"{size.most:,}. Use shorter inputs, or device='cpu'."
                )
        return symbols

    def forget(self, names: Collection[str]) -> None:
        if not self._device.keys().isdisjoint(names):
            self._settle()
        for name in names:
            self._host.pop(name, None)
            self._device.pop(name, None)

    def results(self, names: Sequence[str]) -> dict[str, Any]:
        """Values in memory of their own, in the array type that came in."""
        values = {name: self._result(name) for name in names}
        self._settle()
        return {name: self._export(value) for name, value in values.items()}

    def write(self, out: Mapping[str, Any]) -> None:
        """Copy values into the caller's arrays, all of which are checked first. They may be the inputs."""
        pairs = []
        for name, array in out.items():
            value = self._unshared(self._device[name] if name in self._device else self._host[name])
            what = f"The array for output '{name}'"
            pairs.append((writable(array, value, self._resources.device, self.stream, what), value))
        for destination, value in pairs:
            self._copy(destination, value)

    def _result(self, name: str) -> Any:
        value = self._host.get(name)
        fits_device = name in self._device or (isinstance(value, np.ndarray) and value.dtype.kind != "O")
        return self._unshared(self.device(name) if self._to_device and fits_device else self.host(name))

    def _unshared(self, value: Any) -> Any:
        if isinstance(value, DeviceArray):
            return self._on_device(value) if any(value is given for given in self._given) else value
        hosted = (given for given in self._given if isinstance(given, np.ndarray))
        if isinstance(value, np.ndarray) and any(np.may_share_memory(value, given) for given in hosted):
            return value.copy()
        return value

    def _on_device(self, source: Any) -> DeviceArray:
        array = self._empty(source.shape, source.dtype)
        self._copy(array, source)
        return array

    def _copy(self, destination: Any, source: Any) -> None:
        self._copier.copy(destination, source, self.stream)

    def _workspace(self) -> Workspace:
        return self._resources.workspace(self.compute_stream)

    def _view(self, array: Any, what: str) -> DeviceArray:
        return foreign.device_view(array, self._resources.device, self.stream, what)

    def _empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return self._resources.transfers.empty(shape, dtype)

    def _settle(self) -> None:
        """Make it safe to drop or hand out device memory."""
        self._platform.wait(self.stream)

    def _export(self, value: Any) -> Any:
        return foreign.like(self._example, value) if isinstance(value, np.ndarray | DeviceArray) else value
