"""Dense and grouped convolutions, alone and in chains."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorgraft.backends.cuda import epilogue
from tensorgraft.backends.cuda.arguments import Filter, Image, Output, Packed, Tactic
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
    (128, 128, 4), (128, 128, 8), (256, 64, 8), (128, 256, 8), (256, 128, 8),
]  # fmt: skip
_EXACT_TILES = [
    (32, 16, 4),
    (32, 32, 4),
    (64, 32, 4),
    (64, 64, 4),
    (128, 64, 8),
]  # float32 has no tensor cores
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
            if columns > 16 and columns >= 2 * self.width:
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
        for step_bytes in (64, 128) if self.exact else (32, 64, 128, 256, 512):
            steps = -(-self.depth_bytes // step_bytes)
            too_deep = step_bytes >= 2 * self.depth_bytes and step_bytes > (64 if self.exact else 32)
            if too_deep or (step_bytes == 32 and steps > 5) or step_bytes // self.itemsize < 16:
                continue
            for stages in sorted({min(steps, wanted) for wanted in (2, 3, 4, 6)}):
                if lines * step_bytes * stages <= target.shared_bytes:
                    yield step_bytes // self.itemsize, stages

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        block = self.block(tactic, tactic.columns)
        return cost.microseconds(block, self.blocks(tactic, batch), self.traffic * batch, target)

    def block(self, tactic: Tactic, columns: int) -> cost.Block:
        x, _, out = self.arguments
        return cost.product(
            tactic,
            columns,
            step_bytes=tactic.depth * self.itemsize,
            depth_bytes=self.depth_bytes,
            exact=self.exact,
            windowed=x.down.overhangs or x.across.overhangs,
            side=out.side is not None,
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
        first, second, *rest = self.links
        found = []
        for (rows, warps), columns in itertools.product([(64, 4), (128, 8), (128, 4)], (32, 64, 128)):
            registers = rows * max(first.width, columns + sum(link.width for link in rest)) // (32 * warps)
            if registers > 192 or second.width % columns or columns * first.itemsize < _LINE_BYTES:
                continue
            for depth, stages in first.pipelines(rows + first.width, target):
                if depth * first.itemsize <= 128 and stages <= 4:
                    found.append(Tactic(rows, columns, depth, warps, stages, dealt=True))
        return found

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        first, second, *rest = self.links
        narrow = second.block(tactic._replace(depth=first.width), tactic.columns)
        parts = [first.block(tactic, first.width), *[narrow] * (second.width // tactic.columns)]
        parts += [link.block(tactic._replace(depth=tactic.columns), link.width) for link in rest]
        return cost.microseconds(
            cost.in_turn(parts), self.blocks(tactic, batch), self.traffic * batch, target
        )


def chain(storage: Storage, links: Sequence[Convolution]) -> Chain | None:
    """Two or three convolutions in one kernel, if all but the first are 1x1 and the tiles fit in registers."""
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

    ending: tuple[Filter | None, Output | None] = None, None
    for link in rest:
        _, packed, last = link.arguments
        order = weights.operand_order(second.width, first.itemsize)
        ending = packed._replace(pointer=Packed(np.ascontiguousarray(packed.pointer.array[:, order]))), last
    # The kernel takes the hidden tensor's type from a pointer that it never writes through.
    hidden = hidden._replace(pointer=x.pointer)
    skipped = 2 * storage.nbytes(layers[0].output) + len(rest) * storage.nbytes(layers[1].output)
    return Chain(
        kernel="products.chain",
        layers=layers,
        arguments=(x, first_filter, hidden, second_filter, out, *ending),
        rows=first.rows,
        images=first.images,
        shape=", then ".join(link.shape for link in links),
        links=tuple(links),
        traffic=sum(link.traffic for link in links) - skipped,
    )
