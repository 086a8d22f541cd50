"""A job: one kernel launch for one or more consecutive layers, before its tactic is chosen."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from tensorgraft.backends.cuda.arguments import Output, Stored, Tactic, describe
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Layer
from tensorgraft.shapes.dim import BATCH, Dim, Values, ceil_divide, content, evaluate, symbols_of


@dataclass(frozen=True)
class Grid:
    """How many blocks a kernel is launched with."""

    rows: Dim
    tile_rows: int
    tiles_across: Dim
    most: int | None = None  # for a persistent kernel, which loops over the tiles: the SM count

    @cached_property
    def tiles(self) -> Dim:
        return ceil_divide(self.rows, self.tile_rows) * self.tiles_across


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(ABC):
    kernel: str  # a module in `kernels`, a dot, and a function
    storage: Storage
    layers: tuple[Layer, ...]
    arguments: NamedTuple  # one field for each of the kernel's own parameters, with its name
    rows: Dim  # or images or sequences: what the kernel counts
    # The work for one image at given sizes, in words: profiles show it, and it keys the shipped tactics.
    workload: Callable[[Values], str]
    compile_cost: ClassVar[float] = 1.0  # its compile time, with that of a portable GEMM as 1
    takes_packed: ClassVar[bool] = False  # whether its kernel skips the rows past the packed tokens
    timed: ClassVar[bool] = True  # whether autotuning runs it
    optional: ClassVar[bool] = (
        False  # whether it is written in Gluon, and a portable job covers the same layers
    )

    @abstractmethod
    def tactics(self, target: Target) -> list[Tactic]:
        """Every tactic that gives the right answer and may fit the target."""

    @abstractmethod
    def grid(self, tactic: Tactic) -> Grid: ...

    def is_faster_alone(self, at: Values, target: Target) -> bool:
        """Whether autotuning, which times a kernel apart from its neighbours, would wrongly favour it."""
        return False

    @abstractmethod
    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        """Microseconds, good enough to rank tactics and to choose between fusing and not."""

    def registers(self, tactic: Tactic) -> int | None:
        """A cap on registers per thread (maxnreg), where a few more would lower occupancy by a block."""
        return None

    def tile_count(self, tactic: Tactic, at: Values) -> int:
        if tactic not in self._grids:
            self._grids[tactic] = self.grid(tactic)
        return evaluate(self._grids[tactic].tiles, at)

    def blocks(self, tactic: Tactic, at: Values) -> int:
        tiles = self.tile_count(tactic, at)
        return min(tiles, self._grids[tactic].most or tiles)

    def microseconds(self, block: cost.Block, tactic: Tactic, at: Values, target: Target) -> float:
        """The estimate for a grid of such blocks."""
        return cost.microseconds(block, self.blocks(tactic, at), evaluate(self.traffic, at), target)

    @cached_property
    def row_factors(self) -> tuple[int, Dim]:
        """`rows` as the kernel's constant of that name, times its `Run.batch`."""
        only_batch = all(symbol.name == BATCH for symbol in symbols_of(self.rows))
        constant = content(self.rows) if only_batch else 1
        return constant, self.rows // constant

    @property
    def images(self) -> Dim:
        """The size of the output's first axis."""
        return self.storage.program.tensors[self.layers[0].output].image[0]

    @property
    def in_place(self) -> list[tuple[Stored, Stored]]:
        """Each output with an input that it may overwrite, since every element is read first."""
        outputs = (out for out in self.arguments if isinstance(out, Output))
        return [(out.pointer, out.side.pointer) for out in outputs if out.side]

    @cached_property
    def traffic(self) -> Dim:
        """The bytes that it reads from memory and writes there."""
        written = {layer.output for layer in self.layers}
        read = {name for layer in self.layers for name in layer.reads} - written
        readers = self.storage.program.readers
        kept = {name for name in written if name in self.storage.ports or set(readers[name]) - {*self.layers}}
        return self.storage.traffic(read | kept)

    def description(self, tactic: Tactic) -> str:
        """The kernel to compile. Jobs that differ only in what is passed at run time get the same one."""
        chosen = {"tactic": describe(tactic), "registers": self.registers(tactic), "optional": self.optional}
        return json.dumps(self._described | chosen)

    def timing_key(self, at: Values) -> tuple[str, int]:
        """Jobs that agree in it run the same code on the same sizes, and so share their timings.

        It adds to the workload all that is compiled in: the epilogue, padding, row pitches and operand types.
        """
        return f"{self.workload(at)} {self._digest}", evaluate(self.images, at)

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(json.dumps(self._described).encode()).hexdigest()[:16]

    @cached_property
    def _grids(self) -> dict[Tactic, Grid]:
        return {}

    @cached_property
    def _described(self) -> dict[str, Any]:
        arguments = {name: describe(value) for name, value in self.arguments._asdict().items()}
        return {"kernel": self.kernel, "arguments": arguments, "rows": self.row_factors[0]}
