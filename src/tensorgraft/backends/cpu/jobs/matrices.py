"""Activations as the factors of a float32 GEMM, which are staged and packed in each call."""

from dataclasses import dataclass

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cpu import functions
from tensorgraft.backends.cpu.gemm import Gemm
from tensorgraft.backends.cpu.jobs.reductions import widened
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.shuffles import zipped
from tensorgraft.backends.cpu.vectors import Lanes, Ramp, Span, blocks
from tensorgraft.runtime.cpu.builder import F32, Int, Pointer, Value, Variable

BLOCK_ROWS = 24


@dataclass(frozen=True)
class Matrix:
    start: Pointer
    pitch: Int

    def stage(self, k: KernelWriter, target: Pointer, rows: Int, depth: Int) -> None:
        """As the dense left-hand rows of a GEMM."""
        for row in k.range(0, rows):
            for start, lanes in blocks(k, depth, k.isa.lanes):
                lanes.store(
                    lanes.load(self.start + (row * self.pitch + start)).to(F32),
                    target + (row * depth + start),
                )

    def is_finite(self, k: KernelWriter, rows: Span, depth: Int) -> Value:
        zeros = Variable(k.value(0, F32).splat(k.isa.lanes))
        for row in k.range(*rows):
            own = Variable(k.value(0, F32).splat(k.isa.lanes))
            for start, lanes in blocks(k, depth, k.isa.lanes):
                values = lanes.load(self.start + (row * self.pitch + start)).to(F32)
                own.value = functions.fma(widened(lanes, values, 0, k.isa.lanes), 0, own.value)
            zeros.value += own.value
        return k.reduce("and", zeros.value.equals(0))

    def pack(
        self, k: KernelWriter, target: Pointer, depth: Int, columns: Int, span: Span, *, transposed: bool
    ) -> None:
        """As `Gemm.pack`, for the blocks in `span`. A `transposed` one has a row for each column."""
        gemm, size = Gemm(k.isa, integer=False), k.isa.lanes
        panel, end = panel_width(gemm, columns), span[1] * gemm.block
        for column in k.range(span[0] * gemm.block, end if panel == gemm.panel else panel, size):
            vector = target + ((column - span[0] * gemm.block) // panel * panel * depth + column % panel)
            for whole in k.branches(k.value(column + size) <= columns):
                lanes = Lanes(k, size, size if whole else k.most(k.value(columns - column), 0))
                done = self._transpose(k, column, depth, vector, panel) if whole and transposed else 0
                for step in k.range(done, depth):
                    index = (
                        Ramp(column * self.pitch + step, self.pitch)
                        if transposed
                        else Ramp(step * self.pitch + column)
                    )
                    (vector + step * panel).store(lanes.load(self.start, index).to(F32))

    def _transpose(self, k: KernelWriter, column: Int, depth: Int, target: Pointer, pitch: int) -> Int:
        """Four steps of the depth at a time, by shuffles within 128 bits. Returns the steps done."""
        size = k.isa.lanes
        for step in k.range(0, depth // 4 * 4, 4):
            corner = self.start + (column * self.pitch + step)
            rows = [(corner + row * self.pitch).load(4).to(F32) for row in range(size)]
            while len(rows) > 4:
                pairs = ((at + row, at + row + 4) for at in range(0, len(rows), 8) for row in range(4))
                rows = [rows[low].shuffled(range(2 * rows[0].lanes), rows[high]) for low, high in pairs]
            for half in (0, 1):
                upper, lower = zipped(rows[0], rows[1], 1, half), zipped(rows[2], rows[3], 1, half)
                for place in (0, 1):
                    (target + (step + (2 * half + place)) * pitch).store(zipped(upper, lower, 2, place))
        return depth // 4 * 4


def panel_width(gemm: Gemm, columns: Int) -> int:
    """The width of every panel that `Matrix.pack` makes."""
    return min(round_up(columns, gemm.isa.lanes), gemm.panel) if isinstance(columns, int) else gemm.panel


def whole_panels(gemm: Gemm, columns: Int, lanes: Lanes) -> int:
    """The vectors to multiply for one block of those columns."""
    panel = panel_width(gemm, columns)
    count = lanes.count if isinstance(lanes.count, int) else gemm.block
    return gemm.vectors(round_up(count, panel) if panel == gemm.panel else panel)
