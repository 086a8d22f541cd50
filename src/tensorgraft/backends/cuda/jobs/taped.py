"""Int8 convolutions and their chains on Hopper, with the weights shared by several groups of warps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorgraft.backends.cuda.arguments import (
    GROUP_REGISTERS,
    ROOMS,
    Image,
    Links,
    Output,
    Packed,
    Patches,
    Rows,
    Stored,
    Supplied,
    Tactic,
    Tape,
    tiled,
    value_of,
)
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.chains import Chain
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.jobs.links import fixed_sizes
from tensorgraft.backends.cuda.jobs.tape import BLOCK_BYTES, SIDE, Recorder, blocks
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.tensor import INT8

_ROOM = SIDE, 2 * SIDE
_ROOMS_BLOCKS = ROOMS * _ROOM[0] * _ROOM[1] // BLOCK_BYTES
_DEEP_BYTES = 256  # a plain product this deep is left to `hopper.product`
# Of shared memory, in blocks. What is not taken is the cache that windows are read from.
_MOST_BLOCKS, _RING_BLOCKS = 47, 22
_SPARE_REGISTERS = 28


@dataclass(frozen=True, eq=False, kw_only=True)
class Taped(Job):
    arguments: tuple[Tape, Links]
    portable: Job
    processors: int
    slow_to_compile: ClassVar[bool] = True

    @property
    def in_place(self) -> list[tuple[Stored, Stored]]:
        return self.portable.in_place

    def tactics(self, target: Target) -> list[Tactic]:
        tape, links = self.arguments
        pieces, width, found = links.x.pieces, -(-links.first.width // SIDE), []
        for columns in [width] if tape.steps else range(1, min(width, 3) + 1):
            count = max(n for n in (1, 2, 3, 4) if pieces % n == 0 and n * columns <= max(4, 2 * columns))
            slot, steps = max(count * columns, tape.each), pieces // count + tape.steps
            for groups, registers in enumerate(GROUP_REGISTERS, 1):
                fixed = tape.vectors + (groups * _ROOMS_BLOCKS if tape.steps else 0)
                whole = columns == width and fixed + slot * steps <= _MOST_BLOCKS
                stages = steps if whole else max(_RING_BLOCKS // slot, 3)
                if self._held(columns, count) <= registers and fixed + 3 * slot <= _MOST_BLOCKS:
                    found.append(Tactic(groups * SIDE, columns * SIDE, count * SIDE, 4, stages, early=whole))
        return found

    def _held(self, columns: int, count: int) -> int:
        """The registers that a thread needs. A piece takes 8 for each byte of its type."""
        links = self.arguments[1]
        side = links.first.side  # which a wider tile loads last
        side_bytes = side.pointer.dtype.itemsize if side and columns <= 2 else 0
        held: int = 8 * ((4 + side_bytes) * columns + 2 * count)
        if links.second:
            operands = columns + (links.y.pieces if links.shortcut else 1) + 1
            held = max(held, 8 * (operands + 4) + (links.third.width // 2 if links.third else 0))
        return held + _SPARE_REGISTERS

    def grid(self, tactic: Tactic) -> Grid:
        across = -(-self.arguments[1].first.width // tactic.columns)
        return Grid(value_of(self.rows), tactic.rows, across, most=self.processors)

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        tape, links = self.arguments
        columns, grid = tactic.columns // SIDE, self.grid(tactic)
        last_columns = links.third.width // SIDE if links.third else 0
        tile = cost.taped_tile(
            groups=tactic.rows // SIDE,
            steps=links.x.pieces * SIDE // tactic.depth + tape.steps,
            products=links.x.pieces * columns + tape.steps * tape.each,
            loaded=links.x.pieces + (links.y.pieces if links.shortcut else 0),
            finished=columns + tape.steps * (1 + links.shortcut) + last_columns,
        )
        return cost.taped(tile, grid.tiles(batch), self.traffic * batch, target)


def taped(job: Job, target: Target) -> Iterator[Taped]:
    """The same work as a convolution or a chain, if its sizes are fixed and its rows aligned."""
    if target.name != "sm_90" or not fixed_sizes(job):
        return
    recorder = Recorder()
    match job:
        case Convolution() if _fits(job) and (job.gathers or not _is_deep_product(job)):
            links = Links(_patches(job), recorder.add(job.arguments[2]))
            tape = recorder.tape(blocks(job.arguments[1]), [])
        case Chain() if _chain_fits(job):
            links, tape = _chain(job, recorder)
        case _:
            return
    yield Taped(
        kernel="taped.convolutions",
        storage=job.storage,
        layers=job.layers,
        arguments=(tape, links),
        rows=job.rows,
        shape=f"taped {job.shape}",
        portable=job,
        processors=target.processors,
    )


def _chain(chain: Chain, recorder: Recorder) -> tuple[Links, Tape]:
    first, second, *rest = chain.links
    hidden, out, *last = (recorder.add(link.arguments[2]) for link in chain.links)
    later = [blocks(second.arguments[1]), *(blocks(third.arguments[1]).swapaxes(0, 1) for third in rest)]
    rows, y, bypassed = value_of(chain.rows), None, None
    if out.side and chain.shortcut:
        y, bypassed = _patches(chain.shortcut), recorder.add(chain.shortcut.arguments[2])
        later.insert(0, blocks(chain.shortcut.arguments[1]))
        # The kernel takes the types of tensors that it never stores from pointers that it does not use.
        bypassed = bypassed._replace(pointer=out.pointer)
        out = out._replace(side=out.side._replace(pointer=out.pointer))
    elif out.side:
        out = out._replace(side=out.side._replace(pointer=tiled(out.side, rows, _ROOM)))
    links = Links(
        x=_patches(first),
        first=hidden._replace(pointer=out.pointer),
        second=out if chain.sampled else out._replace(pointer=tiled(out, rows, _ROOM)),
        third=last[0] if last else None,
        y=y,
        bypassed=bypassed,
        sampled=chain.sampled,
        shortcut=y is not None,
        fetches=out.side is not None and y is None,
        length=len(chain.links),
    )
    return links, recorder.tape(blocks(first.arguments[1]), later)


def _is_deep_product(link: Convolution) -> bool:
    return link.arguments[0].direct and link.depth_bytes >= _DEEP_BYTES


def _fits(link: Convolution) -> bool:
    x, packed, out, cells = link.arguments
    tensors: list[Image | Output | Rows] = [x, out, *([out.side] if out.side else [])]
    aligned = all(each.pitch % 16 == each.width % 16 == 0 for each in tensors)
    narrow = x.pointer.dtype == INT8 and all(each.pointer.dtype.itemsize <= 2 for each in tensors)
    constant = not (isinstance(packed.pointer, Supplied) or out.epilogue.supplied)
    return aligned and narrow and constant and packed.groups == 1 and not cells


def _chain_fits(chain: Chain) -> bool:
    out = chain.links[1].arguments[2]
    wide = [each.pointer for each in (out, out.side) if each]
    in_rooms = all(each.dtype == INT8 and each.buffer not in chain.storage.ports for each in wide)
    links = filter(None, (*chain.links, chain.shortcut))
    return in_rooms and out.width % _ROOM[1] == 0 and all(map(_fits, links))


def _patches(link: Convolution) -> Patches:
    x, packed, _, _ = link.arguments
    pixels, rest = divmod(x.down.extent * x.across.extent, x.down.steps * x.across.steps)
    read_whole = x.down.size >= x.down.stride and x.pitch == x.width and not rest
    return Patches(
        pointer=replace(x.pointer, dtype=np.dtype(np.int32)),
        pitch=x.pitch // 4,
        down=x.down,
        across=x.across,
        direct=x.direct,
        span=packed.span // 4,
        pieces=-(-packed.pitch // SIDE),
        border=packed.border and Packed(packed.border.array[0].view(np.int32)),
        stride=pixels * x.pitch // 4 if read_whole else 0,
    )
