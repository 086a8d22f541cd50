"""What a backend builds for one segment: all that is needed to run it, with no compiler.

A negative number in a plan stands for a size that depends on the call's shapes: -1 for the value of the first
of `Plan.formulas`, -2 for the second, and so on.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tensorgraft.shapes.evaluator import compiled

INTERPRETER = "interpreter"
MOST_ELEMENTS = 2**31 - 2**24  # kernels index with 32 bits, and a tile may reach past the end
EXPANDED = {"int8": "int16", "float32": "float32"}  # the type that an `Expansion` makes of each

Point = tuple[int, ...]  # the values of a plan's symbols
Sizes = Sequence[int]  # those of its formulas, last first, so that a negative number is an index


def resolve(number: int, sizes: Sizes) -> int:
    return sizes[number] if number < 0 else number


@dataclass(frozen=True)
class Port:
    """An input or output: a dense row-major array whose address is a multiple of 16."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    parameter: bool = False  # a constant of a layer that is given at each run

    @property
    def by_value(self) -> bool:
        """Whether it is one float32, whose bits take the place of an address."""
        return self.parameter and not self.shape

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(resolve(dim, sizes) for dim in self.shape)


@dataclass(frozen=True)
class Kernel:
    entry: str
    code: bytes  # a cubin or an ELF object, or for the interpreter the description it would be compiled from
    threads: int = 0
    shared_bytes: int = 0


@dataclass(frozen=True)
class Pointer:
    """A kernel argument: a byte of the weights or of the arena, or a port by its number.

    On the CPU, it may also be a byte of what the `Expansion`s make, or the call's word for faults.
    """

    space: Literal["weights", "arena", "port", "expanded", "fault"]
    offset: int


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument: a TMA descriptor (CUtensorMap). In a CUDA graph, it cannot be of a port."""

    pointer: Pointer
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of all axes but the last
    box: tuple[int, ...]  # what one TMA instruction copies
    spacing: tuple[int, ...] = ()  # the traversal strides of all axes but the last, unless they are all 1


class Mapped(NamedTuple):
    """A `TensorMap` with the address and the sizes of one call."""

    map: TensorMap
    address: int
    shape: Sequence[int]
    strides: Sequence[int]


@dataclass(frozen=True)
class Work:
    """What a launch has to do, from which a profile works out the least time that it could take."""

    shape: str = ""  # in words; launches that agree in it do the same work
    tactic: str = ""
    writes: tuple[str, ...] = ()  # the output of each of its layers
    traffic: int = 0  # bytes of tensors read and written
    weight_bytes: int = 0
    macs: int = 0
    factors: str = ""  # the type that is multiplied: a dtype's name, or "tf32"


@dataclass(frozen=True)
class Grid:
    """What a CPU kernel can be cut along for threads, and about how many cycles a part takes."""

    rows: int
    columns: int
    row_cycles: int  # for each of its rows, however many columns it has
    column_cycles: int  # and for each of its columns
    cell_cycles: int
    scratch_bytes: int  # for each thread
    row_slack: int = 0  # the percentage of its last row, and of its last column, that is empty
    column_slack: int = 0


@dataclass(frozen=True)
class Expansion:
    """Weights that are made from fewer ones as a CPU plan is loaded, which keeps its file small.

    They are `matrix @ source`, for a source of `shape` and `dtype` at `offset` in the weights.
    """

    offset: int
    shape: tuple[int, int, int]
    dtype: str
    matrix: tuple[tuple[float, ...], ...]
    destination: int

    @property
    def nbytes(self) -> int:
        return self.shape[0] * len(self.matrix) * self.shape[2] * np.dtype(EXPANDED[self.dtype]).itemsize


@dataclass(frozen=True)
class Launch:
    label: str
    kernel: str  # a key of `Plan.kernels`
    arguments: tuple[Pointer | TensorMap | int, ...]  # an int is a size, or the bits of a float32
    tiles: int
    persistent: bool = False  # whether each block loops over the tiles, and there is at most one for each SM
    work: Work = Work()
    grid: Grid | None = None  # on the CPU
    after: tuple[int, ...] | None = None  # on a GPU, the launches that it waits for; None is the one before

    def blocks(self, sizes: Sizes, sm_count: int) -> int:
        tiles = resolve(self.tiles, sizes)
        return min(tiles, sm_count) if self.persistent else tiles

    def values(self, weights: int, arena: int, ports: Sequence[int], sizes: Sizes) -> list[int | Mapped]:
        """What the kernel is called with, given where things are."""

        def value(argument: Pointer | int) -> int:
            if isinstance(argument, int):
                return sizes[argument] % 2**32 if argument < 0 else argument
            if argument.space == "arena":
                return arena + resolve(argument.offset, sizes)
            return weights + argument.offset if argument.space == "weights" else ports[argument.offset]

        def mapped(tensor: TensorMap) -> Mapped:
            shape, strides = ([resolve(x, sizes) for x in each] for each in (tensor.shape, tensor.strides))
            return Mapped(tensor, value(tensor.pointer), shape, strides)

        return [mapped(each) if isinstance(each, TensorMap) else value(each) for each in self.arguments]


@dataclass(frozen=True)
class Schedule:
    """Launches that were chosen for one tuning point. They are right for all sizes."""

    work: int  # `Plan.work` at that point
    launches: tuple[Launch, ...]
    arena_bytes: int

    def __post_init__(self) -> None:
        if any(not 0 <= earlier < step for step, each in enumerate(self.dependencies) for earlier in each):
            raise ValueError("a launch waits for one that does not come before it")

    @property
    def dependencies(self) -> list[tuple[int, ...]]:
        return [
            (step - 1,) * (step > 0) if launch.after is None else launch.after
            for step, launch in enumerate(self.launches)
        ]


@dataclass(frozen=True)
class Shuffle:
    """Weights whose bytes were reordered for one kernel. Only a file needs it, to store them once."""

    order: tuple[int, ...]  # where each byte of a run of this length lies in the plain rows
    spans: tuple[tuple[int, int], ...]  # the start and the end of each array of such runs


@dataclass(frozen=True)
class Plan:
    target: str  # "sm_90" and so on, INTERPRETER, or a CPU's instruction set
    inputs: tuple[Port, ...]  # ports are numbered from the first input to the last output
    outputs: tuple[Port, ...]
    kernels: Mapping[str, Kernel]
    weights: bytes | memoryview
    schedules: tuple[Schedule, ...]
    symbols: tuple[str, ...] = ()  # those of the variant's free sizes that it depends on
    formulas: tuple[str, ...] = ()  # of the symbols, for `shapes/evaluator.py`
    work: int = 1  # how much it has to do
    largest: int = 1  # the elements of its largest buffer
    separate_samples: bool = False  # whether the batch leads its ports, and can run in slices
    shuffles: tuple[Shuffle, ...] = ()
    expansions: tuple[Expansion, ...] = ()
    faults: tuple[str, ...] = ()  # what is wrong with the inputs if a CPU kernel reports 1, 2 and so on

    def __post_init__(self) -> None:
        compiled(self.symbols, self.formulas)  # so that a damaged file is refused when it is opened

    def sizes(self, point: Point) -> Sizes:
        return compiled(self.symbols, self.formulas)(*point)[::-1]

    def schedule(self, sizes: Sizes) -> Schedule:
        """The one that was chosen for about as much work."""
        work = max(resolve(self.work, sizes), 1)
        return min(self.schedules, key=lambda schedule: abs(math.log(max(schedule.work, 1) / work)))
