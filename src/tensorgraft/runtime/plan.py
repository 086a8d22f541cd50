"""What the CUDA backend builds for one segment: all that is needed to run it, with no compiler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

INTERPRETER = "interpreter"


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
    """A kernel argument: a matrix in the weights or the arena, described to the GPU's copy engine."""

    pointer: Pointer
    itemsize: int
    rows: int  # in the arena, at batch 1
    width: int
    pitch: int
    tile: tuple[int, int]

    def at(self, address: int, batch: int) -> "Mapped":
        return Mapped(self, address, self.rows * (batch if self.pointer.space == "arena" else 1))


class Mapped(NamedTuple):
    """A `TensorMap` as one call has it."""

    map: TensorMap
    address: int
    rows: int


@dataclass(frozen=True)
class Grid:
    """How many blocks a kernel is launched with."""

    rows: int  # at batch 1
    tile_rows: int
    tiles_across: int
    most: int = 2**31 - 1  # a kernel that sets this has each block take several tiles

    def blocks(self, batch: int) -> int:
        return min(-(-self.rows * batch // self.tile_rows) * self.tiles_across, self.most)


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

    def values(self, weights: int, arena: int, ports: Sequence[int], batch: int) -> list[int | Mapped]:
        """What the kernel is called with, given where things are. The batch size comes last."""

        def value(argument: Pointer | int) -> int:
            match argument:
                case Pointer("weights", offset):
                    return weights + offset
                case Pointer("arena", offset, within):
                    return arena + offset * batch + within
                case Pointer(_, number):
                    return ports[number]
            return argument

        values = (
            a.at(value(a.pointer), batch) if isinstance(a, TensorMap) else value(a) for a in self.arguments
        )
        return [*values, batch]


@dataclass(frozen=True)
class Schedule:
    """Launches chosen for one batch size. They are right for any batch up to `Plan.max_batch`."""

    batch: int
    launches: tuple[Launch, ...]
    arena_bytes: int  # at batch 1; the arena and every offset into it grow with the batch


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
    weights: bytes
    schedules: tuple[Schedule, ...]

    def schedule(self, batch: int) -> Schedule:
        return min(self.schedules, key=lambda schedule: abs(math.log(schedule.batch / batch)))
