"""Consecutive convolutions in one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import Tactic, value_of
from tensorgraft.backends.cuda.jobs import cost, weights
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.layers.expression import loads
from tensorgraft.layers.tensor import FLOAT8, FLOAT32

# Rows, bytes of the second convolution's output in one step, and warps.
_TILES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Job):
    links: tuple[Convolution, ...]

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

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        first, second, *rest = self.links
        opening = first.block(tactic, first.width)
        step = second.block(tactic._replace(depth=first.width), tactic.columns)
        parts = [opening, *[step] * (second.width // tactic.columns)]
        parts += [link.block(tactic._replace(depth=tactic.columns), link.width) for link in rest]
        step_bytes = tactic.columns * (first.width + sum(link.width for link in rest)) * first.itemsize
        shared_bytes = max(opening.shared_bytes, step_bytes * tactic.stages)
        block = cost.in_turn(parts, 45 + 1.5 * self._accumulators(tactic), shared_bytes)
        return cost.microseconds(block, self.grid(tactic).blocks(batch), self.traffic * batch, target)

    def _accumulators(self, tactic: Tactic) -> int:
        """The most results that a thread holds at once."""
        first, _, *rest = self.links
        columns = max(first.width, tactic.columns + sum(link.width for link in rest))
        return tactic.rows * columns // (32 * tactic.warps)


def chain(storage: Storage, links: Sequence[Convolution]) -> Chain | None:
    """Two or three convolutions in one kernel, if all but the first are 1x1 and their tiles fit."""
    if not _follow_on(storage, links) or not _fit(links):
        return None
    first, second, *rest = links
    (x, first_filter, hidden, _), (_, second_filter, out, _) = first.arguments, second.arguments
    third_filter, last = rest[0].arguments[1:3] if rest else (None, None)
    if third_filter and first.itemsize == 1:
        third_filter = weights.for_dealt_operand(third_filter)
    # The kernel takes the hidden tensor's type from a pointer that it never writes through.
    hidden = hidden._replace(pointer=x.pointer)
    return Chain(
        kernel="chains.chain",
        storage=storage,
        layers=tuple(link.layers[0] for link in links),
        arguments=(x, first_filter, hidden, second_filter, out, third_filter, last, len(links)),
        rows=first.rows,
        shape=", then ".join(link.shape for link in links),
        links=tuple(links),
    )


def _follow_on(storage: Storage, links: Sequence[Convolution]) -> bool:
    """Whether each multiplies just what the one before computed, and no epilogue waits for any of them."""
    layers = [link.layers[0] for link in links]
    fed = all(
        link.arguments[0].direct and link.layers[0].reads[0] == before.output
        for before, link in zip(layers, links[1:], strict=False)
    )
    hidden = layers[0].output
    private = hidden not in storage.ports and storage.program.readers[hidden] == [layers[1]]
    written = {storage.pointer(layer.output).buffer for layer in layers}
    loaded = {storage.pointer(name).buffer for layer in layers for name in loads(layer.epilogue)}
    return fed and private and not written & loaded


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
