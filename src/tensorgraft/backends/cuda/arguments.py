"""The arguments of kernels.

Arguments are nested named tuples. A `Stored`, `Packed`, `TmaTensor` or `Number` leaf is passed at run time,
as a pointer, a TMA descriptor or a scalar. Every other leaf is a compile-time constant.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensorgraft.shapes.dim import Dim, Dims, Expr, maximum

_TRITON_TYPES = {
    "bool": "u8", "uint8": "u8", "uint16": "u16", "uint32": "u32", "uint64": "u64",
    "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64", "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv", "float16": "fp16", "bfloat16": "bf16", "float32": "fp32",
}  # fmt: skip

BORDER_COPIES = 128  # spreads the loads of padding over many addresses, which L2 serves in parallel
WARPGROUP_REGISTERS = 232, 232, 160, 112  # per thread, for blocks of one to four consumer warpgroups
MASK_BLOCK = 64, 128  # the queries that share a bit mask's header, and the keys that its rows are padded to
MASK_HEADER = 4  # int32
STAGING_BUFFERS = 3  # per consumer warpgroup, in a fused chain


@dataclass(frozen=True)
class Stored:
    """A pointer to an activation tensor."""

    buffer: str  # named after one of the tensors in it
    dtype: np.dtype[Any]
    within: int = 0  # bytes


@dataclass(frozen=True, eq=False)
class Packed:
    """A pointer to a constant array in the plan's weights."""

    array: NDArray[Any]
    order: tuple[int, ...] = field(default=(), kw_only=True)  # that of its `Shuffle`, if it has one


@dataclass(frozen=True, eq=False)
class Supplied(Packed):
    """A pointer to an array that is given at each run, shaped as `array`. A scalar is passed by value."""

    name: str


