"""Convolution as a GEMM. A block of output pixels is staged as im2col rows, and meets every packed weight."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cpu import saturation
from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.gemm import BLOCK_VECTORS, Columns, ExtraSteps, Gemm, Rows
from tensorgraft.backends.cpu.jobs.im2col import Im2col
from tensorgraft.backends.cpu.jobs.job import (
    L2_BYTES,
    PREFETCHED_BYTES_A_CYCLE,
    SHARED_BYTES_A_CYCLE,
    Job,
    Tiling,
    slack,
)
from tensorgraft.backends.cpu.kernel import CACHE_LINE, KernelWriter
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Span, blocks, segments, unravelled, within
from tensorgraft.ir import phases
from tensorgraft.ir.layer import Conv
from tensorgraft.runtime.cpu.builder import BF16, BOOL, Int, Pointer
from tensorgraft.shapes.dim import Dims, ceil_divide, product, usual

_FEW_ROWS, _MANY_ROWS = 48, 144  # in a block. Each is a multiple of every tile's
_FEW_STEPS, _FEW_INSTRUCTIONS = 128, 40


class Convolution(Job):
    """Its rows are output pixels, or the cells of a transposed one. Its columns are each group's blocks."""

    def __init__(self, storage: Storage, conv: Conv) -> None:
        super().__init__(storage, conv)
        self.source = storage.tensors[conv.input]
        self.conv = conv = _with_groups_merged(conv, self.isa.lanes)
        self.image, self.pixels = conv.window.over(self.source)[:-1], conv.window.over(self.output)[:-1]
        self.window, self.weight, self.cells = conv.window, conv.weight[None], self.pixels
        if conv.window.transposed:
            self.phases = phases.split(conv)
            self.window, self.weight = self.phases.window, self.phases.weight
            axes = zip(self.pixels[1:], self.phases.shift, conv.window.spread, strict=True)
            self.cells = self.pixels[0], *(ceil_divide(size + shift, gap) for size, shift, gap in axes)
        self.inputs, self.outputs = conv.weight.shape[-1], len(conv.weight) // conv.groups  # of a group
        self.matrices = self.weight.reshape(len(self.weight), conv.groups, self.outputs, -1)
        integer = self.source.encoding is not None
        self.split = saturation.split(self.matrices, self.isa.lanes) if integer and self.isa.pairs else None
        # An odd depth would leave half a word of scratch as it was, and NaN times zero is NaN.
        paired = self.source.dtype == self.weight.dtype == BF16 and self.matrices.shape[-1] % 2 == 0
        self.gemm = Gemm(self.isa, integer, bool(self.split), bfloat16=paired and bool(self.isa.dot_bf16))
        self.steps = ceil_divide(self.window.taps * self.inputs, self.gemm.depth)
        self.blocks = ceil_divide(self.outputs, self.gemm.block)
        self.pitch = staging_pitch(round_up(self.steps, saturation.RUN // 4) if self.split else self.steps)
        self.weight_bytes = self.weight.size * self.gemm.weight.itemsize
        self.streams_weights = self.weight_bytes > L2_BYTES // 2
        granule = self.gemm.tile_rows(self.gemm.vectors(self.outputs))
        fitting = max(L2_BYTES // (4 * self.pitch) // granule * granule, 24)
        self.block_rows = min(fitting, _MANY_ROWS if self.streams_weights else _FEW_ROWS)
        self.tactic = f"im2col {self.block_rows}x{self.gemm.block}, {self.gemm.factor}"

    @property
    def tiling(self) -> Tiling:
        granule = self.gemm.tile_rows(self.gemm.vectors(self.outputs))
        columns = self.conv.groups * self.blocks
        whole = self.gemm.vectors(self.outputs)
        vectors = granule * len(self.weight) * min(whole, BLOCK_VECTORS)
        fetched = self.inputs * self.source.dtype.itemsize // SHARED_BYTES_A_CYCLE
        staging = granule * (self.window.taps + self.steps // 4 + fetched)
        cell = int(vectors * (self.steps * self.gemm.dot_cycles + instructions(self.conv.epilogue) / 3))
        grouped, weights = self.conv.groups > 1, self.weight_bytes * min(whole, BLOCK_VECTORS) // whole
        return Tiling(
            rows=product(self.cells),
            columns=columns,
            granule=granule,
            row_cycles=0 if grouped else staging,
            column_cycles=weights // self.conv.groups // PREFETCHED_BYTES_A_CYCLE,
            cell_cycles=cell + grouped * staging // self.blocks,
            column_slack=0 if grouped or columns == 1 else slack(whole, BLOCK_VECTORS),
        )

    @cached_property
    def _packed(self) -> tuple[NDArray[Any], NDArray[np.int32] | None]:
        """By phase and group: the weights, and what accumulators start from to cancel the zero points."""
        packed = self.gemm.pack(self.split.weights if self.split else self.matrices)
        if self.source.encoding is None:
            return packed, None
        zero = np.tile(self.source.encoding.zero.reshape(self.conv.groups, self.inputs), self.window.taps)
        zero = zero + (np.where(self.split.complemented, -127, 128) if self.split else self.gemm.shift)
        initial = -np.einsum("pgoi,gi->pgo", self.matrices, zero.astype(np.int32))
        return packed, np.pad(initial, ((0, 0), (0, 0), (0, -self.outputs % self.isa.lanes)))

    def _im2col(self, k: KernelWriter) -> Im2col:
        row_size = self.pitch * self.gemm.depth
        return Im2col(
            k, self.gemm, self.conv.input, self.window, self.image, self.cells, self.inputs, row_size
        )

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        gemm, epilogue = self.gemm, Epilogue(k, self.conv)
        staged = k.scratch(self.block_rows * self.pitch * gemm.depth, gemm.factor)
        results = k.scratch(self.block_rows * gemm.block, gemm.total)
        size = even_blocks(k, rows, self.block_rows, self.tiling.granule)
        for first in k.range(*rows, size):
            count = k.least(size, rows[1] - first)
            left = Rows(staged, self.pitch, count)
            for group, own in segments(k, columns, self.blocks) if self.conv.groups > 1 else [(0, columns)]:
                self._im2col(k).stage(staged, (first, first + count), group)
                if self.split:
                    self.split.shuffle(k, left, group)
                for phase in k.range(0, len(self.weight)):
                    for column, lanes in blocks(k, self.outputs, gemm.block, own):
                        right = self._columns(k, phase * self.conv.groups + group, column, lanes)
                        channel = group * self.outputs + column
                        if self._finishes_in_registers:
                            for row, totals in gemm.tiles(left, right):
                                epilogue.store_tile(totals, first + row, count, channel, lanes)
                            continue
                        gemm.multiply(left, right, results)
                        if self.conv.window.transposed:
                            self._spread(epilogue, results, (first, first + count), phase, channel, lanes)
                        else:
                            epilogue.store_rows(results, gemm.block, first, count, channel, lanes)

    @cached_property
    def _finishes_in_registers(self) -> bool:
        """That unrolls the epilogue over a tile, which pays if the tile is wide and its products are few."""
        short = self.steps <= _FEW_STEPS and instructions(self.conv.epilogue) <= _FEW_INSTRUCTIONS
        wide = self.gemm.panel == self.gemm.block and 4 * self.outputs > self.isa.lanes
        return short and wide and not self.conv.window.transposed

    def _columns(self, k: KernelWriter, matrix: Int, column: Int, lanes: Lanes) -> Columns:
        assert isinstance(lanes.count, int)
        gemm, (packed, initial), extra = self.gemm, self._packed, None
        start = matrix * (gemm.vectors(self.outputs) * self.isa.lanes) + column
        if self.split:
            starts, words, weights = (
                k.constant(x) for x in (self.split.starts, self.split.words, self.split.extra)
            )
            extra = ExtraSteps(starts + start // self.isa.lanes, words, weights)
        return Columns(
            k.constant(packed) + start * (self.steps * gemm.depth),
            self.steps,
            gemm.vectors(lanes.count),
            initial=None if initial is None else k.constant(initial) + start,
            prefetch_rows=self.streams_weights * usual_rows(self.cells, self.block_rows),
            extra=extra,
        )

    def _spread(
        self, epilogue: Epilogue, results: Pointer, cells: Span, phase: Int, channel: Int, lanes: Lanes
    ) -> None:
        """Finish one phase of a transposed convolution: a pixel of each cell, where the output has one."""
        k, (*gaps, gap), block = epilogue.k, self.conv.window.spread, self.gemm.block
        owns = unravelled(phase, self.conv.window.spread)
        *offsets, offset = (own - shift for own, shift in zip(owns, self.phases.shift, strict=True))
        (*sizes, size), width = k.sizes(self.pixels[1:]), k.size(self.cells[-1])
        for line, (first, end) in segments(k, cells, width):
            row, *places = unravelled(line, k.sizes(self.cells[:-1]))
            inside = k.value(True, BOOL)
            for cell, spread, shift, length in zip(places, gaps, offsets, sizes, strict=True):
                place = cell * spread + shift
                row, inside = row * length + place, inside & within(k, place, length)
            start = k.most(first, k.where(k.value(offset) < 0, 1, 0))
            count = k.least(end, k.most(size - offset + gap - 1, 0) // gap) - start
            with k.if_(inside & (count > 0)):
                own = results + (line * width + start - cells[0]) * block
                epilogue.store_rows(
                    own, block, row * size + start * gap + offset, count, channel, lanes, step=gap
                )


def staging_pitch(words: int) -> int:
    """An odd number of cache lines, so that the rows of a tile fall into different sets of L1."""
    line = CACHE_LINE // 4
    return words if words < 2 * line else (ceil_divide(words, line) | 1) * line


def usual_rows(sizes: Dims, most: int) -> int:
    """In a block, if two threads share one sample."""
    return max(min(usual(product(sizes[1:] or sizes)) // 2, most), 1)


def even_blocks(k: KernelWriter, rows: Span, most: int, granule: int) -> Int:
    """The size of as few blocks as will do, all about equal."""
    total = k.most(rows[1] - rows[0], 1)
    count = (total + most - 1) // most
    return k.least(((total + count - 1) // count + granule - 1) // granule * granule, most)


def _with_groups_merged(conv: Conv, lanes: int) -> Conv:
    """Narrow groups become block-diagonal ones that fill a vector."""
    outputs = len(conv.weight) // conv.groups
    merged = max(count for count in range(1, max(lanes // outputs, 1) + 1) if conv.groups % count == 0)
    if merged == 1:
        return conv
    _, height, width, inputs = conv.weight.shape
    groups = conv.weight.reshape(-1, merged, outputs, height, width, inputs)
    weight = np.zeros((*groups.shape[:-1], merged, inputs), conv.weight.dtype)
    for member in range(merged):
        weight[:, member, :, :, :, member] = groups[:, member]
    return replace(
        conv, weight=weight.reshape(-1, height, width, merged * inputs), groups=conv.groups // merged
    )
