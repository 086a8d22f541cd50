"""The GEMM microkernel, and the packing of its right-hand matrix.

The left-hand rows are staged in scratch, in 32-bit words of `depth` consecutive elements. A tile of the
result stays in registers while each word is broadcast and multiplied by a few vectors of packed columns.
Results go to scratch, a block of `BLOCK_VECTORS` vectors at a time, for an epilogue to finish.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.functions import fma
from tensorgraft.runtime.cpu.builder import F32, I8, I16, I32, I64, DType, Int, Pointer, Value, Variable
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
class Gemm:
    isa: Isa
    integer: bool
    split: bool = False  # whether the weights come from `saturation.split`, and are multiplied as bytes

    @property
    def depth(self) -> int:
        return 4 if self.split else self.isa.depth if self.integer else 1

    @property
    def factor(self) -> DType:
        """The type of the staged rows."""
        return {1: F32, 2: I16, 4: I8}[self.depth]

    @property
    def total(self) -> DType:
        return I32 if self.integer else F32

    @property
    def shift(self) -> int:
        """What staging adds to each stored number."""
        return 128 if self.split or (self.integer and self.isa.unsigned) else 0

    @property
    def block(self) -> int:
        """The columns in a block."""
        return BLOCK_VECTORS * self.isa.lanes

    @property
    def dot_cycles(self) -> float:
        """For one vector and one word of the depth."""
        return 1.15 if self.split else 0.75 if self.depth == 2 else 0.5

    def dot(self, total: Value, left: Value, right: Value) -> Value:
        """`total` plus the products within each 32-bit word of two vectors."""
        f, isa, lanes = total.f, self.isa, total.lanes
        if not self.integer:
            return fma(left, right, total)
        if self.split:
            assert isa.pairs
            left = f.call(isa.pairs, [left.bits(I8), right.bits(I8)], I16, 2 * lanes)
            right = f.value(1, I16).splat(2 * lanes)
        if isa.depth == 2:
            return total + f.call(isa.dot, [left.bits(I16), right.bits(I16)], I32, lanes)
        # x86's intrinsics took words until LLVM 22, which upgrades such calls as it parses them.
        return f.call(
            isa.dot, [total, *(x.bits(I32 if isa.is_x86 else I8) for x in (left, right))], I32, lanes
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
        packed = np.zeros(
            (*others, self.vectors(columns) * lanes * steps * self.depth), I8 if self.integer else F32
        )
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

    def multiply(
        self,
        left: Pointer,
        pitch: Int,
        rows: Int,
        right: Pointer,
        steps: Int,
        vectors: int,
        results: Pointer,
        *,
        results_pitch: Int | None = None,
        initial: Pointer | None = None,
        prefetch: bool = False,
        extra: ExtraSteps | None = None,
    ) -> None:
        """`rows` staged rows of `steps` words, `pitch` words apart, times `vectors` vectors of columns.

        It reads and writes whole tiles, so scratch must have room for `_MOST_ROWS` rows. With `prefetch`,
        each panel's tiles between them fetch the next panel into L2.
        """
        f, lanes, panels = left.f, self.isa.lanes, self.panels(vectors)
        results_pitch = self.block if results_pitch is None else results_pitch
        for width in dict.fromkeys(panels):
            start = panels.index(width) * self._panel_vectors * lanes
            for column in f.range(start, start + panels.count(width) * width * lanes, width * lanes):
                panel, height = right + column * steps * self.depth, self.tile_rows(width)
                # A last few rows go one by one, if that is quicker than a tile.
                few = (
                    height // 2 if self.integer and self.isa.depth == 2 else height * width // (2 * _LATENCY)
                )
                tail = rows % height
                tiled = rows - f.where(tail <= few, tail, 0)
                ahead = None
                if prefetch:
                    size = steps * (width * lanes * self.depth * right.dtype.itemsize)
                    ahead = panel.cast(I8) + size, size // f.most((tiled + height - 1) // height, 1)
                for count, (first, end) in ((height, (0, tiled)), (1, (tiled, rows))):
                    for number in f.range(0, (end - first + count - 1) // count):
                        row = f.most(f.least(first + number * count, rows - count), 0)  # the last overlaps
                        totals = self._tile(
                            left.cast(self.total) + row * pitch, pitch, count, panel, steps, width,
                            initial and initial + column,
                            (ahead[0] + number * ahead[1], ahead[1]) if ahead and count > 1 else None,
                        )  # fmt: skip
                        for vector in range(width if extra else 0):
                            own = [totals[line, vector] for line in range(count)]
                            self._extra(
                                left.cast(I32) + row * pitch, pitch, own, extra, column // lanes + vector
                            )
                        corner = results + (row * results_pitch + column)
                        for (line, vector), total in totals.items():
                            (corner + (line * results_pitch + vector * lanes)).store(total.value)

    def _tile(
        self,
        left: Pointer,
        pitch: Int,
        height: int,
        panel: Pointer,
        steps: Int,
        width: int,
        initial: Pointer | None,
        ahead: tuple[Pointer, Int] | None,
    ) -> dict[tuple[int, int], Variable]:
        f, lanes, left, panel = left.f, self.isa.lanes, left.pinned(), panel.pinned()
        zeros = f.value(0, self.total).splat(lanes)
        starts = [(initial + vector * lanes).load(lanes) if initial else zeros for vector in range(width)]
        totals = {
            (line, vector): Variable(starts[vector]) for line in range(height) for vector in range(width)
        }
        unrolled = 2 if isinstance(steps, int) and steps % 2 == 0 and height > 1 else 1
        fetched, stride = (ahead[0].pinned(), f.most(ahead[1] // steps, 0) + 1) if ahead else (None, 0)
        for first in f.range(0, steps, unrolled):
            if fetched:
                f.call("llvm.prefetch.p0", [fetched + first * stride, "i32 0", "i32 2", "i32 1"], None)
            words, packed = left + first, panel + first * (width * lanes * self.depth)
            for step in range(unrolled):
                columns = [
                    (packed + (step * width + vector) * lanes * self.depth)
                    .load(lanes * self.depth)
                    .to(self.factor)
                    for vector in range(width)
                ]
                for line in range(height):
                    word = (words + (line * pitch + step)).load().splat(lanes)
                    for vector, column in enumerate(columns):
                        totals[line, vector].value = self.dot(totals[line, vector].value, word, column)
        return totals

    def _extra(
        self, left: Pointer, pitch: Int, totals: list[Variable], extra: ExtraSteps | None, vector: Int
    ) -> None:
        assert extra
        lanes, left = self.isa.lanes, left.pinned()
        for step in left.f.range(*((extra.starts + (vector + past)).load().to(I64) for past in (0, 1))):
            words = left + (extra.words + step).load().to(I64)
            column = (extra.weights + step * 4 * lanes).load(4 * lanes)
            for line, total in enumerate(totals):
                total.value = self.dot(total.value, (words + line * pitch).load().splat(lanes), column)
