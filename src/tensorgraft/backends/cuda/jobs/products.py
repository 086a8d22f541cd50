"""Dense and grouped convolutions, alone and in chains."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorgraft.backends.cuda import epilogue
from tensorgraft.backends.cuda.arguments import Filter, Image, Output, Tactic
from tensorgraft.backends.cuda.jobs import cost, geometry, weights
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.layers.expression import loads
from tensorgraft.layers.layer import Conv
from tensorgraft.layers.tensor import FLOAT32

# Rows, columns and warps. Eight warps need 128 rows, for a group of four computes 64.
_TILES = [
    (64, 16, 4), (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 16, 4), (128, 32, 4), (128, 64, 4),
    (128, 128, 4), (128, 128, 8), (256, 64, 8), (128, 256, 8),
]  # fmt: skip
_EXACT_TILES = [
    (32, 16, 4),
    (32, 32, 4),
    (64, 32, 4),
    (64, 64, 4),
    (128, 64, 8),
]  # float32 has no tensor cores
_CHAIN_TILES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]  # columns in bytes
_LINE_BYTES = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Job):
    arguments: tuple[Image, Filter, Output]
    traffic: int  # bytes read and written at batch 1

    @property
    def width(self) -> int:
        """Output channels in one group, with their padding."""
        _, packed, out = self.arguments
        return int(out.pitch) if packed.groups == 1 else packed.channels

    @property
    def itemsize(self) -> int:
        return int(self.arguments[0].pointer.dtype.itemsize)

    @property
    def depth_bytes(self) -> int:
        return self.arguments[1].pitch * self.itemsize

    @property
    def exact(self) -> bool:
        return self.itemsize == 4 and not self.arguments[1].tf32

    def tiles_across(self, tactic: Tactic) -> int:
        return -(-self.width // tactic.columns) * self.arguments[1].groups

    def tactics(self, target: Target) -> list[Tactic]:
        out = self.arguments[2]
        stored_bytes = out.pointer.dtype.itemsize
        found = []
        for rows, columns, warps in _EXACT_TILES if self.exact else _TILES:
            if (columns > 16 and columns >= 2 * self.width) or (columns > 128 and self.depth_bytes < 1024):
                continue
            dealt = (
                not self.exact
                and columns * stored_bytes >= _LINE_BYTES
                and out.pitch * stored_bytes % 16 == 0
            )
            for depth, stages in self.pipelines(rows + columns, target):
                found.append(Tactic(rows, columns, depth, warps, stages, dealt, early=rows * columns <= 4096))
        return found

    def pipelines(self, lines: int, target: Target) -> Iterator[tuple[int, int]]:
        """Depths of one step, and how many steps to keep in shared memory, for tiles of so many lines."""
        choices: tuple[int, ...] = (64, 128) if self.exact else (64, 128, 256, 512)
        if self.depth_bytes <= 32 and self.itemsize < 4:
            choices = (32,)
        for step_bytes in [n for n in choices if n < 2 * self.depth_bytes] or choices[:1]:
            steps = -(-self.depth_bytes // step_bytes)
            for stages in sorted({min(steps, wanted) for wanted in (2, 3, 4, 6)}):
                if lines * step_bytes * stages <= target.shared_bytes:
                    yield step_bytes // self.itemsize, stages

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        block = self.block(tactic, tactic.columns)
        return cost.microseconds(block, self.blocks(tactic, batch), self.traffic * batch, target)

    def block(self, tactic: Tactic, columns: int) -> cost.Block:
        x, packed, out = self.arguments
        windowed, side = x.down.overhangs or x.across.overhangs, out.side is not None
        return cost.product(
            tactic, columns, self.itemsize, packed.pitch, exact=self.exact, windowed=windowed, side=side
        )


def convolution(storage: Storage, conv: Conv) -> Convolution:
    x, packed = geometry.image(storage, conv), weights.pack(storage, conv)
    if packed.groups == 1 and not x.across.overhangs and x.across.dilation == 1:
        # The taps in one row of the window lie side by side, and can be read as one.
        packed = packed._replace(span=packed.span * x.across.size)
        x = x._replace(across=x.across._replace(size=1))
    result = storage.program.tensors[conv.output]
    kind = "conv" if conv.groups == 1 else f"conv in {conv.groups} groups"
    tf32 = " tf32" if packed.tf32 else ""
    return Convolution(
        kernel="products.convolution",
        layers=(conv,),
        arguments=(x, packed, epilogue.output(storage, conv, weights.to_real(storage, conv))),
        rows=storage.size(result.rows),
        images=result.image[0],
        shape=f"{kind} {geometry.outline(storage, conv)}{tf32}",
        traffic=sum(storage.nbytes(name) for name in (*conv.reads, conv.output)),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Job):
    links: tuple[Convolution, ...]
    traffic: int

    def tiles_across(self, tactic: Tactic) -> int:
        return 1

    def tactics(self, target: Target) -> list[Tactic]:
        first, second, *_ = self.links
        found = []
        for rows, column_bytes, warps in _CHAIN_TILES:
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
        parts = [opening] + [second.block(tactic._replace(depth=first.width), tactic.columns)] * (
            second.width // tactic.columns
        )
        parts += [link.block(tactic._replace(depth=tactic.columns), link.width) for link in rest]
        step_bytes = tactic.columns * (first.width + sum(link.width for link in rest)) * first.itemsize
        shared_bytes = max(opening.shared_bytes, step_bytes * tactic.stages)
        block = cost.in_turn(parts, 45 + 1.5 * self._accumulators(tactic), shared_bytes)
        return cost.microseconds(block, self.blocks(tactic, batch), self.traffic * batch, target)

    def _accumulators(self, tactic: Tactic) -> int:
        """The most results that a thread holds at once."""
        first, _, *rest = self.links
        columns = max(first.width, tactic.columns + sum(link.width for link in rest))
        return tactic.rows * columns // (32 * tactic.warps)


def chain(storage: Storage, links: Sequence[Convolution]) -> Chain | None:
    """Two or three convolutions in one kernel, if all but the first are 1x1 and their tiles fit."""
    program, (first, second, *rest) = storage.program, links
    layers = tuple(link.layers[0] for link in links)
    (x, first_filter, hidden), (_, second_filter, out) = first.arguments, second.arguments
    fed = all(
        link.arguments[0].direct and link.arguments[0].pointer == before.arguments[2].pointer
        for before, link in itertools.pairwise(links)
    )
    whole = all(
        packed.groups == 1 and packed.channels == link.width and result.pointer.dtype == x.pointer.dtype
        for link in links
        for _, packed, result in [link.arguments]
    )
    private = hidden.pointer.name not in storage.ports and program.readers[layers[0].output] == [layers[1]]
    stored = {layer.output for layer in layers}
    loaded = {storage.pointer(name).name for layer in layers for name in loads(layer.epilogue)}
    if not (fed and whole and private) or stored & loaded or x.pointer.dtype == FLOAT32:
        return None
    if (
        first.width not in (32, 64, 128)
        or second.width % 64
        or any(r.width not in (64, 128, 256) for r in rest)
    ):
        return None
    if any(link.arguments[2].side for link in (first, *rest)):
        return None

    _, third_filter, last = rest[0].arguments if rest else (None, None, None)
    if third_filter and first.itemsize == 1:
        third_filter = weights.for_dealt_operand(third_filter)
    # The kernel takes the hidden tensor's type from a pointer that it never writes through.
    hidden = hidden._replace(pointer=x.pointer)
    skipped = 2 * storage.nbytes(layers[0].output) + len(rest) * storage.nbytes(layers[1].output)
    return Chain(
        kernel="products.chain",
        layers=layers,
        arguments=(x, first_filter, hidden, second_filter, out, third_filter, last),
        rows=first.rows,
        images=first.images,
        shape=", then ".join(link.shape for link in links),
        links=tuple(links),
        traffic=sum(link.traffic for link in links) - skipped,
    )
