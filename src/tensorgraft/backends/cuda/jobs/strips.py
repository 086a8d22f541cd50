"""A shallow convolution fused with the max pool or depthwise convolution after it: see `kernels.strips`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cuda.arguments import (
    Axis,
    Filter,
    Image,
    Output,
    Packed,
    Rows,
    Tactic,
    value_of,
)
from tensorgraft.backends.cuda.codegen.function import per_channel
from tensorgraft.backends.cuda.jobs import cost, geometry, weights
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.fusibility import (
    feeds,
    private,
    same_at_each_pixel,
    uses_flags,
)
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.jobs.windows import SlidingWindow
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.expression import Apply, Constant, Expression, Result, fold
from tensorgraft.ir.layer import Conv, Pool
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, INT8
from tensorgraft.shapes.dim import (
    Values,
    at_most,
    ceil_divide,
    is_free,
    upper,
)

_DEEPEST_BYTES = 512  # of the GEMM's K, since its A operand has to fit in registers


class ConvPoolArguments(NamedTuple):
    x: Image
    weights: Filter
    length: int  # of a line of the input, as four threads load it
    hidden: Output  # the convolution's epilogue; its output is never stored
    down: Axis  # the second layer's window
    across: Axis
    out: Output
    converts: bool  # whether the pool has an epilogue or scales of its own


class ConvDepthwiseArguments(NamedTuple):
    """The first seven are those of `ConvPoolArguments`."""

    x: Image
    weights: Filter
    length: int
    hidden: Output
    down: Axis
    across: Axis
    out: Output
    padding: Packed
    depthwise: Rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Strips(Job):
    arguments: ConvPoolArguments | ConvDepthwiseArguments
    tiles: tuple[tuple[int, int], ...]  # columns, and the pixels in a strip
    compile_cost: ClassVar[float] = 3.0

    def tactics(self, target: Target) -> list[Tactic]:
        height = upper(value_of(self.arguments.down.steps))
        sizes = dict.fromkeys((columns, min(depth, height)) for columns, depth in self.tiles)
        return [Tactic(64, columns, depth, permuted=True) for columns, depth in sizes]

    def grid(self, tactic: Tactic) -> Grid:
        packed, down, across = self.arguments.weights, self.arguments.down, self.arguments.across
        strips = self.images * ceil_divide(value_of(down.steps), tactic.depth) * value_of(across.steps)
        return Grid(strips, tactic.rows, -(-packed.channels // tactic.columns))

    def registers(self, tactic: Tactic) -> int | None:
        return cost.THREE_BLOCKS if isinstance(self.layers[1], Conv) and tactic.columns > 16 else None

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        x, packed, hidden = self.arguments.x, self.arguments.weights, self.arguments.hidden
        down, across = self.arguments.down, self.arguments.across
        lines = (tactic.depth - 1) * down.stride + down.size
        # A pool comes before the epilogue, and a depthwise convolution after it.
        finished = tactic.depth + (0 if isinstance(self.layers[1], Pool) else lines * across.size)
        depth_bytes, steps = packed.pitch * x.pointer.dtype.itemsize, hidden.epilogue.function.text.count("=")
        block = cost.strips(tactic, lines, across.size, depth_bytes, finished, steps)
        return self.microseconds(block, tactic, at, target)


def pooled(jobs: Sequence[Job], target: Target) -> Iterator[Strips]:
    """The fusion with a max pool whose window is two or three high, with a vertical stride of two."""
    if not (pair := _pair(jobs)) or not isinstance(pool := pair[1].layers[0], Pool) or pool.kind != "max":
        return
    first, second = pair
    conv, window = cast(Conv, first.layers[0]), second.arguments.x
    down, channels = window.down, len(conv.weight)
    extent, before = value_of(down.extent), value_of(down.before)
    beyond = (value_of(down.steps) - 1) * down.stride - before + down.size - extent
    shared = down.size - down.stride
    padding_fits = at_most(before, shared) and at_most(beyond, shared)
    lines_fit = down.stride == 2 and shared in (0, 1) and padding_fits and at_most(2, extent)
    rises = _rises(conv.epilogue) and (conv.scale is None or (conv.scale >= 0).all())
    if lines_fit and rises and channels % 32 == 0:
        converts = not (isinstance(pool.epilogue, Result) and _stored_alike(first, second))
        columns = 32 if channels % 64 else 64
        tiles = (columns, 8), (columns, 4), (32, 1)
        arguments = ConvPoolArguments(**_shared_arguments(first, second, target), converts=converts)
        overhangs = is_free(extent) or beyond > 0  # a strip may also be higher than a free image
        arguments = arguments._replace(down=down._replace(overhangs=overhangs))
        yield _strips("conv_max_pool", first, second, arguments, tiles)


def expanded(jobs: Sequence[Job], target: Target) -> Iterator[Strips]:
    """The fusion with a 3x3 depthwise convolution."""
    if not (pair := _pair(jobs)) or not isinstance(conv := pair[1].layers[0], Conv):
        return
    first, second = pair
    window, padding, packed = second.arguments.x, second.arguments.padding, second.arguments.weights
    assert packed is not None
    if conv.window.size != (3, 3) or window.down.stride > 2:
        return
    if conv.weight.dtype == INT8:
        words = per_channel(_words(np.pad(conv.weight[..., 0], [(0, 0), (0, 0), (0, 1)])).T)
        packed = Rows(words, words.array.shape[1], words.array.shape[1])
        padding = Packed(_words(np.repeat(padding.array[:, None], 4, axis=1)))
    # Long strips move fewer bytes. Single pixels only save a launch, but have registers for deeper products.
    tiles = ((32, 7), (16, 1)) if first.depth_bytes <= 64 else ((16, 1),)
    arguments = ConvDepthwiseArguments(
        **_shared_arguments(first, second, target), padding=padding, depthwise=packed
    )
    yield _strips("conv_depthwise", first, second, arguments, tiles)


def _words(four_bytes: NDArray[np.int8]) -> NDArray[np.int32]:
    return np.ascontiguousarray(four_bytes).view(np.int32)[..., 0]


def _pair(jobs: Sequence[Job]) -> tuple[Convolution, SlidingWindow] | None:
    """The first two jobs, if they are a shallow unpadded convolution and a window that alone reads it."""
    match jobs:
        case [Convolution() as first, SlidingWindow() as second, *_]:
            x, packed, hidden = first.arguments.x, first.arguments.weights, first.arguments.out
            dtype, sizes = x.pointer.dtype, (x.down.size, x.across.size)
            runs = sizes in ((1, 1), (2, 1), (4, 1)) and not (x.down.overhangs or x.across.overhangs)
            dense = packed.groups == 1 and not first.arguments.cells and x.down.dilation == 1
            shallow = x.down.size * next_power_of_2(packed.span) * dtype.itemsize <= _DEEPEST_BYTES
            aligned = all(
                each.pitch * each.pointer.dtype.itemsize % 16 == 0 for each in (x, second.arguments.out)
            )
            typed = dtype in (INT8, FLOAT16, BFLOAT16) and hidden.pointer.dtype == dtype
            window = second.arguments.x
            close = window.down.dilation == window.across.dilation == 1
            plain = all(
                same_at_each_pixel(job.layers[0].epilogue) and not uses_flags(job) for job in (first, second)
            )
            if runs and dense and shallow and aligned and typed and close and plain:
                return (first, second) if feeds(first, second) and private(first, second) else None
    return None


def _shared_arguments(first: Convolution, second: SlidingWindow, target: Target) -> dict[str, Any]:
    x, packed, hidden = first.arguments.x, first.arguments.weights, first.arguments.out
    conv, out = cast(Conv, first.layers[0]), second.arguments.out
    down, across = second.arguments.x.down, second.arguments.x.across
    if x.direct:
        x = geometry.image(
            first.storage, conv.input, conv.window, (value_of(down.extent), value_of(across.extent))
        )
    span = max(next_power_of_2(packed.span), 32 // first.itemsize)
    # Fusing must not change an answer. Longer lines of floats would change the order of a sum, except that
    # Hopper adds 16 products at once.
    length = min(span, 64) if first.itemsize == 1 else 16 if target.capability == 90 else 8
    x, packed = x._replace(width=packed.span), weights.for_lines(packed, length, x.down.size, span)
    # The hidden tensor has the input's type, but its channels are permuted as the output's are.
    hidden = hidden._replace(pointer=out.pointer, zero_fill=False)
    return {
        "x": x,
        "weights": packed,
        "length": length,
        "hidden": hidden,
        "down": down,
        "across": across,
        "out": out,
    }


def _strips(
    kernel: str,
    first: Convolution,
    second: SlidingWindow,
    arguments: ConvPoolArguments | ConvDepthwiseArguments,
    tiles: tuple[tuple[int, int], ...],
) -> Strips:
    return Strips(
        kernel=f"strips.{kernel}",
        storage=first.storage,
        layers=first.layers + second.layers,
        arguments=arguments,
        rows=second.rows,
        workload=lambda at: f"{first.workload(at)}, then {second.workload(at)}",
        tiles=tiles,
    )


def _stored_alike(first: Job, second: Job) -> bool:
    a, b = (job.storage.program.tensors[job.layers[0].output] for job in (first, second))
    if a.encoding is None or b.encoding is None:
        return a.dtype == b.dtype
    return bool((a.encoding.scale == b.encoding.scale).all() and (a.encoding.zero == b.encoding.zero).all())


def _rises(epilogue: Expression) -> bool:
    """Whether the epilogue is monotonically non-decreasing, even with each step rounded."""

    def visit(node: Expression, operands: list[bool]) -> bool:
        match node:
            case Apply("Add" | "Max" | "Min"):
                return all(operands)
            case Apply("Sub", (_, Constant())):
                return operands[0]
            case Apply("Mul" | "Div", (_, Constant(factor))) | Apply("Mul", (Constant(factor), _)):
                return all(operands) and bool((factor > 0).all())
        return isinstance(node, Result) or (
            isinstance(node, Constant) and bool(np.isfinite(node.value).all())
        )

    return fold(epilogue, visit)
