"""Products of two activations in float32: batched GEMM, and attention."""

import math
import operator
from dataclasses import dataclass

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cpu import functions
from tensorgraft.backends.cpu.epilogue import Epilogue, evaluate, instructions
from tensorgraft.backends.cpu.gemm import BLOCK_VECTORS, Columns, Gemm, Rows
from tensorgraft.backends.cpu.jobs.job import Job, Tiling
from tensorgraft.backends.cpu.jobs.reductions import SUM_LANES, across_lanes, widened
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Ramp, Span, blocks, segments
from tensorgraft.ir import requantization
from tensorgraft.ir.layer import Attention, MatMul
from tensorgraft.runtime.cpu.builder import F32, Int, Pointer, Value, Variable
from tensorgraft.shapes.dim import Dim, ceil_divide, product

_BLOCK_ROWS = 24


@dataclass(frozen=True)
class _Matrix:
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

    def pack(
        self, k: KernelWriter, target: Pointer, depth: Int, columns: Int, span: Span, *, transposed: bool
    ) -> None:
        """As `Gemm.pack`, for the whole blocks in `span`. A `transposed` one has a row for each column."""
        gemm = Gemm(k.isa, integer=False)
        panel, size = gemm.panels(BLOCK_VECTORS)[0] * k.isa.lanes, k.isa.lanes
        for column in k.range(span[0] * gemm.block, span[1] * gemm.block, size):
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

        def zipped(first: Value, second: Value, run: int, half: int) -> Value:
            quarter = [at + side for at in range(2 * half, 2 * half + 2, run) for side in (0, size)]
            return first.shuffled(
                [base + at + i for base in range(0, size, 4) for at in quarter for i in range(run)], second
            )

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


def _whole_panels(gemm: Gemm, lanes: Lanes) -> int:
    """The vectors to multiply for a block of columns that `_Matrix.pack` has packed."""
    panel = gemm.panels(BLOCK_VECTORS)[0]
    return round_up(gemm.vectors(lanes.count), panel) if isinstance(lanes.count, int) else BLOCK_VECTORS


class BatchedGemm(Job):
    """Its rows are the output's, and its columns blocks of channels."""

    def __init__(self, storage: Storage, layer: MatMul) -> None:
        super().__init__(storage, layer)
        self.layer, self.gemm = layer, Gemm(self.isa, integer=False)
        self.depth = storage.tensors[layer.left].channels

    @property
    def tiling(self) -> Tiling:
        granule = self.gemm.tile_rows()
        return Tiling(
            rows=self.output.rows,
            columns=ceil_divide(self.output.channels, self.gemm.block),
            granule=granule,
            row_cycles=self.depth * granule // self.isa.lanes,
            cell_cycles=(self.depth * 3 + instructions(self.layer.epilogue)) * granule,
        )

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        layer = self.layer
        gemm = self.gemm
        epilogue = Epilogue(k, self.layer)
        right = k.tensors[self.layer.right]
        depth, (height, width) = k.size(self.depth), k.sizes(self.output.shape[-2:])
        packed = k.scratch(self.depth * round_up(self.output.channels, gemm.block), F32)
        staged, results = k.scratch(_BLOCK_ROWS * self.depth, F32), k.scratch(_BLOCK_ROWS * gemm.block, F32)
        for matrix, (first, end) in segments(k, rows, height):
            own = matrix % k.size(product(right.shape[:-2])) * k.size(right.shape[-2]) * k.pitch(layer.right)
            source = _Matrix(k.tensor(layer.right) + own, k.pitch(layer.right))
            source.pack(k, packed, depth, width, columns, transposed=layer.transposed)
            for start in k.range(first, end, _BLOCK_ROWS):
                row, count = matrix * height + start, k.least(end - start, _BLOCK_ROWS)
                left = _Matrix(k.tensor(layer.left) + row * k.pitch(layer.left), k.pitch(layer.left))
                left.stage(k, staged, count, depth)
                for column, lanes in blocks(k, width, gemm.block, columns):
                    panels = packed + (column - columns[0] * gemm.block) * depth
                    gemm.multiply(
                        Rows(staged, depth, count),
                        Columns(panels, depth, _whole_panels(gemm, lanes)),
                        results,
                    )
                    epilogue.store_rows(results, gemm.block, row, count, column, lanes)


