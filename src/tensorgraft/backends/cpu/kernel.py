"""A kernel that is being written: its arguments, the tensors and constants behind them, and its scratch."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.runtime.cpu.builder import I8, I64, Function, Int, Pointer, Value
from tensorgraft.runtime.cpu.scheduler import KERNEL_PARAMETERS
from tensorgraft.runtime.plan import EXPANDED
from tensorgraft.shapes.dim import Dim, Expr

CACHE_LINE = 64


@dataclass(frozen=True)
class Stored:
    """The address of a tensor."""

    name: str


@dataclass(frozen=True, eq=False)
class Packed:
    """The address of a constant array, or of `matrix @ array` if there is a matrix."""

    array: NDArray[Any]
    matrix: NDArray[Any] | None = None


@dataclass(frozen=True)
class Fault:
    """The address of the word where a kernel reports what is wrong with a call's inputs."""


@dataclass(frozen=True)
class FaultNumber:
    """What it writes there."""

    message: str


Argument = Dim | Stored | Packed | Fault | FaultNumber


class KernelWriter(Function):
    """Addresses and free sizes are arguments, so that layers of one shape share their code."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(KERNEL_PARAMETERS)
        self.storage, self.tensors, self.isa = storage, storage.tensors, storage.isa
        self.arguments: list[Argument] = []
        self.scratch_bytes: Dim = 0
        self.local: dict[str, Pointer] = {}  # where row 0 would be, of tensors that are held in scratch
        self._values: dict[Hashable, Value] = {}

    def argument(self, argument: Argument, key: Hashable = None) -> Value:
        """Arguments of one `key` are passed once."""
        key = argument if key is None else key
        if key not in self._values:
            with self.at_entry():
                table, bases = (self.pointer(address, I64) for address in self.parameters[:2])
                value = (table + (2 * len(self.arguments) + 1)).load()
                if isinstance(argument, Stored | Packed | Fault):
                    value += (bases + (table + 2 * len(self.arguments)).load()).load()
            self._values[key] = value
            self.arguments.append(argument)
        return self._values[key]

    def size(self, size: Dim) -> Int:
        return self.argument(size) if isinstance(size, Expr) else int(size)

    def sizes(self, sizes: Sequence[Dim]) -> list[Int]:
        return list(map(self.size, sizes))

    def tensor(self, name: str) -> Pointer:
        return self.local.get(name) or self.pointer(self.argument(Stored(name)), self.tensors[name].dtype)

    def pitch(self, name: str) -> Int:
        return self.size(self.storage.pitch(name))

    def constant(self, array: NDArray[Any], matrix: NDArray[Any] | None = None) -> Pointer:
        address = self.argument(Packed(array, matrix), key=("constant", id(array)))
        return self.pointer(address, array.dtype if matrix is None else EXPANDED[array.dtype.name])

    def scratch(self, elements: Dim, dtype: DTypeLike) -> Pointer:
        """Memory of this thread's own, with anything in it."""
        with self.at_entry():
            start = self.pointer(self.parameters[-1], I8) + self.size(self.scratch_bytes)
        self.scratch_bytes += round_up(elements * np.dtype(dtype).itemsize, CACHE_LINE)
        return start.cast(dtype)

    def report(self, message: str) -> None:
        """Make the call fail with this message, once it has run to its end."""
        self.pointer(self.argument(Fault()), I64).store(self.argument(FaultNumber(message)))
