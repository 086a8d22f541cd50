"""The work of one kernel call."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tensorgraft.backends.cuda.arguments import Number, Output, Stored, Tactic, describe
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Layer
from tensorgraft.runtime.plan import Grid

__all__ = ["Grid", "Job", "power_above"]


def power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(ABC):
    kernel: str  # a module in `kernels`, a dot, and a function
    storage: Storage
    layers: tuple[Layer, ...]
    arguments: tuple[Any, ...]
    rows: int | Number  # what the kernel multiplies by the batch size
    shape: str  # the work for one image; jobs that agree in it are equally fast, and share their timings
    slow_to_compile: ClassVar[bool] = False

    @abstractmethod
    def tactics(self, target: Target) -> list[Tactic]:
        """Every tactic that gives the right answer and may fit the target."""

    @abstractmethod
    def grid(self, tactic: Tactic) -> Grid: ...

    @abstractmethod
    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        """Microseconds, good enough to rank tactics and to choose between fusing and not."""

    def registers(self, tactic: Tactic) -> int | None:
        """The most for each thread, where the few more that the compiler would take cost a resident block."""
        return None

    @property
    def images(self) -> int:
        """At batch 1."""
        return self.storage.program.tensors[self.layers[0].output].image[0]

    @property
    def in_place(self) -> list[tuple[Stored, Stored]]:
        """Outputs, each with an input of its shape of which every element is read before it is written."""
        outputs = (out for out in self.arguments if isinstance(out, Output))
        return [(out.pointer, out.side.pointer) for out in outputs if out.side]

    @cached_property
    def traffic(self) -> int:
        """The bytes that it reads from memory and writes there, at batch 1."""
        written = {layer.output for layer in self.layers}
        read = {name for layer in self.layers for name in layer.reads} - written
        readers = self.storage.program.readers
        kept = {name for name in written if name in self.storage.ports or set(readers[name]) - {*self.layers}}
        return self.storage.traffic(read | kept)

    def description(self, tactic: Tactic) -> str:
        """The kernel to compile. Jobs that differ only in what is passed at run time get the same one."""
        arguments = [*self._described, describe(tactic)]
        return json.dumps(
            {"kernel": self.kernel, "arguments": arguments, "registers": self.registers(tactic)}
        )

    @cached_property
    def _described(self) -> list[Any]:
        return [describe(argument) for argument in (*self.arguments, self.rows)]
