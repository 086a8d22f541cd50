"""Convolution as a GEMM. A block of output pixels is staged as im2col rows, and meets every packed weight."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cpu import saturation
from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.gemm import ExtraSteps, Gemm
from tensorgraft.backends.cpu.jobs.job import BYTES_A_CYCLE, L2_BYTES, Job, Tiling
from tensorgraft.backends.cpu.kernel import CACHE_LINE, KernelWriter
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Ramp, Span, blocks, segments
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir import phases
from tensorgraft.ir.layer import Conv, Window
from tensorgraft.runtime.cpu.builder import Int, Pointer, Value
from tensorgraft.shapes.dim import Dim, ceil_divide, product

_FEW_ROWS, _MANY_ROWS = 48, 144  # in a block. Each is a multiple of every tile's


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
        self.gemm = Gemm(self.isa, integer, split=self.split is not None)
        self.steps = ceil_divide(self.window.taps * self.inputs, self.gemm.depth)
        self.blocks = ceil_divide(self.outputs, self.gemm.block)
        self.pitch = staging_pitch(self.steps)
        self.weight_bytes = self.weight.size * (1 if self.gemm.integer else 4)
        self.streams_weights = self.weight_bytes > L2_BYTES // 2
        fitting = max(L2_BYTES // (4 * self.pitch) // 24 * 24, 24)
        self.block_rows = min(fitting, _MANY_ROWS if self.streams_weights else _FEW_ROWS)
        self.tactic = f"im2col {self.block_rows}x{self.gemm.block}, {self.gemm.factor}"

    @property
    def tiling(self) -> Tiling:
        granule, columns = (
            self.gemm.tile_rows(self.gemm.vectors(self.outputs)),
            self.conv.groups * self.blocks,
        )
        vectors = granule * len(self.weight) * self.gemm.vectors(self.outputs) / self.blocks
        staging = granule * (self.window.taps + self.steps // 4)
        cell = int(vectors * (self.steps * self.gemm.dot_cycles + instructions(self.conv.epilogue) / 3))
        grouped = self.conv.groups > 1
        return Tiling(
            rows=product(self.cells),
            columns=columns,
            granule=granule,
            row_cycles=0 if grouped else staging,
            column_cycles=self.weight_bytes // columns // BYTES_A_CYCLE,
            cell_cycles=cell + grouped * staging // self.blocks,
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

    @cached_property
    def _masks(self) -> NDArray[np.int8]:
        """For each group and input, the bits to flip: the sign's makes it unsigned, the others' complements it."""
        assert self.split
        return np.where(self.split.complemented, 127, -128).astype(np.int8)

    def _extra(self, k: KernelWriter, column: Int) -> ExtraSteps | None:
        if not self.split:
            return None
        starts, words, weights = map(k.constant, (self.split.starts, self.split.words, self.split.extra))
        return ExtraSteps(starts + column // self.isa.lanes, words, weights)

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        gemm, (packed, initial), epilogue = self.gemm, self._packed, Epilogue(k, self.conv)
        staged = k.scratch(self.block_rows * self.pitch * gemm.depth, gemm.factor)
        results = k.scratch(self.block_rows * gemm.block, gemm.total)
        padded = gemm.vectors(self.outputs) * self.isa.lanes
        size = even_blocks(k, rows, self.block_rows, self.tiling.granule)
        for first in k.range(*rows, size):
            count = k.least(size, rows[1] - first)
            for group, own in segments(k, columns, self.blocks) if self.conv.groups > 1 else [(0, columns)]:
                self._stage(k, staged, first, count, group)
                for phase in k.range(0, len(self.weight)):
                    for column, lanes in blocks(k, self.outputs, gemm.block, own):
                        assert isinstance(lanes.count, int)
                        start = (phase * self.conv.groups + group) * padded + column
                        gemm.multiply(
                            staged, self.pitch, count, k.constant(packed) + start * (self.steps * gemm.depth),
                            self.steps, gemm.vectors(lanes.count), results,
                            initial=None if initial is None else k.constant(initial) + start,
                            prefetch=self.streams_weights, extra=self._extra(k, start),
                        )  # fmt: skip
                        channel = group * self.outputs + column
                        if self.conv.window.transposed:
                            self._spread(epilogue, results, (first, first + count), phase, channel, lanes)
                        else:
                            epilogue.store_rows(results, gemm.block, first, count, channel, lanes)

    def _stage(self, k: KernelWriter, staged: Pointer, first: Int, count: Int, group: Int) -> None:
        window, inputs, pitch = self.window, self.inputs, k.pitch(self.conv.input)
        source, row_size = k.tensor(self.conv.input) + group * inputs, self.pitch * self.gemm.depth
        if window == Window.of(window.size) and window.taps == 1 and self.cells == self.image:
            for row in k.range(0, count):
                self._copy(k, source + (first + row) * pitch, staged + row * row_size, group, 0, inputs)
            return
        padding = k.constant(stored_zero(self.source)) + group * inputs
        sizes, width = k.sizes(self.image[1:]), k.size(self.cells[-1])
        # Taps side by side are one run of memory, which matters where there are few channels.
        runs = window.dilation[-1] == 1 and self.storage.pitch(self.conv.input) == inputs and inputs < 32
        for line, pixels in segments(k, (first, first + count), width):
            image, *places = unravelled(k, line, self.cells[:-1])
            for number in k.range(0, window.taps // window.size[-1]):
                row, inside = image, k.value(True, np.dtype(bool))
                for axis, tap in enumerate(unravelled(k, number, window.size[:-1])):
                    place = (
                        places[axis] * window.stride[axis] + tap * window.dilation[axis] - window.before[axis]
                    )
                    row, inside = row * sizes[axis] + place, inside & within(k, place, sizes[axis])
                for x in k.range(*pixels):
                    left = x * window.stride[-1] - window.before[-1]
                    pixel = source + (row * sizes[-1] + left) * pitch
                    target, start = (
                        staged + (line * width + x - first) * row_size,
                        number * (window.size[-1] * inputs),
                    )
                    whole = runs and inside & (left >= 0) & (left + window.size[-1] <= sizes[-1])
                    for at_once in k.branches(whole):
                        if at_once:
                            self._copy(k, pixel, target, group, start, window.size[-1] * inputs)
                            continue
                        for tap in k.range(0, window.size[-1]):
                            offset = tap * window.dilation[-1]
                            valid = inside & within(k, left + offset, sizes[-1])
                            self._copy(
                                k,
                                either(valid, pixel + offset * pitch, padding),
                                target,
                                group,
                                start + tap * inputs,
                                inputs,
                            )

    def _copy(
        self, k: KernelWriter, source: Pointer, row: Pointer, group: Int, place: Int, count: int
    ) -> None:
        """Into a staged row. The last vector overlaps the one before, so that nothing past the end is touched."""
        gemm = self.gemm
        width = min(1 << count.bit_length() - 1, 2 * self.isa.lanes * gemm.depth)
        whole = count // width * width
        starts = range(0, whole, width) if whole <= 4 * width else k.range(0, whole, width)
        for start in itertools.chain(starts, [count - width] if whole < count else []):
            values = (source + start).load(width)
            if self.split:
                values ^= (k.constant(self._masks) + (group * self._masks.shape[1] + place + start)).load(
                    width
                )
            else:
                values = values ^ gemm.shift if gemm.shift else values.to(gemm.factor)
            (row + (place + start)).store(values)

    def _spread(
        self, epilogue: Epilogue, results: Pointer, cells: Span, phase: Int, channel: Int, lanes: Lanes
    ) -> None:
        """Finish one phase of a transposed convolution: a pixel of each cell."""
        k, spread = epilogue.k, self.conv.window.spread
        offsets = [
            own - shift for own, shift in zip(unravelled(k, phase, spread), self.phases.shift, strict=True)
        ]
        sizes, width = k.sizes(self.pixels[1:]), k.size(self.cells[-1])
        for line, pixels in segments(k, cells, width):
            image, *places = unravelled(k, line, self.cells[:-1])
            for x in k.range(*pixels):
                row, inside = image, k.value(True, np.dtype(bool))
                for cell, gap, offset, size in zip((*places, x), spread, offsets, sizes, strict=True):
                    row, inside = (
                        row * size + cell * gap + offset,
                        inside & within(k, cell * gap + offset, size),
                    )
                with k.if_(inside):
                    result = (results + (line * width + x - cells[0]) * self.gemm.block).load(lanes.width)
                    epilogue.store(
                        Site(k, self.output.shape, lanes, row, Ramp(channel), in_row_loop=True), result
                    )


def staging_pitch(words: int) -> int:
    """An odd number of cache lines, so that the rows of a tile fall into different sets of L1."""
    line = CACHE_LINE // 4
    return words if words < 2 * line else (ceil_divide(words, line) | 1) * line


def even_blocks(k: KernelWriter, rows: Span, most: int, granule: int) -> Int:
    """The size of as few blocks as will do, all about equal."""
    total = k.most(rows[1] - rows[0], 1)
    count = (total + most - 1) // most
    return k.least(round_up((total + count - 1) // count, granule), most)  # type: ignore[type-var]


def unravelled(k: KernelWriter, index: Int, shape: Sequence[Dim]) -> list[Int]:
    places = []
    for size in reversed(k.sizes(shape[1:])):
        places.append(index % size)
        index = index // size
    return [index, *reversed(places)]


def within(k: KernelWriter, place: Int, size: Int) -> Value:
    return k.binary("icmp ult", place, size, np.dtype(bool))


def either(condition: Value, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer(yes.f, yes.f.name(f"select {condition}, {yes}, {no}"), yes.dtype)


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