@dataclass(frozen=True)
class TmaTensor:
    """A tensor that TMA copies a tile at a time. Out-of-bounds elements read as zero."""

    pointer: Stored | Packed
    shape: Dims
    strides: Dims  # in elements, of all axes but the last
    tile: tuple[int, ...]  # as the kernel declares it
    # If given, the pixels along each outer axis that fill the tile's first rows, and how far apart they lie.
    # Only the descriptor knows them, so they need not be powers of two.
    pixels: tuple[int, ...] = ()
    spacing: tuple[int, ...] = ()

    @property
    def box(self) -> tuple[int, ...]:
        """Triton copies a tile in columns of at most 128 bytes, which is the widest swizzle."""
        return *(self.pixels or self.tile[:-1]), min(self.tile[-1], 128 // self.dtype.itemsize)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.pointer.dtype if isinstance(self.pointer, Stored) else self.pointer.array.dtype

    @property
    def buffer(self) -> str:
        assert isinstance(self.pointer, Stored)
        return self.pointer.buffer


@dataclass(frozen=True)
class Number:
    """An int32 or a float32 that can change without a new kernel."""

    value: Dim | float


@dataclass(frozen=True)
class Source:
    """The text of a Triton function named `formula`."""

    text: str


# Fields typed `Any` hold a leaf on the host, and its run-time value inside the kernel.


class Rows(NamedTuple):
    """A channels-last tensor, seen as a matrix with a row for each pixel or token."""

    pointer: Any
    pitch: Any  # elements from one row to the next
    width: Any  # elements that may be read in a row, with their padding


class Axis(NamedTuple):
    """A sliding window along depth, height or width.

    `extent` is the input's size and `steps` the output's. `before` and `after` are the padding.
    """

    extent: Any
    steps: Any
    before: Any
    after: Any
    reciprocal: Any  # of `steps`
    size: int
    stride: int
    dilation: int
    overhangs: bool  # whether any tap can fall outside the input


class Image(NamedTuple):
    """A tensor that a window slides over."""

    pointer: Any
    pitch: Any
    width: Any
    deep: Axis | None  # of a 3-D window, whose tensor holds a 2-D image for each place along this axis
    down: Axis
    across: Axis
    direct: bool  # whether it is a plain GEMM operand: output row i reads only input row i


class Filter(NamedTuple):
    """Packed weights of a dense or grouped convolution: a row for each output channel, of taps by `span`."""

    pointer: Any
    pitch: int
    span: int  # input elements in one tap of one group
    channels: int  # output channels in one group
    groups: int
    tf32: bool
    # If padding is not stored as 0: `BORDER_COPIES` rows of one tap's zero points, to be read in its place.
    border: Any


class Formula(NamedTuple):
    """A generated elementwise Triton function, and the constants and tensors that it reads."""

    function: Any
    vectors: tuple[Any, ...]  # a float32 for each channel; the kernel loads these for it
    operands: tuple[Any, ...]
    supplied: bool  # whether a vector is a parameter: those have no padding, and a kernel may be writing one


class Reduction(NamedTuple):
    """The values to reduce, and how they lie in memory."""

    operand: Formula
    length: Any  # values for each result
    inner: Any  # rows from one value to the next
    unroll: int


class Chunks(NamedTuple):
    """Each image's pixels in `parts` chunks of `length`. Partial results are (images, channels, parts)."""

    means: Any
    squares: Any  # the sums of the squared deviations from those means
    pixels: Any
    length: Any
    parts: int
    channels: int


class MatMulOperands(NamedTuple):
    """The operands of a batched GEMM between two activations."""

    left: Rows
    right: Rows
    height: Any
    depth: Any
    period: int  # the matrices of `right`, if they repeat along the stack; else 0
    transposed: bool
    tf32: bool


class Heads(NamedTuple):
    """Queries, keys and values: each has a row for each token, with the heads side by side."""

    query: Rows
    key: Rows
    value: Rows
    heads: int
    group: int  # adjacent heads of queries that share one of keys and values
    queries: Any  # in one sequence
    keys: Any
    depth: int  # of one head's queries and keys
    value_depth: int
    lanes: int  # the power of two that holds `depth`
    last_keys: int  # the size of a smaller last step, or 0
    ragged: bool  # whether a step of the full size may reach past the last key
    tf32: bool
    # If keys and values are packed, the index of `kernels.packing`. Queries are packed if the output is.
    packing: Any = None


class Bits(NamedTuple):
    """A bit mask, as `kernels.bit_masks` describes it."""

    pointer: Any
    pitch: Any
    queries: Any  # 1 if all share a row
    fill: Any  # what is added to a hidden score before it is scaled
    by_sequence: bool


class Scores(NamedTuple):
    """The scale and the masks that are applied to attention scores before the softmax."""

    scale: Any
    mask: Formula | None  # its rows count sequences, then the heads and the queries if it varies with them
    bits: Bits | None  # in place of `mask`
    by_head: bool
    by_query: bool
    causal: bool
    guarded: bool


class NormOperand(NamedTuple):
    """The input of a layer or RMS normalisation. A row of `length` channels is loaded in `parts` pieces."""

    operand: Formula
    length: int
    parts: int
    centred: bool
    epsilon: Any


class Recurrence(NamedTuple):
    """A `Recurrent` layer. Its weights and vectors are zero-padded from `units` to `padded` units."""

    inputs: Rows
    hidden: Any  # the `Rows` of the initial hidden state, or None
    memory: Any  # those of an LSTM's initial cell state
    out: Rows
    lengths: Any
    exchange: Any  # cleared: two rows of `padded` words for each sequence and direction
    weights: Any
    vectors: Any  # an LSTM's three peepholes or a GRU's reset bias, each for all directions; or None
    steps: Any
    cell: str
    gates: int
    states: int
    units: int
    padded: int
    directions: int
    forward: int  # how many of the directions are
    gate_function: str | None
    candidate_function: str | None
    output_function: str | None
    clip: float | None


class Output(NamedTuple):
    """A layer's output tensor, and the epilogue that is applied before the store."""

    pointer: Any
    pitch: Any
    width: Any
    channels: Any
    side: Rows | None  # the side input: a residual of the output's shape, loaded before the main loop
    epilogue: Formula
    zero_fill: bool  # whether to clear the channels between `channels` and `width`
    tf32: bool  # whether to round to TF32, because the tensor cores that read it would truncate
    packing: Any = None  # if it holds packed tokens, the index of `kernels.packing`, which counts them
    token_rows: int = 1  # its rows for each packed token


class BoxAxis(NamedTuple):
    """A spatial axis of a TMA convolution, whose output is cut into `count` boxes of `box` pixels."""

    extent: Any  # of the output
    length: Any  # of the input
    count: Any
    before: Any
    box: int
    size: int
    stride: int
    dilation: int
    spread: int  # with `shift`, as in `ir.phases`
    shift: int
    leading: int  # the most taps that can fall before the input
    trailing: int  # and after it


class GemmOperands(NamedTuple):
    """The TMA descriptors of an implicit GEMM's operands, and how it is tiled."""

    x: Any
    weights: tuple[Any, ...]  # a tile's columns, as one or two powers of two with an accumulator each
    border: Any  # what padding adds to the sums, if that is not stored as 0: see `kernels.boxes`
    # If the tiles' left halves compute the output's side input: their epilogue, and a pointer of its type.
    gate: Any
    gated: bool  # Triton 3.6 cannot compare a record that holds None with None
    border_pitch: int
    axes: tuple[BoxAxis, ...]  # none in a plain GEMM
    leading: int  # images in a box, or a plain GEMM's rows
    pixels: int  # in a box
    across: int  # column tiles in one phase
    phases: int
    channels: int  # rows of weights in one phase
    group_width: int  # output channels in one group, or 0 if there is one group
    span: int  # input channels in one tap of one group
    chunks: int  # K steps in one tap
    steps: int
    pieces: int  # of equal width, in which a tile passes through the epilogue
    sides: int  # tiles of the side input that a consumer warpgroup can stage
    slots: int  # pieces that it can stage, of the side input or else of results
    consumers: int  # warpgroups
    row_tiles: int  # that share a tile of weights: 1 in the ping-pong schedule, else one for each consumer


class WeightStream(NamedTuple):
    """Weights as 4 KiB blocks, in the order TMA loads them: a convolution's, then its 1x1 successors'."""

    blocks: Any
    vectors: int  # blocks that come first, and hold the epilogues' vectors
    steps: int  # of the 1x1 convolutions
    each: int  # blocks in one such step


class Im2col(NamedTuple):
    """The input of an INT8 convolution, from which im2col tiles are gathered. Sizes count 4-byte words."""

    pointer: Any
    pitch: int
    down: Axis
    across: Axis
    direct: bool
    span: int  # of one tap
    fragments: int  # K in fragments of 16 words, over the whole window
    border: Any  # one tap's zero points, unless they are 0
    stride: Any  # input words per output row where the input is read whole, for prefetching; else 0


class ConvChain(NamedTuple):
    """A convolution of `x`, and up to two 1x1 convolutions fused after it."""

    x: Im2col
    first: Output
    second: Any = None
    third: Any = None
    y: Any = None  # the input of a shortcut convolution, whose output is the second's side input
    bypassed: Any = None
    sampled: tuple[Axis, ...] = ()  # a strided 1x1 window, under which alone the second's output is stored
    # Triton 3.6 loses the constants of nested records that no plain field follows.
    shortcut: bool = False
    fetches: bool = False  # whether the second has a side input in memory
    length: int = 1


class Tactic(NamedTuple):
    """A kernel configuration that autotuning chooses among.

    For a GEMM, `rows`, `columns` and `depth` are the M, N and K of a block's tile, and `stages` is the depth
    of the software pipeline.
    """

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    permuted: bool = (
        False  # whether output channels are permuted so that stores skip shared memory: see `kernels.tiles`
    )
    preload: bool = False  # whether per-channel vectors, or all of the weights, load before the main loop


class Run(NamedTuple):
    """The last argument of every kernel: the batch size and the programmatic dependent launch settings."""

    dependent_launch: Any  # whether the GPU has programmatic dependent launch (sm_90 and newer)
    prefetch: Any  # the next kernel's weights, to prefetch into L2
    prefetch_bytes: Any
    launches_dependents: Any  # whether to let the next kernel's blocks start before this one's finish
    # Every other kernel visits its tiles in reverse, so it starts on the data that is still in L2.
    backwards: Any
    batch: Any


def run_arguments(
    step: int, prefetch: Any, prefetch_bytes: int = 0, launches_dependents: bool = False
) -> tuple[Any, ...]:
    """The run-time fields of `Run` for launch number `step`, without `batch`."""
    return prefetch, prefetch_bytes, int(launches_dependents), step % 2


def value_of(size: int | Number) -> Dim:
    return cast(Dim, size.value) if isinstance(size, Number) else size


def reciprocal(divisor: Dim) -> Number | int:
    """What `kernels.division.divide` multiplies by.

    A fixed divisor needs it too: Triton makes tensors of the constants in a tuple that a kernel assigns.
    """
    value = (2**32 - 1) // maximum(divisor, 1)
    return value if isinstance(value, int) else Number(value)


def tma_matrix(tensor: Rows | Image | Output, rows: Dim, tile: tuple[int, int]) -> TmaTensor:
    return TmaTensor(tensor.pointer, (rows, tensor.width), (tensor.pitch,), tile)


def describe(argument: Any) -> Any:
    """An argument's compile-time signature, as JSON values."""
    match argument:
        case tuple(_fields=fields):  # type: ignore[misc]
            return {"fields": dict(zip(fields, map(describe, argument), strict=True))}
        case tuple():
            return [describe(item) for item in argument]
        case Supplied(array=np.ndarray(ndim=0)):
            return {"type": "fp32"}
        case Stored(dtype=dtype) | Packed(array=np.ndarray(dtype=dtype)):
            return {"type": f"*{_TRITON_TYPES[dtype.name]}"}
        case TmaTensor(dtype=dtype, tile=tile, box=box):
            layout = f"NVMMASharedLayout({box[-1] * dtype.itemsize}, {8 * dtype.itemsize}, {len(tile)})"
            return {"type": f"tensordesc<{_TRITON_TYPES[dtype.name]}{list(tile)},{layout}>"}
        case Number(value=value):
            return {"type": "fp32" if isinstance(value, float) else "i32"}
        case Source(text=text):
            return {"source": text}
    return argument


def passed(argument: Any) -> Iterator[Stored | Packed | TmaTensor | Dim]:
    """The leaves that are passed at run time, in order, with numbers as their 32 bits."""
    match argument:
        case tuple():
            for item in argument:
                yield from passed(item)
        case Stored() | Packed():
            yield argument
        case TmaTensor(tile=tile):  # Triton adds the shape and strides, which no kernel reads
            yield argument
            yield from [0] * 2 * len(tile)
        case Number(value=Expr() as size):
            yield size
        case Number(value=int() | float() as value):
            yield int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value % 2**32


def pointers(argument: Any) -> Iterator[Stored | Packed]:
    """Every buffer that the arguments point to."""
    for leaf in passed(argument):
        if not isinstance(leaf, int | Expr):
            yield leaf.pointer if isinstance(leaf, TmaTensor) else leaf
