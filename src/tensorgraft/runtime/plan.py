"""What the CUDA backend builds for one segment: all that is needed to run it, with no compiler.

In a plan for a range of lengths, a negative number stands for one that depends on the length. It is an index,
from the end, into that length's `Plan.sizes`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

INTERPRETER = "interpreter"
_MOST_BLOCKS = 2**31 - 1

Sizes = Sequence[int]


def resolve(number: int, sizes: Sizes) -> int:
    return sizes[number] if number < 0 else number


@dataclass(frozen=True)
class Port:
    """An input or output: a dense row-major array whose address is a multiple of 16."""

    name: str
    shape: tuple[int, ...]  # at batch 1; the first axis grows with the batch
    dtype: str
    parameter: bool = False  # an input that is the same for the whole batch, and does not grow

    @property
    def by_value(self) -> bool:
        """Whether it is one float32, whose bits take the place of an address."""
        return self.parameter and not self.shape

    def shape_at(self, batch: int, sizes: Sizes) -> tuple[int, ...]:
        shape = tuple(resolve(dim, sizes) for dim in self.shape) if sizes else self.shape
        return shape if self.parameter or not shape else (shape[0] * batch, *shape[1:])


@dataclass(frozen=True)
class Kernel:
    entry: str
    code: bytes  # a cubin, or for the interpreter the description it would be compiled from
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Pointer:
    """A kernel argument: a byte of the weights, a buffer in the arena at batch 1, or a port by its number."""

    space: Literal["weights", "arena", "port"]
    offset: int
    within: int = 0  # bytes from the start of an arena buffer, at any batch size


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument: a matrix in the weights or the arena, as a TMA descriptor (CUtensorMap)."""

    pointer: Pointer
    itemsize: int
    rows: int  # in the arena, at batch 1
    width: int
    pitch: int
    tile: tuple[int, int]

    def at(self, address: int, batch: int, sizes: Sizes = ()) -> "Mapped":
        return Mapped(
            self, address, resolve(self.rows, sizes) * (batch if self.pointer.space == "arena" else 1)
        )


class Mapped(NamedTuple):
    """A `TensorMap` with the address and the number of rows of one call."""

    map: TensorMap
    address: int
    rows: int


@dataclass(frozen=True)
class Grid:
    """How many blocks a kernel is launched with."""

    rows: int  # at batch 1
    tile_rows: int
    tiles_across: int
    most: int = _MOST_BLOCKS  # less for a persistent kernel: the SM count that it was tuned for

    def tiles(self, batch: int, sizes: Sizes = ()) -> int:
        return -(-resolve(self.rows, sizes) * batch // self.tile_rows) * resolve(self.tiles_across, sizes)

    def blocks(self, batch: int, sizes: Sizes = (), sm_count: int | None = None) -> int:
        """A persistent kernel gets a block for each SM of the GPU that runs it, and loops over the tiles."""
        persistent = self.most < _MOST_BLOCKS
        return min(self.tiles(batch, sizes), sm_count if persistent and sm_count else self.most)


@dataclass(frozen=True)
class Work:
    """What a launch has to do, from which a profile works out the least time that it could take."""

    shape: str = ""  # in words; launches that agree in it do the same work
    tactic: str = ""
    writes: tuple[str, ...] = ()  # the output of each of its layers
    traffic: int = 0  # bytes of tensors read and written, at batch 1
    weight_bytes: int = 0
    macs: int = 0  # at batch 1
    factors: str = ""  # the type that is multiplied: a dtype's name, or "tf32"


@dataclass(frozen=True)
class Launch:
    label: str
    kernel: str  # a key of `Plan.kernels`
    arguments: tuple[Pointer | TensorMap | int, ...]  # an int is a size, or the bits of a float32
    grid: Grid
    work: Work = Work()

    def values(
        self, weights: int, arena: int, ports: Sequence[int], batch: int, sizes: Sizes = ()
    ) -> list[int | Mapped]:
        """What the kernel is called with, given where things are. The batch size comes last."""

        def value(argument: Pointer | int) -> int:
            if isinstance(argument, int):
                return resolve(argument, sizes)
            if argument.space == "arena":
                return arena + resolve(argument.offset, sizes) * batch + resolve(argument.within, sizes)
            return weights + argument.offset if argument.space == "weights" else ports[argument.offset]

        values = (
            a.at(value(a.pointer), batch, sizes) if isinstance(a, TensorMap) else value(a)
            for a in self.arguments
        )
        return [*values, batch]


@dataclass(frozen=True)
class Schedule:
    """Launches chosen for one batch size. They are right for any batch up to `Plan.max_batch`."""

    batch: int
    launches: tuple[Launch, ...]
    arena_bytes: int  # at batch 1; the arena and every offset into it grow with the batch

    def arena(self, batch: int, sizes: Sizes) -> int:
        return resolve(self.arena_bytes, sizes) * batch


@dataclass(frozen=True)
class Lengths:
    """The lengths that a plan serves."""

    shortest: int
    tuned: int  # the one that the schedules were chosen for
    sizes: tuple[tuple[int, ...], ...]  # for each of them


@dataclass(frozen=True)
class Plan:
    target: str  # "sm_90" and so on, or INTERPRETER
    inputs: tuple[Port, ...]  # ports are numbered from the first input to the last output
    outputs: tuple[Port, ...]
    batched: bool  # if not, the batch is always 1 and shapes are as the ports say
    max_batch: (
        int  # kernels index with 32 bits: larger batches run in slices of this size, which stay aligned
    )
    kernels: Mapping[str, Kernel]
    weights: bytes | memoryview
    schedules: tuple[Schedule, ...]
    lengths: Lengths | None = None  # without them, the length is always 0

    def sizes(self, length: int) -> Sizes:
        return self.lengths.sizes[length - self.lengths.shortest] if self.lengths else ()

    def schedule(self, batch: int, length: int = 0) -> Schedule:
        """The one that was chosen for about as much work."""
        work = batch * length / self.lengths.tuned if self.lengths else batch
        return min(self.schedules, key=lambda schedule: abs(math.log(schedule.batch / work)))
