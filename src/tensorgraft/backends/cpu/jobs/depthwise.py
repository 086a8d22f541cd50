"""Depthwise convolution, with a channel in each lane.

Input lines are staged with their padding in a ring in scratch. With integers, each staged word holds a few
neighbouring pixels of one channel, so that one dot product instruction covers as many taps. Neighbouring
outputs read the same words, each with the weights shifted to its own phase.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.gemm import BLOCK_VECTORS, Gemm
from tensorgraft.backends.cpu.jobs.job import Job, Tiling, slack
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.shuffles import for_interleaving, interleaved, padded
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Ramp, Span, blocks, either, power_of_two, segments, within
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir.layer import Conv
from tensorgraft.runtime.cpu.builder import Int, Pointer, Value, Variable
from tensorgraft.shapes.dim import ceil_divide, is_free, usual

_RING_BYTES = 20 << 10  # within L1
_MOST_UNROLLED = 8  # dot products along a line of the window
_MOST_UNROLLED_LINES = 3
_TILE = 8  # pixels, which is a multiple of any count of phases
_WORD_CYCLES = 2.5  # to stage a vector of words, in dot products


class Depthwise(Job):
    """Its rows are lines of the output, and its columns blocks of channels."""

    def __init__(self, storage: Storage, conv: Conv) -> None:
        super().__init__(storage, conv)
        self.conv, self.window, self.source = conv, conv.window, storage.tensors[conv.input]
        self.gemm = Gemm(self.isa, integer=self.source.encoding is not None)
        window, width = conv.window, self.output.image[2]
        self.packed = self.gemm.depth if window.dilation[1] == 1 else 1  # pixels in a word
        # Pixels from one staged word to the next.
        self.gap = min((gap for gap in (1, 2, 4) if gap <= self.packed), key=self._cost)
        self.phases = self._phases(self.gap)
        self.dots = self._dots(max(self.phases))
        self._words_a_dot = self.packed * window.dilation[1] // self.gap
        self.reach = window.extent(0)
        self.ring = power_of_two(self.reach)
        self.tile = _TILE if is_free(width) else min(_TILE, usual(width))
        fitting = _RING_BYTES // (4 * self.gemm.block * self.ring) * self.gap // window.stride[1]
        halo = window.extent(1) - 1  # which each strip stages again
        self.strip = (
            max(fitting // self.tile, ceil_divide(min(4 * halo, usual(width)), self.tile), 2) * self.tile
        )
        self.tactic = f"{self.packed} taps a word"

    def _phases(self, gap: int) -> list[int]:
        """Where in its first word the window starts, for each output pixel until that repeats."""
        stride = self.window.stride[1]
        return [pixel * stride % gap for pixel in range(gap // math.gcd(gap, stride))]

    def _dots(self, phase: int) -> int:
        return ceil_divide(phase + self.window.size[1], self.packed)

    def _cost(self, gap: int) -> float:
        """For a vector of the output, in dot products."""
        dots = np.mean([self._dots(phase) for phase in self._phases(gap)])
        return float(self.window.size[0] * dots + _WORD_CYCLES * math.prod(self.window.stride) / gap)

    @property
    def tiling(self) -> Tiling:
        images, height, width, channels = self.output.image
        each = int(self._cost(self.gap) * self.gemm.dot_cycles + instructions(self.conv.epilogue) / 3)
        whole = self.gemm.vectors(self.output.features)
        vectors = min(whole, BLOCK_VECTORS)
        return Tiling(
            rows=images * height,
            columns=ceil_divide(channels, self.gemm.block),
            cell_cycles=width * (vectors * each),
            column_slack=slack(whole, vectors),
        )

    @cached_property
    def _packed(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The weights by vector, line, phase and word; and what accumulators start from."""
        weight, depth, lanes = self.conv.weight[..., 0], self.gemm.depth, self.isa.lanes
        channels, height, width = weight.shape
        shape = channels + -channels % lanes, height, len(self.phases), self.dots
        taps = np.zeros((*shape[:-1], self.dots * self.packed), self.gemm.factor)
        for number, phase in enumerate(self.phases):
            taps[:channels, :, number, phase : phase + width] = weight
        words = np.zeros((*shape, depth), self.gemm.factor)
        words[..., : self.packed] = taps.reshape(*shape, -1)
        initial = np.zeros(len(words), self.gemm.total)
        if encoding := self.source.encoding:
            initial[:channels] = -weight.sum((1, 2), dtype=np.int32) * (encoding.zero + self.gemm.shift)
        return words.view(self.gemm.total).reshape(-1, lanes, math.prod(shape[1:])).mT.copy(), initial

    def _words(self, pixels: Int) -> Int:
        """How many are staged in a line, for so many output pixels."""
        return (pixels - 1) * self.window.stride[1] // self.gap + (self.dots - 1) * self._words_a_dot + 1

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        block, window, epilogue = self.gemm.block, self.window, Epilogue(k, self.conv)
        _, height, width, _ = k.sizes(self.output.image)
        line_size = self._words(self.strip) * block
        assert isinstance(line_size, int)
        ring = k.scratch(self.ring * line_size, self.gemm.total)
        results = k.scratch(self.strip * block, self.gemm.total)
        for image, (first, end) in segments(k, rows, height):
            for left in k.range(0, width, self.strip):
                count = k.least(self.strip, width - left)
                for channel, lanes in blocks(k, self.output.features, block, columns):
                    staged = Variable(k.value(first * window.stride[0]))  # lines count from the padding's top
                    for y in k.range(first, end):
                        top = y * window.stride[0]
                        for line in k.range(k.most(staged.value, top), top + self.reach):
                            target = ring + line % self.ring * line_size
                            self._stage(
                                k, target, image, line - window.before[0], left, count, channel, lanes
                            )
                        staged.value = k.value(top + self.reach)
                        row = (image * height + y) * width + left
                        for offset, own in blocks(k, lanes.count, self.isa.lanes):
                            start = channel + offset
                            for x, totals in self._tiles(k, ring + offset, line_size, top, count, start):
                                if self._finishes_in_registers:
                                    self._finish(epilogue, totals, row + x, count - x, start, own)
                                    continue
                                for pixel, total in enumerate(totals):
                                    (results + (x * block + offset) + pixel * block).store(total)
                        if not self._finishes_in_registers:
                            epilogue.store_rows(results, block, row, count, channel, lanes)

    @cached_property
    def _finishes_in_registers(self) -> bool:
        """That takes one vector at a time, and with AVX2 a block from scratch is faster."""
        return self.isa.lanes == 16

    def _stage(
        self,
        k: KernelWriter,
        target: Pointer,
        image: Int,
        y: Int,
        left: Int,
        count: Int,
        channel: Int,
        lanes: Lanes,
    ) -> None:
        channels = lanes.count
        assert isinstance(channels, int)
        _, height, width, _ = k.sizes(self.source.image)
        gemm, pitch, size = self.gemm, k.pitch(self.conv.input), self.isa.lanes * self.packed
        source = k.tensor(self.conv.input) + ((image * height + y) * width * pitch + channel)
        padding, limit = k.constant(self._zero) + channel, k.where(within(k, y, height), width, 0)

        def registers(x: Int) -> list[Value]:
            pixel = either(within(k, x, limit), source + x * pitch, padding)
            parts = [
                padded((pixel + at).load(min(size, channels - at)), size) for at in range(0, channels, size)
            ]
            parts = [part ^ gemm.shift for part in parts] if gemm.shift else parts
            if self.packed == 1:
                return [part.to(gemm.total) for part in parts]
            return [for_interleaving(part.to(gemm.factor)) for part in parts]

        start, shared = left * self.window.stride[1] - self.window.before[1], self.packed - self.gap
        carried = [list(map(Variable, registers(start + pixel))) for pixel in range(shared)]
        for number in k.range(0, self._words(count)):
            pixels = [[part.value for part in pixel] for pixel in carried]
            pixels += (registers(start + number * self.gap + pixel) for pixel in range(shared, self.packed))
            words = [word for parts in zip(*pixels, strict=True) for word in interleaved(parts)]
            for vector, word in enumerate(words[: gemm.vectors(channels)]):
                (target + number * gemm.block + vector * self.isa.lanes).store(word.bits(gemm.total))
            for variables, parts in zip(carried, pixels[self.gap :], strict=True):
                for variable, part in zip(variables, parts, strict=True):
                    variable.value = part

    @cached_property
    def _zero(self) -> NDArray[Any]:
        return stored_zero(self.source)

    def _tiles(
        self, k: KernelWriter, ring: Pointer, line_size: int, top: Int, count: Int, channel: Int
    ) -> Iterator[tuple[Int, list[Value]]]:
        """A loop along one line of a strip, which yields each tile's place and its sums of one vector."""
        window, width, lines = self.window, self.isa.lanes, self.window.size[0]
        weights, initial = map(k.constant, self._packed)
        start, per_line = (initial + channel).load(width), len(self.phases) * self.dots
        # With smaller or fewer registers, LLVM would spill.
        unrolled = lines <= _MOST_UNROLLED_LINES and self.gemm.depth == 4 and width == 16
        for x in k.range(0, count, self.tile):
            totals = [Variable(start) for _ in range(self.tile)]
            corner = (ring + x * window.stride[1] // self.gap * self.gemm.block).pinned()
            for tap in range(lines) if unrolled else k.range(0, lines):
                line = corner + (top + tap * window.dilation[0]) % self.ring * line_size
                own = weights + (channel * lines + tap * width) * per_line
                self._accumulate(totals, line.pinned(), own.pinned())
            yield x, [total.value for total in totals]

    def _finish(
        self, epilogue: Epilogue, totals: list[Value], row: Int, count: Int, channel: Int, lanes: Lanes
    ) -> None:
        k, width = epilogue.k, self.output.image[2]
        certain = 1 if is_free(width) else usual(width) % self.tile or self.tile  # pixels in any tile
        for pixel, total in enumerate(totals):
            with k.if_(k.value(count) > pixel) if pixel >= certain else nullcontext():
                site = Site(k, self.output.shape, lanes, row + pixel, Ramp(channel), in_row_loop=True)
                epilogue.store(site, padded(total, lanes.width))

    def _accumulate(self, totals: list[Variable], line: Pointer, weights: Pointer) -> None:
        """One line of the window, for a tile of pixels."""
        window, width = self.window, self.isa.lanes
        for number in range(self.dots) if self.dots <= _MOST_UNROLLED else line.f.range(0, self.dots):
            for pixel, total in enumerate(totals):
                phase = pixel % len(self.phases)
                if isinstance(number, int) and number >= self._dots(self.phases[phase]):
                    continue
                word = (pixel * window.stride[1]) // self.gap + number * self._words_a_dot
                total.value = self.gemm.dot(
                    total.value,
                    (line + word * self.gemm.block).load(width),
                    (weights + (phase * self.dots + number) * width).load(width),
                )
