"""The GEMM microkernel, and the packing of its right-hand matrix.

The left-hand rows are staged in scratch, in 32-bit words of `depth` consecutive elements. A tile of the
result stays in registers while each word is broadcast and multiplied by a few vectors of packed columns.
An epilogue finishes it there, or from scratch, a block of `BLOCK_VECTORS` vectors at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.functions import fma
from tensorgraft.backends.cpu.kernel import CACHE_LINE
from tensorgraft.runtime.cpu.builder import BF16, F32, I8, I16, I32, I64, DType, Int, Pointer, Value, Variable
from tensorgraft.runtime.cpu.isa import Isa

BLOCK_VECTORS = 4  # so that a block of int8 results fills one register
_MOST_ROWS = 12
_LATENCY = 4  # cycles, of an FMA or a dot product that accumulates


@dataclass(frozen=True)
class ExtraSteps:
    """Those of a `saturation.Split`, with `starts` at the first vector of a block."""

    starts: Pointer
    words: Pointer
    weights: Pointer


@dataclass(frozen=True)
class Rows:
    """The left-hand matrix. If they do not fill a tile it is read past them, up to `_MOST_ROWS`."""

    start: Pointer
    pitch: Int  # in words
    count: Int


@dataclass(frozen=True)
class Columns:
    """The right-hand matrix, as `Gemm.pack` leaves it."""

    start: Pointer
    steps: Int  # words of the depth
    vectors: int
    initial: Pointer | None = None  # what each column's sums start from
    prefetch_rows: int = 0  # the usual count of rows, if their tiles are to fetch the next panel into L2
    extra: ExtraSteps | None = None


@dataclass(frozen=True)
class _Prefetch:
    """One tile's share of the next panel, in bytes."""

    start: Pointer
    size: Int
    tiles: int  # that usually share it


