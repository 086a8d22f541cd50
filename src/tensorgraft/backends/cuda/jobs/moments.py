"""The two launches that give a group normalisation its mean and variance, or one for all of a small one.

Each has one tactic, and the chunks do not depend on the batch, so that the sums keep their order.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from tensorgraft.backends.cuda.arguments import Chunks, Formula, Number, Output, Tactic
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.codegen.function import WIDEST_TILE
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.moments import Moments
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.expression import RESULT
from tensorgraft.ir.layer import Layer, Pointwise
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.shapes.dim import Dim, Values, ceil_divide, evaluate, fixed, is_free, per_sample, product

_TILE, _COLUMNS, _UNROLL = 1024, 64, 8
_BLOCKS = 1024  # for one image: about as many as a large GPU holds at once
_MOST_MERGED = 4096  # partial results of one group, which a block holds in registers
_FEWEST_ASSUMED = 4096  # pixels, where their number is free: an example is often small
_MOST_HELD, _HELD_BY_A_WARP = 1 << 15, 1 << 10  # elements of a group; beyond 16 warps each holds more
_SECTOR_BYTES = 32


class PartialArguments(NamedTuple):
    x: Formula
    chunks: Chunks


class MergeArguments(NamedTuple):
    chunks: Chunks
    size: int
    divisor: int | Number
    mean: Output
    spread: Output


class GroupArguments(NamedTuple):
    x: Formula
    pixels: int
    size: int
    divisor: int
    mean: Output
    spread: Output
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class MomentsStep(Job):
    tactic: Tactic
    blocks_of: Grid
    bytes_moved: Dim
    timed: ClassVar[bool] = False

    def tactics(self, target: Target) -> list[Tactic]:
        return [self.tactic]

    def grid(self, tactic: Tactic) -> Grid:
        return self.blocks_of

    @cached_property
    def traffic(self) -> Dim:
        return self.bytes_moved

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        return self.microseconds(cost.memory_bound(tactic, tactic.columns, _TILE, 1), tactic, at, target)


def moments(storage: Storage, found: Moments) -> tuple[MomentsStep, ...]:
    """The jobs of its first and its last layer, or one for the layer that reads them. Others need none."""
    whole = _in_one_launch(storage, found)
    return (whole,) if whole else _in_two_launches(storage, found)


def _outputs(storage: Storage, found: Moments) -> tuple[Output, Output]:
    mean = replace(found.first, output=found.mean, epilogue=RESULT)
    return epilogue.output(storage, mean), epilogue.output(storage, found.spread)


def _normalising(storage: Storage, found: Moments) -> Layer | None:
    """The pointwise layer over the same image that alone reads the mean and the variance."""
    program, names = storage.program, (found.mean, found.spread.output)
    match list({reader for name in names for reader in program.readers[name]} - {*found.layers}):
        case [Pointwise(output=name) as layer] if program.tensors[name].shape == found.first.shape:
            stored = name not in storage.aliases.free and name not in storage.space_to_depth
            flagged = any(name in {*check.tested, *check.poisoned} for check in storage.flags)
            plain = stored and not flagged and not storage.is_packed(name)
            direct = all(x not in storage.inlined and x not in storage.ports for x in (*layer.reads, *names))
            return layer if plain and direct else None
    return None


def _in_one_launch(storage: Storage, found: Moments) -> MomentsStep | None:
    """A group's channels must fill a sector, since each block loads only those of each pixel."""
    first, size = found.first, found.size
    pixels = product(first.shape[axis] for axis in first.axes)
    source = storage.program.tensors[first.reads[0]]
    if is_free(pixels) or size * source.dtype.itemsize < _SECTOR_BYTES:
        return None
    rows, columns = next_power_of_2(fixed(pixels)), next_power_of_2(size)
    if columns > WIDEST_TILE or rows * columns > _MOST_HELD or not (layer := _normalising(storage, found)):
        return None
    outputs = *_outputs(storage, found), epilogue.output(storage, layer)
    if any(out.width != out.channels for out in outputs):  # no block would clear the padding
        return None
    images, x = (
        product(first.shape[: first.axes.start]),
        epilogue.formula(storage, first.operand, first.shape),
    )
    return MomentsStep(
        kernel="moments.normalised_group",
        storage=storage,
        layers=(layer,),
        arguments=GroupArguments(x, fixed(pixels), size, fixed(found.divisor), *outputs),
        rows=images,
        workload=lambda at: f"group norm of {source.dtype} {pixels}x{first.shape[-1]}, groups of {size}",
        tactic=Tactic(rows, columns, warps=min(max(rows * columns // _HELD_BY_A_WARP, 4), 16)),
        blocks_of=Grid(images, 1, first.shape[-1] // size),
        bytes_moved=storage.traffic({*first.reads, layer.output}),
    )


def _in_two_launches(storage: Storage, found: Moments) -> tuple[MomentsStep, MomentsStep]:
    first, tensors = found.first, storage.program.tensors
    images, channels = product(first.shape[: first.axes.start]), fixed(first.shape[-1])
    pixels, columns = (
        product(first.shape[axis] for axis in first.axes),
        min(next_power_of_2(channels), _COLUMNS),
    )
    reading, across = Tactic(_TILE // columns, columns, _UNROLL), -(-channels // columns)

    assumed = max(per_sample(pixels), _FEWEST_ASSUMED * is_free(pixels))
    turn, most = reading.rows * reading.depth, max(min(_BLOCKS // across, _MOST_MERGED // found.size), 1)
    count = -(-assumed // (turn * -(-assumed // (turn * most))))
    length = ceil_divide(pixels, count * reading.rows) * reading.rows
    partials = images * channels * count
    means, squares = (storage.scratch(partials, FLOAT32) for _ in range(2))
    chunks = Chunks(means, squares, storage.size(pixels), storage.size(length), count, channels)

    mean, spread = _outputs(storage, found)
    groups = images * -(-max(mean.width, spread.width) // found.size)
    depth = next_power_of_2(found.size * count)
    merging = Tactic(max(256 // depth, 1), next_power_of_2(found.size), depth)

    def sizes(at: Values) -> str:
        return f"{evaluate(pixels, at)}x{channels} in {count} chunks"

    return MomentsStep(
        kernel="moments.partial_moments",
        storage=storage,
        layers=(first,),
        arguments=PartialArguments(epilogue.formula(storage, first.operand, first.shape), chunks),
        rows=images,
        workload=lambda at: f"moments of {tensors[first.reads[0]].dtype} {sizes(at)}",
        tactic=reading,
        blocks_of=Grid(images, 1, count * across),
        bytes_moved=storage.traffic(first.reads),
    ), MomentsStep(
        kernel="moments.merged_moments",
        storage=storage,
        layers=found.layers[-1:],
        arguments=MergeArguments(chunks, found.size, storage.size(found.divisor), mean, spread),
        rows=groups,
        workload=lambda at: f"merged moments of {sizes(at)}, groups of {found.size}",
        tactic=merging,
        blocks_of=Grid(groups, merging.rows, 1),
        bytes_moved=2 * partials * FLOAT32.itemsize,
    )
