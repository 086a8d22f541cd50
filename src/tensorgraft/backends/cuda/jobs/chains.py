"""Back-to-back GEMM fusion: a convolution and one or two 1x1 convolutions after it, in one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple, cast

from tensorgraft.backends.cuda.arguments import (
    Axis,
    Filter,
    Image,
    Output,
    Packed,
    Tactic,
)
from tensorgraft.backends.cuda.jobs import cost, geometry, weights
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.fusibility import feeds, independent, private
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.expression import loads
from tensorgraft.ir.layer import Conv, Window
from tensorgraft.ir.tensor import FLOAT8, FLOAT32
from tensorgraft.shapes.dim import (
    Values,
)

# Rows, bytes of the second convolution's output in one step, and warps.
_TILES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]


class ChainArguments(NamedTuple):
    x: Image
    first: Filter
    hidden: Output  # the first convolution's epilogue; its output is never stored
    second: Filter
    out: Output
    third: Filter | None
    last: Output | None
    length: int
    shortcut: bool = False
    y: Image | None = None  # the shortcut's input, weights and epilogue
    bypass: Filter | None = None
    bypassed: Output | None = None
    sampled: tuple[Axis, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Job):
    arguments: ChainArguments
    links: tuple[Convolution, ...]
    shortcut: Convolution | None  # computes the second link's side input
    compile_cost: ClassVar[float] = 2.0

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(self.rows, tactic.rows, 1)

    def tactics(self, target: Target) -> list[Tactic]:
        first, second, *_ = self.links
        found = []
        for rows, column_bytes, warps in _TILES:
            columns = column_bytes // first.itemsize
            if second.width % columns:
                continue
            for depth, stages in first.pipelines(rows + first.width, target):
                # Permuting float channels would reorder the next GEMM's sums, and so change its bits.
                tactic = Tactic(rows, columns, depth, warps, stages, permuted=first.itemsize == 1)
                if depth * first.itemsize <= 128 and stages <= 4 and self._accumulators(tactic) <= 192:
                    found.append(tactic)
        return found

    def registers(self, tactic: Tactic) -> int | None:
        near = (
            tactic.warps == 4 and tactic.permuted and self._accumulators(tactic) == 96 and not self.shortcut
        )
        return cost.THREE_BLOCKS if near else None

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        first, second, *rest = self.links
        opening = first.block(tactic, first.width)
        step = second.block(tactic._replace(depth=first.width), tactic.columns)
        parts = [opening, *[step] * (second.width // tactic.columns)]
        parts += [link.block(tactic._replace(depth=tactic.columns), link.width) for link in rest]
        step_bytes = tactic.columns * (first.width + sum(link.width for link in rest)) * first.itemsize
        held_bytes = 0
        if bypass := self.shortcut:
            whole = tactic._replace(depth=bypass.arguments.weights.pitch)
            parts += [bypass.block(whole, tactic.columns)] * (second.width // tactic.columns)
            step_bytes += tactic.columns * bypass.depth_bytes
            held_bytes = tactic.rows * bypass.depth_bytes
        shared_bytes = max(opening.shared_bytes, step_bytes * tactic.stages + held_bytes)
        block = cost.in_turn(parts, 45 + 1.5 * self._accumulators(tactic), shared_bytes)
        return self.microseconds(block, tactic, at, target)

    def _accumulators(self, tactic: Tactic) -> int:
        """The most results that a thread holds at once."""
        first, _, *rest = self.links
        columns = max(first.width, tactic.columns + sum(link.width for link in rest))
        return tactic.rows * columns // (32 * tactic.warps)


def chains(jobs: Sequence[Job], target: Target) -> Iterator[Chain]:
    """The chains that start with the first job: two or three convolutions, with or without a shortcut."""
    for start, length in (0, 2), (0, 3), (1, 3), (1, 2):
        found = [job for job in jobs[: start + length] if isinstance(job, Convolution)]
        links = found[start:]
        if len(links) == length and _follow_on(links) and _fit(links):
            if not start:
                yield _chain(links, None)
            elif _bypasses(found[0], links):
                yield _chain(links, found[0])
                return  # a shorter one is not worth compiling


def _chain(links: Sequence[Convolution], shortcut: Convolution | None) -> Chain:
    first, second, *rest = links
    x, out = first.arguments.x, second.arguments.out
    third, last = (rest[0].arguments.weights, rest[0].arguments.out) if rest else (None, None)
    arguments = ChainArguments(
        x=x,
        first=first.arguments.weights,
        # The kernel takes the type of a tensor that it never stores from another tensor's pointer.
        hidden=first.arguments.out._replace(pointer=x.pointer),
        second=second.arguments.weights,
        out=_with_permuted_vectors(out),
        third=weights.for_lines(third, 64) if third and first.itemsize == 1 else third,
        last=last,
        length=len(links),
        sampled=_sampled(links),
    )
    if shortcut and out.side:
        arguments = arguments._replace(
            out=arguments.out._replace(side=out.side._replace(pointer=out.pointer)),
            shortcut=True,
            y=shortcut.arguments.x,
            bypass=shortcut.arguments.weights,
            bypassed=_with_permuted_vectors(shortcut.arguments.out._replace(pointer=out.pointer)),
        )
    jobs = [shortcut, *links] if shortcut else links
    return Chain(
        kernel="chains.chain",
        storage=first.storage,
        layers=tuple(job.layers[0] for job in jobs),
        arguments=arguments,
        rows=first.rows,
        workload=lambda at: (
            ", then ".join(job.workload(at) for job in jobs) + (", sampled" if arguments.sampled else "")
        ),
        links=tuple(links),
        shortcut=shortcut,
    )


def _with_permuted_vectors(out: Output) -> Output:
    """The output with its per-channel vectors in the tile's permuted order, so that loads coalesce."""
    if out.pointer.dtype.itemsize > 1:
        return out
    permuted = (vector.array.reshape(-1, 4, 8, 2).swapaxes(1, 2).ravel() for vector in out.epilogue.vectors)
    return out._replace(epilogue=out.epilogue._replace(vectors=tuple(map(Packed, permuted))))


