"""A job: one kernel launch for one or more consecutive layers, before its tactic is chosen."""

import hashlib
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from tensorgraft.backends.cuda.arguments import Number, Output, Stored, Tactic, describe
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Layer
from tensorgraft.runtime.plan import Grid

__all__ = ["Grid", "Job", "next_power_of_2"]


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(ABC):
    kernel: str  # a module in `kernels`, a dot, and a function
    storage: Storage
    layers: tuple[Layer, ...]
    arguments: NamedTuple  # one field for each of the kernel's own parameters, with its name
    rows: int | Number  # what the kernel multiplies by the batch size
    workload: str  # the work for one image, in words: profiles show it, and it keys the shipped tactics
    slow_to_compile: ClassVar[bool] = False
    optional: ClassVar[bool] = (
        False  # whether it is written in Gluon, and a portable job covers the same layers
    )

    @abstractmethod
    def tactics(self, target: Target) -> list[Tactic]:
        """Every tactic that gives the right answer and may fit the target."""

    @abstractmethod
    def grid(self, tactic: Tactic) -> Grid: ...

    @abstractmethod
    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        """Microseconds, good enough to rank tactics and to choose between fusing and not."""

    def registers(self, tactic: Tactic) -> int | None:
        """A cap on registers per thread (maxnreg), where a few more would lower occupancy by a block."""
        return None

    @property
    def images(self) -> int:
        """The size of the output's first axis at batch 1."""
        return self.storage.program.tensors[self.layers[0].output].image[0]

    @property
    def in_place(self) -> list[tuple[Stored, Stored]]:
        """Each output with an input that it may overwrite, since every element is read first."""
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
        chosen = {"tactic": describe(tactic), "registers": self.registers(tactic), "optional": self.optional}
        return json.dumps(self._described | chosen)

    @cached_property
    def timing_key(self) -> str:
        """Jobs that agree in it run the same code on the same sizes, and so share their timings.

        It adds to the workload all that is compiled in: the epilogue, padding, row pitches and operand types.
        """
        return f"{self.workload} {hashlib.sha256(json.dumps(self._described).encode()).hexdigest()[:16]}"

    @cached_property
    def _described(self) -> dict[str, Any]:
        arguments = {name: describe(value) for name, value in self.arguments._asdict().items()}
        return {"kernel": self.kernel, "arguments": arguments, "rows": describe(self.rows)}