@dataclass(frozen=True)
class Gemm:
    isa: Isa
    integer: bool
    split: bool = False  # whether the weights come from `saturation.split`, and are multiplied as bytes
    wide: bool = False  # whether its integers need 16 bits
    bfloat16: bool = False  # whether its floats are those

    @property
    def depth(self) -> int:
        return 4 if self.split else 2 if self.wide or self.bfloat16 else self.isa.depth if self.integer else 1

    @property
    def factor(self) -> DType:
        """The type of the staged rows."""
        return BF16 if self.bfloat16 else {1: F32, 2: I16, 4: I8}[self.depth]

    @property
    def weight(self) -> DType:
        """The type of the packed columns."""
        return I8 if self.integer else self.factor

    @property
    def total(self) -> DType:
        return I32 if self.integer else F32

    @property
    def shift(self) -> int:
        """What staging adds to each stored number."""
        return 128 if self.depth == 4 and self.isa.unsigned else 0

    @property
    def block(self) -> int:
        """The columns in a block."""
        return BLOCK_VECTORS * self.isa.lanes

    @property
    def panel(self) -> int:
        """The columns in a tile."""
        return self._panel_vectors * self.isa.lanes

    @property
    def dot_cycles(self) -> float:
        """For one vector and one word of the depth."""
        return 1.15 if self.split else 0.75 if self.integer and self.isa.pairs else 0.5

    def dot(self, total: Value, left: Value, right: Value) -> Value:
        """`total` plus the products within each 32-bit word of two vectors."""
        f, isa, lanes = total.f, self.isa, total.lanes
        if self.bfloat16:  # LLVM upgrades a call that passes words
            assert isa.dot_bf16
            return f.call(isa.dot_bf16, [total, left.bits(I32), right.bits(I32)], F32, lanes)
        if not self.integer:
            return fma(left, right, total)
        if self.split:
            assert isa.pairs
            left = f.call(isa.pairs, [left.bits(I8), right.bits(I8)], I16, 2 * lanes)
            right = f.value(1, I16).splat(2 * lanes)
        intrinsic = isa.dot16 if self.wide or isa.pairs else isa.dot8
        assert intrinsic
        if isa.pairs:
            return total + f.call(intrinsic, [left.bits(I16), right.bits(I16)], I32, lanes)
        # x86's intrinsics took words until LLVM 22, which upgrades such calls as it parses them.
        return f.call(
            intrinsic, [total, *(x.bits(I32 if isa.is_x86 else I8) for x in (left, right))], I32, lanes
        )

    def vectors(self, columns: int) -> int:
        return -(-columns // self.isa.lanes)

    def tile_rows(self, vectors: int = BLOCK_VECTORS) -> int:
        """Three quarters of the registers accumulate, or half if the products need two more of 16."""
        accumulators = 8 if self.split and self.isa.registers == 16 else 3 * self.isa.registers // 4
        return min(accumulators // min(vectors, self._panel_vectors), _MOST_ROWS)

    def panels(self, vectors: int) -> list[int]:
        """The widths, in vectors, of the tiles across so many."""
        whole, left = divmod(vectors, self._panel_vectors)
        return [self._panel_vectors] * whole + [left] * bool(left)

    @property
    def _panel_vectors(self) -> int:
        return self.isa.registers // 8

    def pack(self, matrices: NDArray[Any]) -> NDArray[Any]:
        """From (..., columns, depth) to (..., elements): by panel, word of the depth, and column."""
        *others, columns, depth = matrices.shape
        lanes, steps = self.isa.lanes, -(-depth // self.depth)
        packed = np.zeros((*others, self.vectors(columns) * lanes * steps * self.depth), self.weight)
        if columns % lanes or depth % self.depth:
            matrices = np.pad(
                matrices, [*[(0, 0)] * len(others), (0, -columns % lanes), (0, -depth % self.depth)]
            )
        word = np.dtype(f"u{packed.itemsize * self.depth}")  # moving whole words is several times as fast
        words, width = np.ascontiguousarray(matrices, packed.dtype).view(word), self._panel_vectors * lanes
        whole = words.shape[-2] // width * width
        panels = words[..., :whole, :].reshape(*others, -1, width, steps)
        packed.view(word)[..., : whole * steps] = panels.mT.reshape(*others, -1)
        packed.view(word)[..., whole * steps :] = words[..., whole:, :].mT.reshape(*others, -1)
        return packed

    def multiply(self, left: Rows, right: Columns, results: Pointer, pitch: Int | None = None) -> None:
        """Into scratch, which must have room for a whole tile."""
        f, lanes, panels = results.f, self.isa.lanes, self.panels(right.vectors)
        pitch = self.block if pitch is None else pitch
        for width in dict.fromkeys(panels):
            start = panels.index(width) * self.panel
            for column in f.range(start, start + panels.count(width) * width * lanes, width * lanes):
                panel = replace(
                    right,
                    start=right.start + column * right.steps * self.depth,
                    vectors=width,
                    initial=right.initial and right.initial + column,
                    extra=right.extra and replace(right.extra, starts=right.extra.starts + column // lanes),
                )
                for row, totals in self.tiles(left, panel):
                    corner = results + (row * pitch + column)
                    for line, each in enumerate(totals):
                        for vector, total in enumerate(each):
                            (corner + (line * pitch + vector * lanes)).store(total)

    def tiles(self, left: Rows, panel: Columns) -> Iterator[tuple[Int, list[list[Value]]]]:
        """A loop that yields each tile's first row, and its sums by row and vector. The last one overlaps."""
        f, rows, height = left.start.f, left.count, self.tile_rows(panel.vectors)
        # A last few rows go one by one, if that is quicker than a tile.
        few = height // 2 if self.integer and self.isa.pairs else height * panel.vectors // (2 * _LATENCY)
        tail = rows % height
        tiled = rows - f.where(tail <= few, tail, 0)
        size = panel.steps * (panel.vectors * self.isa.lanes * self.depth * panel.start.dtype.itemsize)
        share = size // f.most((tiled + height - 1) // height, 1)
        for count, (first, end) in ((height, (0, tiled)), (1, (tiled, rows))):
            for number in f.range(0, (end - first + count - 1) // count):
                row, ahead = f.most(f.least(first + number * count, rows - count), 0), None
                if panel.prefetch_rows and count > 1:
                    ahead = _Prefetch(
                        panel.start.cast(I8) + (size + number * share),
                        share,
                        max(panel.prefetch_rows // count, 1),
                    )
                tile = Rows((left.start.cast(self.total) + row * left.pitch).pinned(), left.pitch, count)
                totals = self._tile(tile, panel, ahead)
                if panel.extra:
                    for vector, own in enumerate(zip(*totals, strict=True)):
                        self._extra(tile, own, panel.extra, vector)
                yield row, [[total.value for total in each] for each in totals]

    def _tile(self, left: Rows, panel: Columns, ahead: _Prefetch | None) -> list[list[Variable]]:
        assert isinstance(left.count, int)
        f, lanes, steps, width = left.start.f, self.isa.lanes, panel.steps, panel.vectors
        start, zeros = panel.start.pinned(), f.value(0, self.total).splat(lanes)
        starts = [(panel.initial + n * lanes).load(lanes) if panel.initial else zeros for n in range(width)]
        totals = [list(map(Variable, starts)) for _ in range(left.count)]
        unrolled = 2 if isinstance(steps, int) and steps % 2 == 0 and left.count > 1 else 1
        fetched, lines = start, 0
        stride: Int = 0
        if ahead:
            fetched, stride = ahead.start.pinned(), f.most(ahead.size // steps, 0) + 1
            lines = -(
                -unrolled
                * (width * lanes * self.depth * start.dtype.itemsize // ahead.tiles + 1)
                // CACHE_LINE
            )
        for first in f.range(0, steps, unrolled):
            for line in range(lines):
                address = fetched + first * stride + line * CACHE_LINE
                f.call("llvm.prefetch.p0", [address, "i32 0", "i32 2", "i32 1"], None)
            words, packed = left.start + first, start + first * (width * lanes * self.depth)
            for step in range(unrolled):
                columns = [
                    (packed + (step * width + vector) * lanes * self.depth)
                    .load(lanes * self.depth)
                    .to(self.factor)
                    for vector in range(width)
                ]
                for line, each in enumerate(totals):
                    word = (words + (line * left.pitch + step)).load().splat(lanes)
                    for total, column in zip(each, columns, strict=True):
                        total.value = self.dot(total.value, word, column)
        return totals

    def _extra(self, left: Rows, totals: Sequence[Variable], extra: ExtraSteps, vector: int) -> None:
        lanes = self.isa.lanes
        for step in left.start.f.range(*((extra.starts + (vector + past)).load().to(I64) for past in (0, 1))):
            words = left.start + (extra.words + step).load().to(I64)
            column = (extra.weights + step * 4 * lanes).load(4 * lanes)
            for line, total in enumerate(totals):
                total.value = self.dot(total.value, (words + line * left.pitch).load().splat(lanes), column)