def _follow_on(links: Sequence[Convolution]) -> bool:
    """Whether each convolution reads just the previous one's output, and no epilogue reads any of them."""
    fed = all(link.arguments.x.direct and feeds(before, link) for before, link in pairwise(links))
    return fed and private(links[0], links[1]) and independent(links)


def _bypasses(shortcut: Convolution, links: Sequence[Convolution]) -> bool:
    """Whether `shortcut` is a shallow 1x1 convolution that only supplies the second link's side input."""
    given = shortcut.arguments
    x, packed, out, cells = given.x, given.weights, given.out, given.cells
    window, side = cast(Conv, shortcut.layers[0]).window, links[1].arguments.out.side
    plain = window.taps == 1 and not (cells or x.down.overhangs or x.across.overhangs or out.side)
    fits = packed.groups == 1 and shortcut.depth_bytes in (32, 64, 128, 256)
    alike = x.pointer.dtype == out.pointer.dtype == links[0].arguments.x.pointer.dtype
    added = side is not None and side.pointer == out.pointer and private(shortcut, links[1])
    return plain and fits and alike and added


def _sampled(links: Sequence[Convolution]) -> tuple[Axis, ...]:
    """The window of a strided 1x1 convolution, if nothing else outside the chain reads the wide tensor."""
    storage, name = links[1].storage, links[1].layers[0].output
    readers = [layer for layer in storage.program.readers[name] if layer is not links[-1].layers[0]]
    match readers:
        case [Conv(window=window, epilogue=epilogue) as reader] if name not in (
            *storage.ports,
            *loads(epilogue),
        ):
            if window == Window(stride=window.stride) != Window():
                extents, steps = (storage.program.tensors[n].image[1:3] for n in (name, reader.output))
                return tuple(geometry.axes(storage, window, extents, steps))
    return ()


def _fit(links: Sequence[Convolution]) -> bool:
    first, second, *rest = links
    dtype = first.arguments.x.pointer.dtype
    for link in links:
        packed, out = link.arguments.weights, link.arguments.out
        if (
            link.arguments.cells
            or packed.groups > 1
            or packed.channels != link.width
            or out.pointer.dtype != dtype
        ):
            return False
        if out.side and link is not second:
            return False
    widths = first.width in (32, 64, 128) and second.width % 64 == 0
    return dtype not in (FLOAT8, FLOAT32) and widths and all(link.width in (64, 128, 256) for link in rest)
