"""The work of one kernel call."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorgraft.backends.cuda.arguments import Number, Tactic, describe
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.layers.layer import Layer


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(ABC):
    kernel: str  # a module in `kernels`, a dot, and a function
    layers: tuple[Layer, ...]
    arguments: tuple[Any, ...]
    rows: int | Number  # of the output, at batch 1
    images: int  # at batch 1
    shape: str  # the work for one image; jobs that agree in it are equally fast, and share their timings

    @abstractmethod
    def tactics(self, target: Target) -> list[Tactic]:
        """Every tactic that gives the right answer and may fit the target."""

    @abstractmethod
    def tiles_across(self, tactic: Tactic) -> int: ...

    @abstractmethod
    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        """Microseconds, good enough to rank tactics and to choose between fusing and not."""

    @property
    def row_count(self) -> int:
        return int(self.rows.value) if isinstance(self.rows, Number) else self.rows

    def blocks(self, tactic: Tactic, batch: int) -> int:
        return -(-self.row_count * batch // tactic.rows) * self.tiles_across(tactic)

    def description(self, tactic: Tactic) -> str:
        """The kernel to compile. Jobs that differ only in what is passed at run time get the same one."""
        return json.dumps({"kernel": self.kernel, "arguments": [*self._described, describe(tactic)]})

    @cached_property
    def _described(self) -> list[Any]:
        return [describe(argument) for argument in (*self.arguments, self.rows)]
