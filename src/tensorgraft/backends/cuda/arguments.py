"""What kernels are called with.

Arguments are nested tuples. A `Stored`, `Packed` or `Number` leaf is passed at run time and reaches the
kernel as a pointer or a scalar. Every other leaf is compiled in.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensorgraft.runtime.plan import Pointer, TensorMap

_TRITON_TYPES = {
    "bool": "u8", "uint8": "u8", "int8": "i8", "int32": "i32", "int64": "i64",
    "float8_e4m3fn": "fp8e4nv", "float16": "fp16", "bfloat16": "bf16", "float32": "fp32",
}  # fmt: skip

BORDER_COPIES = 128  # many loads of one address would queue up in the cache
GROUP_REGISTERS = 232, 232, 160, 112  # for each thread, in blocks of one to four groups that share a `Tape`
ROOMS = 3  # for each such group, in a chain


@dataclass(frozen=True)
class Stored:
    """The address of a tensor."""

    buffer: str  # named after one of the tensors in it
    dtype: np.dtype[Any]
    within: int = 0  # bytes


@dataclass(frozen=True, eq=False)
class Packed:
    """The address of an array in the plan's weights."""

    array: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Supplied(Packed):
    """The address of a parameter, which has the shape and type of `array`. At rank 0, its value."""

    name: str


@dataclass(frozen=True)
class Tiled:
    """A matrix that the copy engine moves a tile at a time. Beyond the edges it reads zeros."""

    pointer: Stored | Packed
    rows: int  # of a tensor, at batch 1
    width: int
    pitch: int
    tile: tuple[int, int]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.pointer.dtype if isinstance(self.pointer, Stored) else self.pointer.array.dtype

    @property
    def buffer(self) -> str:
        assert isinstance(self.pointer, Stored)
        return self.pointer.buffer

    def map(self, pointer: Pointer) -> TensorMap:
        return TensorMap(pointer, self.dtype.itemsize, self.rows, self.width, self.pitch, self.tile)


@dataclass(frozen=True)
class Number:
    """An int32 or a float32 that can change without a new kernel."""

    value: int | float


@dataclass(frozen=True)
class Source:
    """The text of a Triton function named `formula`."""

    text: str


# The fields below are typed `Any` where the host holds a leaf and the kernel sees its value.


class Rows(NamedTuple):
    """A tensor in memory: rows of channels."""

    pointer: Any
    pitch: Any  # elements from one row to the next
    width: Any  # elements that may be read in a row, with their padding


class Axis(NamedTuple):
    """A window's path along height or width."""

    extent: Any
    steps: Any
    before: Any
    after: Any
    size: int
    stride: int
    dilation: int
    overhangs: bool  # whether any tap can fall outside the input


class Image(NamedTuple):
    """A tensor that a window slides over."""

    pointer: Any
    pitch: Any
    width: Any
    down: Axis
    across: Axis
    direct: bool  # whether each output row reads just the input row of the same number


class Filter(NamedTuple):
    """Weights of a dense or grouped convolution: for each output channel, a row of taps by `span`."""

    pointer: Any
    pitch: int
    span: int  # input elements in one tap of one group
    channels: int  # output channels in one group
    groups: int
    tf32: bool
    # If padding is not stored as 0: `BORDER_COPIES` rows of one tap's zero points, to be read in its place.
    border: Any


class Formula(NamedTuple):
    """A generated function, and what it reads."""

    function: Any
    vectors: tuple[Any, ...]  # a float32 for each channel; the kernel loads these for it
    operands: tuple[Any, ...]
    supplied: bool  # whether a vector is a parameter: those have no padding, and a kernel may be writing one


class Reduction(NamedTuple):
    operand: Formula
    length: Any  # values for each result
    inner: Any  # rows from one value to the next
    unroll: int


class Factors(NamedTuple):
    """Stacks of matrices to multiply."""

    left: Rows
    right: Rows
    height: Any
    depth: Any
    transposed: bool
    tf32: bool


class Heads(NamedTuple):
    """The tensors of attention: a row for each token, with the heads side by side."""

    query: Rows
    key: Rows
    value: Rows
    heads: int
    queries: Any  # in one sequence
    keys: Any
    depth: int  # of one head's queries and keys
    value_depth: int
    lanes: int  # the power of two that holds `depth`
    last_keys: int  # the size of a smaller last step, or 0
    ragged: bool  # whether a step of the full size may reach past the last key
    tf32: bool


class Scores(NamedTuple):
    """What is done to the products of queries and keys."""

    scale: Any
    mask: Formula | None  # its rows count sequences, then the heads and the queries if it varies with them
    by_head: bool
    by_query: bool
    causal: bool
    guarded: bool


class Spread(NamedTuple):
    """Rows to normalise."""

    operand: Formula
    length: int
    parts: int
    centred: bool
    epsilon: Any