class AttentionJob(Job):
    """Its rows are the queries of each head of each sequence. A block of them has its scores in scratch."""

    def __init__(self, storage: Storage, layer: Attention) -> None:
        super().__init__(storage, layer)
        self.layer, self.gemm = layer, Gemm(self.isa, integer=False)
        self.sequences, self.queries, channels = self.output.shape
        _, self.keys, depth = storage.tensors[layer.key].shape
        self.depth: Dim = depth * layer.group // layer.heads
        self.width: Dim = channels // layer.heads
        self.mask = layer.mask and requantization.real(layer.mask, storage.tensors)

    @property
    def tiling(self) -> Tiling:
        each = self.keys * (self.depth + self.width + 32) // (2 * self.isa.lanes)
        return Tiling(rows=self.sequences * self.layer.heads * self.queries, cell_cycles=each + 50)

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        layer, gemm, epilogue = self.layer, self.gemm, Epilogue(k, self.layer)
        queries, keys, depth, width = k.sizes((self.queries, self.keys, self.depth, self.width))
        padded = round_up(self.keys, gemm.block)
        packed_keys = k.scratch(padded * self.depth, F32)
        packed_values = k.scratch(self.keys * round_up(self.width, gemm.block), F32)
        staged, results = k.scratch(_BLOCK_ROWS * self.depth, F32), k.scratch(_BLOCK_ROWS * gemm.block, F32)
        pitch, sums = k.size(padded + SUM_LANES), k.scratch(_BLOCK_ROWS, F32)
        scores = k.scratch(_BLOCK_ROWS * (padded + SUM_LANES), F32)
        for number, (first, end) in segments(k, rows, queries):
            sequence, head = number // layer.heads, number % layer.heads

            def matrix(name: str, row: Int, channel: Int) -> _Matrix:
                return _Matrix(k.tensor(name) + (row * k.pitch(name) + channel), k.pitch(name))

            spans = [(0, k.size(ceil_divide(size, gemm.block))) for size in (self.keys, self.width)]
            matrix(layer.key, sequence * keys, head // layer.group * depth).pack(
                k, packed_keys, depth, keys, spans[0], transposed=True
            )
            matrix(layer.value, sequence * keys, head // layer.group * width).pack(
                k, packed_values, keys, width, spans[1], transposed=False
            )
            for start in k.range(first, end, _BLOCK_ROWS):
                row, count = sequence * queries + start, k.least(end - start, _BLOCK_ROWS)
                seen = k.least(start + count, keys) if layer.causal else keys
                matrix(layer.query, row, head * depth).stage(k, staged, count, depth)
                for key in k.range(0, seen, gemm.block):
                    right = Columns(packed_keys + key * depth, depth, BLOCK_VECTORS)
                    gemm.multiply(Rows(staged, depth, count), right, scores + key, pitch)
                for query in k.range(0, count):
                    total = self._softmax(k, scores + query * pitch, seen, [sequence, head, start + query])
                    (sums + query).store(total)
                for column, lanes in blocks(k, width, gemm.block):
                    panel = gemm.panels(BLOCK_VECTORS)[0] * k.isa.lanes
                    for part in k.range(0, _whole_panels(gemm, lanes) * k.isa.lanes, panel):
                        values = packed_values + (column + part) * keys
                        gemm.multiply(
                            Rows(scores, pitch, count),
                            Columns(values, seen, panel // k.isa.lanes),
                            results + part,
                        )
                    channel = Ramp(head * width + column)
                    for query in k.range(0, count):
                        site = Site(k, self.output.shape, lanes, row + query, channel, in_row_loop=True)
                        epilogue.store(
                            site, (results + query * gemm.block).load(lanes.width) * (sums + query).load()
                        )

    def _softmax(self, k: KernelWriter, scores: Pointer, seen: Int, leading: list[Int]) -> Value:
        """Replace one query's scores by their exponentials, and return the inverse of their sum."""
        layer, shape = self.layer, (self.sequences, self.layer.heads, self.queries, self.keys)
        sequence, head, query = leading
        row = (sequence * layer.heads + head) * k.size(self.queries) + query
        tops, totals = (Variable(k.value(start, F32).splat(SUM_LANES)) for start in (-math.inf, 0))
        for key, lanes in blocks(k, seen, SUM_LANES):
            value = (scores + key).load(lanes.width) * layer.scale
            if self.mask:
                value += evaluate(self.mask, Site(k, shape, lanes, row, Ramp(key), leading))
            if layer.causal:
                later = lanes.expanded(Ramp(0)).to("i4") > k.value(query - key).to("i4")
                value = k.where(later, -math.inf, value)
            value = widened(lanes, value, -math.inf, SUM_LANES)
            (scores + key).store(value)
            tops.value = functions.at_least(tops.value, value)  # a NaN shows in the sum
        top = across_lanes(functions.at_least, tops.value)
        top = k.where(top.equals(-math.inf), 0, top) if layer.guarded else top
        for key in k.range(0, seen, SUM_LANES):
            weights = functions.exp_of_negative((scores + key).load(SUM_LANES) - top)
            (scores + key).store(weights)
            totals.value += weights
        total = across_lanes(operator.add, totals.value)
        return k.where(total.equals(0), 0, 1 / total) if layer.guarded else 1 / total
