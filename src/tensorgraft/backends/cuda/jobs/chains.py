"""Consecutive convolutions in one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

from tensorgraft.backends.cuda.arguments import Axis, Output, Packed, Tactic, value_of
from tensorgraft.backends.cuda.jobs import cost, geometry, weights
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.jobs.links import feeds, independent, private
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.expression import loads
from tensorgraft.ir.layer import Conv, Window
from tensorgraft.ir.tensor import FLOAT8, FLOAT32

# Rows, bytes of the second convolution's output in one step, and warps.
_TILES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Job):
    links: tuple[Convolution, ...]
    shortcut: Convolution | None  # computes the second link's side input
    sampled: tuple[Axis, ...]

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(value_of(self.rows), tactic.rows, 1)

    def tactics(self, target: Target) -> list[Tactic]:
        first, second, *_ = self.links
        found = []
        for rows, column_bytes, warps in _TILES:
            columns = column_bytes // first.itemsize
            if second.width % columns:
                continue
            for depth, stages in first.pipelines(rows + first.width, target):
                # Dealing floats would change the order of their sums, and fusing must not change an answer.
                tactic = Tactic(rows, columns, depth, warps, stages, dealt=first.itemsize == 1)
                if depth * first.itemsize <= 128 and stages <= 4 and self._accumulators(tactic) <= 192:
                    found.append(tactic)
        return found

    def registers(self, tactic: Tactic) -> int | None:
        near = tactic.warps == 4 and tactic.dealt and self._accumulators(tactic) == 96 and not self.shortcut
        return cost.THREE_BLOCKS if near else None

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        first, second, *rest = self.links
        opening = first.block(tactic, first.width)
        step = second.block(tactic._replace(depth=first.width), tactic.columns)
        parts = [opening, *[step] * (second.width // tactic.columns)]
        parts += [link.block(tactic._replace(depth=tactic.columns), link.width) for link in rest]
        step_bytes = tactic.columns * (first.width + sum(link.width for link in rest)) * first.itemsize
        held_bytes = 0
        if bypass := self.shortcut:
            whole = tactic._replace(depth=bypass.arguments[1].pitch)
            parts += [bypass.block(whole, tactic.columns)] * (second.width // tactic.columns)
            step_bytes += tactic.columns * bypass.depth_bytes
            held_bytes = tactic.rows * bypass.depth_bytes
        shared_bytes = max(opening.shared_bytes, step_bytes * tactic.stages + held_bytes)
        block = cost.in_turn(parts, 45 + 1.5 * self._accumulators(tactic), shared_bytes)
        return cost.microseconds(block, self.grid(tactic).blocks(batch), self.traffic * batch, target)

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
    (x, first_filter, hidden, _), (_, second_filter, out, _) = first.arguments, second.arguments
    third_filter, last = rest[0].arguments[1:3] if rest else (None, None)
    if third_filter and first.itemsize == 1:
        third_filter = weights.for_lines(third_filter, 64)
    # The kernel takes the types of tensors that it never stores from pointers that it does not use for them.
    hidden = hidden._replace(pointer=x.pointer)
    bypass: tuple[Any, ...] = False, None, None, None
    if shortcut and out.side:
        y, packed, bypassed, _ = shortcut.arguments
        bypass = True, y, packed, _with_dealt_vectors(bypassed._replace(pointer=out.pointer))
        out = out._replace(side=out.side._replace(pointer=out.pointer))
    out = _with_dealt_vectors(out)
    sampled, jobs = _sampled(links), [shortcut, *links] if shortcut else links
    linked = x, first_filter, hidden, second_filter, out, third_filter, last, len(links)
    return Chain(
        kernel="chains.chain",
        storage=first.storage,
        layers=tuple(job.layers[0] for job in jobs),
        arguments=(*linked, *bypass, sampled),
        rows=first.rows,
        shape=", then ".join(job.shape for job in jobs) + (", sampled" if sampled else ""),
        links=tuple(links),
        shortcut=shortcut,
        sampled=sampled,
    )


def _with_dealt_vectors(out: Output) -> Output:
    """Int8 vectors in the order of a tile's columns, which threads read without conflicts."""
    if out.pointer.dtype.itemsize > 1:
        return out
    dealt = (vector.array.reshape(-1, 4, 8, 2).swapaxes(1, 2).ravel() for vector in out.epilogue.vectors)
    return out._replace(epilogue=out.epilogue._replace(vectors=tuple(map(Packed, dealt))))


def _follow_on(links: Sequence[Convolution]) -> bool:
    """Whether each multiplies just what the one before computed, and no epilogue waits for any of them."""
    fed = all(link.arguments[0].direct and feeds(before, link) for before, link in pairwise(links))
    return fed and private(links[0], links[1]) and independent(links)


def _bypasses(shortcut: Convolution, links: Sequence[Convolution]) -> bool:
    """Whether it is a 1x1 convolution of few channels, which gives the second link its side input alone."""
    x, packed, out, cells = shortcut.arguments
    window, side = cast(Conv, shortcut.layers[0]).window, links[1].arguments[2].side
    plain = window.taps == 1 and not (cells or x.down.overhangs or x.across.overhangs or out.side)
    fits = packed.groups == 1 and shortcut.depth_bytes in (32, 64, 128, 256)
    alike = x.pointer.dtype == out.pointer.dtype == links[0].arguments[0].pointer.dtype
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
    dtype = first.arguments[0].pointer.dtype
    for link in links:
        _, packed, out, cells = link.arguments
        if cells or packed.groups > 1 or packed.channels != link.width or out.pointer.dtype != dtype:
            return False
        if out.side and link is not second:
            return False
    widths = first.width in (32, 64, 128) and second.width % 64 == 0
    return dtype not in (FLOAT8, FLOAT32) and widths and all(link.width in (64, 128, 256) for link in rest)
