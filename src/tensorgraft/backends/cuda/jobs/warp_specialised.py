"""The job of the warp-specialised INT8 convolution and its fused chains, for Hopper (sm_90)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from tensorgraft.backends.cuda.arguments import (
    STAGING_BUFFERS,
    WARPGROUP_REGISTERS,
    ConvChain,
    Im2col,
    Image,
    Output,
    Packed,
    Rows,
    Stored,
    Supplied,
    Tactic,
    WeightStream,
    tma_matrix,
    value_of,
)
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.chains import Chain
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.jobs.weight_stream import BLOCK_BYTES, EDGE, StreamPacker, blocks
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.tensor import INT8
from tensorgraft.shapes.dim import (
    Values,
    evaluate,
    maximum,
    minimum,
)

_STAGING_SHAPE = EDGE, 2 * EDGE
_STAGING_BLOCKS = STAGING_BUFFERS * _STAGING_SHAPE[0] * _STAGING_SHAPE[1] // BLOCK_BYTES
_DEEP_BYTES = 256  # a plain GEMM with this much K is left to the TMA GEMM
# Shared memory, in 4 KiB blocks. The rest stays L1 cache, which the im2col loads depend on.
_MOST_BLOCKS, _RING_BLOCKS = 47, 22
_SPARE_REGISTERS = 28


class StreamedArguments(NamedTuple):
    stream: WeightStream
    links: ConvChain


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpSpecialisedConv(Job):
    arguments: StreamedArguments
    portable: Job
    sm_count: int
    optional: ClassVar[bool] = True
    compile_cost: ClassVar[float] = 2.5

    @property
    def in_place(self) -> list[tuple[Stored, Stored]]:
        return self.portable.in_place

    def tactics(self, target: Target) -> list[Tactic]:
        stream, links = self.arguments.stream, self.arguments.links
        fragments, width, found = links.x.fragments, -(-links.first.width // EDGE), []
        for columns in [width] if stream.steps else range(1, min(width, 3) + 1):
            count = max(n for n in (1, 2, 3, 4) if fragments % n == 0 and n * columns <= max(4, 2 * columns))
            slot, steps = max(count * columns, stream.each), fragments // count + stream.steps
            for groups, registers in enumerate(WARPGROUP_REGISTERS, 1):
                fixed = stream.vectors + (groups * _STAGING_BLOCKS if stream.steps else 0)
                whole = columns == width and fixed + slot * steps <= _MOST_BLOCKS
                stages = steps if whole else max(_RING_BLOCKS // slot, 3)
                if self._held(columns, count) <= registers and fixed + 3 * slot <= _MOST_BLOCKS:
                    found.append(
                        Tactic(groups * EDGE, columns * EDGE, count * EDGE, 4, stages, preload=whole)
                    )
        return found

    def _held(self, columns: int, count: int) -> int:
        """The registers that a thread needs. A fragment takes 8 for each byte of its element type."""
        links = self.arguments.links
        side = links.first.side  # which a wider tile loads last
        side_bytes = side.pointer.dtype.itemsize if side and columns <= 2 else 0
        held: int = 8 * ((4 + side_bytes) * columns + 2 * count)
        if links.second:
            operands = columns + (links.y.fragments if links.shortcut else 1) + 1
            held = max(held, 8 * (operands + 4) + (links.third.width // 2 if links.third else 0))
        return held + _SPARE_REGISTERS

    def grid(self, tactic: Tactic) -> Grid:
        across = -(-self.arguments.links.first.width // tactic.columns)
        return Grid(self.rows, tactic.rows, across, most=self.sm_count)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        stream, links = self.arguments.stream, self.arguments.links
        columns = tactic.columns // EDGE
        last_columns = links.third.width // EDGE if links.third else 0
        tile = cost.warp_specialised_tile(
            groups=tactic.rows // EDGE,
            steps=links.x.fragments * EDGE // tactic.depth + stream.steps,
            products=links.x.fragments * columns + stream.steps * stream.each,
            loaded=links.x.fragments + (links.y.fragments if links.shortcut else 0),
            finished=columns + stream.steps * (1 + links.shortcut) + last_columns,
        )
        return cost.warp_specialised(tile, self.tile_count(tactic, at), evaluate(self.traffic, at), target)


def warp_specialised(job: Job, target: Target) -> Iterator[WarpSpecialisedConv]:
    """The kernel for the same layers as a convolution or chain, if it is INT8 and its rows are aligned."""
    if target.name != "sm_90":
        return
    packer = StreamPacker()
    match job:
        case Convolution() if _fits(job) and (_gathers_into_int8(job) or not _is_deep_gemm(job)):
            links = ConvChain(_im2col(job), packer.add(job.arguments.out))
            stream = packer.stream(blocks(job.arguments.weights), [])
        case Chain() if _chain_fits(job):
            links, stream = _chain(job, packer)
        case _:
            return
    yield WarpSpecialisedConv(
        kernel="warp_specialised.warp_specialised_conv",
        storage=job.storage,
        layers=job.layers,
        arguments=StreamedArguments(stream, links),
        rows=job.rows,
        workload=lambda at: f"warp-specialised {job.workload(at)}",
        portable=job,
        sm_count=target.sm_count,
    )


def _chain(chain: Chain, packer: StreamPacker) -> tuple[ConvChain, WeightStream]:
    first, second, *rest = chain.links
    hidden, out, *last = (packer.add(link.arguments.out) for link in chain.links)
    later = [
        blocks(second.arguments.weights),
        *(blocks(third.arguments.weights).swapaxes(0, 1) for third in rest),
    ]
    rows, y, bypassed = chain.rows, None, None
    if out.side and chain.shortcut:
        y, bypassed = _im2col(chain.shortcut), packer.add(chain.shortcut.arguments.out)
        later.insert(0, blocks(chain.shortcut.arguments.weights))
        # The kernel takes the types of tensors that it never stores from pointers that it does not use.
        bypassed = bypassed._replace(pointer=out.pointer)
        out = out._replace(side=out.side._replace(pointer=out.pointer))
    elif out.side:
        out = out._replace(side=out.side._replace(pointer=tma_matrix(out.side, rows, _STAGING_SHAPE)))
    links = ConvChain(
        x=_im2col(first),
        first=hidden._replace(pointer=out.pointer),
        second=out
        if chain.arguments.sampled
        else out._replace(pointer=tma_matrix(out, rows, _STAGING_SHAPE)),
        third=last[0] if last else None,
        y=y,
        bypassed=bypassed,
        sampled=chain.arguments.sampled,
        shortcut=y is not None,
        fetches=out.side is not None and y is None,
        length=len(chain.links),
    )
    return links, packer.stream(blocks(first.arguments.weights), later)


def _gathers_into_int8(job: Convolution) -> bool:
    return job.gathers and job.arguments.out.pointer.dtype == INT8


def _is_deep_gemm(link: Convolution) -> bool:
    return link.arguments.x.direct and link.depth_bytes >= _DEEP_BYTES


def _fits(link: Convolution) -> bool:
    x, packed, out = link.arguments.x, link.arguments.weights, link.arguments.out
    tensors: list[Image | Output | Rows] = [x, out, *([out.side] if out.side else [])]
    aligned = all(each.pitch % 16 == each.width % 16 == 0 for each in tensors)
    narrow = x.pointer.dtype == INT8 and all(each.pointer.dtype.itemsize <= 2 for each in tensors)
    constant = not (isinstance(packed.pointer, Supplied) or out.epilogue.supplied)
    plain = packed.groups == 1 and not link.arguments.cells and x.deep is None
    return aligned and narrow and constant and plain


def _chain_fits(chain: Chain) -> bool:
    out = chain.links[1].arguments.out
    wide = [each.pointer for each in (out, out.side) if each]
    stageable = all(each.dtype == INT8 and each.buffer not in chain.storage.ports for each in wide)
    links = filter(None, (*chain.links, chain.shortcut))
    return stageable and out.width % _STAGING_SHAPE[1] == 0 and all(map(_fits, links))


def _im2col(link: Convolution) -> Im2col:
    x, packed = link.arguments.x, link.arguments.weights
    inputs = value_of(x.down.extent) * value_of(x.across.extent)
    outputs = maximum(value_of(x.down.steps) * value_of(x.across.steps), 1)
    pixels = inputs // outputs * (1 - minimum(inputs % outputs, 1))  # or 0, if it is no whole number
    read_whole = x.down.size >= x.down.stride and x.pitch == x.width
    return Im2col(
        pointer=replace(x.pointer, dtype=np.dtype(np.int32)),
        pitch=x.pitch // 4,
        down=x.down,
        across=x.across,
        direct=x.direct,
        span=packed.span // 4,
        fragments=-(-packed.pitch // EDGE),
        border=packed.border and Packed(packed.border.array[0].view(np.int32)),
        stride=link.storage.size(pixels * (x.pitch // 4)) if read_whole else 0,
    )