class Output(NamedTuple):
    """Where a layer's result goes, and the epilogue on its way there."""

    pointer: Any
    pitch: Any
    width: Any
    channels: Any
    side: Rows | None  # a tensor of the output's shape, which kernels fetch early
    epilogue: Formula
    zero_fill: bool  # whether to clear the channels between `channels` and `width`
    tf32: bool  # whether to round for a TF32 product, which would truncate


class Copies(NamedTuple):
    """The factors of a product, for the copy engine."""

    x: Any
    weights: Any
    steps: int
    sides: int  # tiles of the side input that each group of warps holds


class Tape(NamedTuple):
    """Blocks of weights for the copy engine: a convolution's, then those of the 1x1 convolutions after it."""

    blocks: Any
    vectors: int  # blocks that come first, and hold the epilogues' vectors
    steps: int  # of the 1x1 convolutions
    each: int  # blocks in one such step


class Patches(NamedTuple):
    """The windows of an int8 convolution, as an `Image` that is measured in words of four bytes."""

    pointer: Any
    pitch: int
    down: Axis
    across: Axis
    direct: bool
    span: int  # of one tap
    pieces: int  # of 16 words, in a whole window
    border: Any  # one tap's zero points, unless they are 0
    stride: int  # the input for each output row, if that is all there is to read; else 0


class Links(NamedTuple):
    """A convolution of `x`, and the 1x1 convolutions after it."""

    x: Patches
    first: Output
    second: Any = None
    third: Any = None
    y: Any = None  # the patches of a shortcut, whose output is the second's side input
    bypassed: Any = None
    sampled: tuple[Axis, ...] = ()  # a strided 1x1 window, under which alone the second's output is stored
    # Triton 3.6 loses the constants of nested records that no plain field follows.
    shortcut: bool = False
    fetches: bool = False  # whether the second has a side input in memory
    length: int = 1


class Tactic(NamedTuple):
    """One way to run a kernel: the tile that each block computes, and how."""

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    dealt: bool = False  # see `kernels.tiles`
    early: bool = False  # whether per-channel vectors, or a whole `Tape`, load before the main loop


class Run(NamedTuple):
    """What every kernel is told last."""

    overlap: Any  # whether the GPU can start a kernel while the one before it ends
    ahead: Any  # weights of the next kernel, to bring into the cache
    ahead_bytes: Any
    beckons: Any  # whether the next kernel may start at once, and wait on the processors
    # Kernels take turns to go through the batch backwards, and so start on what is still in the cache.
    backwards: Any
    batch: Any


def run_arguments(step: int, ahead: Any, ahead_bytes: int = 0, beckons: bool = False) -> tuple[Any, ...]:
    """What is passed for the `Run` of the so-manyth launch, before the batch size."""
    return ahead, ahead_bytes, int(beckons), step % 2


def value_of(size: int | Number) -> int:
    return cast(int, size.value) if isinstance(size, Number) else size  # `int` would fix a `Size`


def tiled(tensor: Rows | Image | Output, rows: int, tile: tuple[int, int]) -> Tiled:
    return Tiled(tensor.pointer, rows, tensor.width, tensor.pitch, tile)


def describe(argument: Any) -> Any:
    """All that the compiler needs to know of an argument, as JSON values."""
    match argument:
        case tuple(_fields=fields):  # type: ignore[misc]
            return {"fields": dict(zip(fields, map(describe, argument), strict=True))}
        case tuple():
            return [describe(item) for item in argument]
        case Supplied(array=np.ndarray(ndim=0)):
            return {"type": "fp32"}
        case Stored(dtype=dtype) | Packed(array=np.ndarray(dtype=dtype)):
            return {"type": f"*{_TRITON_TYPES[dtype.name]}"}
        case Tiled(dtype=dtype, tile=(rows, columns)):
            layout = f"NVMMASharedLayout({columns * dtype.itemsize}, {8 * dtype.itemsize}, 2)"
            return {"type": f"tensordesc<{_TRITON_TYPES[dtype.name]}[{rows}, {columns}],{layout}>"}
        case Number(value=value):
            return {"type": "fp32" if isinstance(value, float) else "i32"}
        case Source(text=text):
            return {"source": text}
    return argument


def passed(argument: Any) -> Iterator[Stored | Packed | Tiled | int]:
    """The leaves that are passed at run time, in order, with numbers as their 32 bits."""
    match argument:
        case tuple():
            for item in argument:
                yield from passed(item)
        case Stored() | Packed():
            yield argument
        case Tiled():
            yield from (argument, 0, 0, 0, 0)  # Triton adds the shape and strides, which no kernel reads
        case Number(value=value):
            yield int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value % 2**32


def pointers(argument: Any) -> Iterator[Stored | Packed]:
    """All the memory that is passed."""
    for leaf in passed(argument):
        if not isinstance(leaf, int):
            yield leaf.pointer if isinstance(leaf, Tiled) else leaf
