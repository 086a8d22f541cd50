"""Attention in float32."""

import math
import operator
from collections.abc import Mapping

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cpu import functions
from tensorgraft.backends.cpu.epilogue import Epilogue, evaluate
from tensorgraft.backends.cpu.gemm import Columns, Gemm, Rows
from tensorgraft.backends.cpu.jobs.job import Job, Tiling
from tensorgraft.backends.cpu.jobs.matrices import BLOCK_ROWS, Matrix, panel_width, whole_panels
from tensorgraft.backends.cpu.jobs.reductions import SUM_LANES, across_lanes, widened
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Ramp, Span, blocks, segments
from tensorgraft.ir import requantization
from tensorgraft.ir.expression import Constant, Expression, loads, walk
from tensorgraft.ir.layer import Attention
from tensorgraft.ir.tensor import Tensor
from tensorgraft.runtime.cpu.builder import F32, I32, I64, Int, Pointer, Value, Variable
from tensorgraft.shapes.dim import Dim

_HIDDEN = -1e30  # added to a score, it leaves no trace of that


def _depends_on_the_query(mask: Expression, tensors: Mapping[str, Tensor]) -> bool:
    shapes = [tensors[name].shape for name in loads(mask)]
    shapes += [node.value.shape for node in walk(mask) if isinstance(node, Constant)]
    return any(len(shape) > 1 and shape[-2] != 1 for shape in shapes)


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
        staged, results = k.scratch(BLOCK_ROWS * self.depth, F32), k.scratch(BLOCK_ROWS * gemm.block, F32)
        pitch, sums = k.size(padded + SUM_LANES), k.scratch(BLOCK_ROWS, F32)
        scores = k.scratch(BLOCK_ROWS * (padded + SUM_LANES), F32)
        for number, (first, end) in segments(k, rows, queries):
            sequence, head = number // layer.heads, number % layer.heads

            def matrix(name: str, row: Int, channel: Int) -> Matrix:
                return Matrix(k.tensor(name) + (row * k.pitch(name) + channel), k.pitch(name))

            key_rows = matrix(layer.key, sequence * keys, head // layer.group * depth)
            value_rows = matrix(layer.value, sequence * keys, head // layer.group * width)
            shown = keys
            if self.mask and not layer.causal and not _depends_on_the_query(self.mask, k.tensors):
                # Padding at the end has no weight, but a NaN there must still show.
                hidden = self._keys_shown(k, self.mask, sequence, head), keys
                finite = key_rows.is_finite(k, hidden, depth) & value_rows.is_finite(k, hidden, width)
                shown = k.where(finite, *hidden)
            spans = [(0, (size + gemm.block - 1) // gemm.block) for size in (shown, width)]
            key_rows.pack(k, packed_keys, depth, keys, spans[0], transposed=True)
            value_rows.pack(k, packed_values, shown, width, spans[1], transposed=False)
            for start in k.range(first, end, BLOCK_ROWS):
                row, count = sequence * queries + start, k.least(end - start, BLOCK_ROWS)
                seen = k.least(start + count, shown) if layer.causal else shown
                matrix(layer.query, row, head * depth).stage(k, staged, count, depth)
                for key in k.range(0, seen, gemm.block):
                    right = Columns(
                        packed_keys + key * depth, depth, whole_panels(gemm, keys, Lanes.of(k, gemm.block))
                    )
                    gemm.multiply(Rows(staged, depth, count), right, scores + key, pitch)
                for query in k.range(0, count):
                    total = self._softmax(k, scores + query * pitch, seen, [sequence, head, start + query])
                    (sums + query).store(total)
                for column, lanes in blocks(k, width, gemm.block):
                    panel = panel_width(gemm, width)
                    for part in k.range(0, whole_panels(gemm, width, lanes) * k.isa.lanes, panel):
                        values = packed_values + (column + part) * shown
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

    def _keys_shown(self, k: KernelWriter, mask: Expression, sequence: Int, head: Int) -> Int:
        """Up to the last that the mask does not hide. If it hides all, they all count."""
        keys, shape = k.size(self.keys), (self.sequences, self.layer.heads, self.queries, self.keys)
        row = (sequence * self.layer.heads + head) * k.size(self.queries)
        last = Variable(k.value(-1, I32))
        for key, lanes in blocks(k, keys, SUM_LANES):
            value = evaluate(mask, Site(k, shape, lanes, row, Ramp(key), [sequence, head, 0]))
            places = k.where(value <= _HIDDEN, -1, lanes.expanded(Ramp(key)).to(I32))
            last.value = k.intrinsic("smax", last.value, k.reduce("smax", lanes.masked(places, -1)))
        return k.where(last.value < 0, keys, last.value.to(I64) + 1)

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
