"""Depthwise convolution, with a channel in each lane.

Input lines are staged with their padding in a ring in scratch. With integers, each staged word holds a few
neighbouring pixels of one channel, so that one dot product instruction covers as many taps.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.gemm import Gemm
from tensorgraft.backends.cpu.jobs.job import Job, Tiling
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Span, blocks, either, power_of_two, segments, within
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir.layer import Conv
from tensorgraft.runtime.cpu.builder import F32, I32, Int, Pointer, Variable
from tensorgraft.shapes.dim import ceil_divide, is_free, usual

_RING_BYTES = 20 << 10  # within L1
_MOST_UNROLLED = 8  # dot products along a line of the window


class Depthwise(Job):
    """Its rows are lines of the output, and its columns blocks of channels."""

    def __init__(self, storage: Storage, conv: Conv) -> None:
        super().__init__(storage, conv)
        self.conv, self.window, self.source = conv, conv.window, storage.tensors[conv.input]
        self.gemm = Gemm(self.isa, integer=self.source.encoding is not None)
        window, width = conv.window, self.output.image[2]
        self.packed = self.gemm.depth if window.dilation[1] == 1 else 1  # pixels in a word
        self.dots = ceil_divide(window.size[1], self.packed)
        self.gap = math.gcd(window.stride[1], self.packed)  # pixels from one staged word to the next
        self.reach = window.extent(0)
        self.ring = power_of_two(self.reach)
        self.tile = 8 if is_free(width) else min(range(8, 5, -1), key=lambda count: -width % count)  # pixels
        fitting = _RING_BYTES // (4 * self.gemm.block * self.ring) * self.gap // window.stride[1]
        halo = window.extent(1) - 1  # which each strip stages again
        self.strip = (
            max(fitting // self.tile, ceil_divide(min(4 * halo, usual(width)), self.tile), 2) * self.tile
        )
        self.tactic = f"{self.packed} taps a word"

    @property
    def tiling(self) -> Tiling:
        images, height, width, channels = self.output.image
        staging = 2 * math.prod(self.window.stride)
        each = self.window.size[0] * self.dots // 2 + staging + instructions(self.conv.epilogue) // 3
        vectors = min(self.gemm.vectors(self.output.features), 4)
        return Tiling(
            rows=images * height,
            columns=ceil_divide(channels, self.gemm.block),
            column_cycles=width * (vectors * staging * (self.reach - 1)),
            cell_cycles=width * (vectors * each),
        )

    @cached_property
    def _packed(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The weights by vector, line and word; and what accumulators start from."""
        weight, depth, lanes = self.conv.weight[..., 0], self.gemm.depth, self.isa.lanes
        channels, height, width = weight.shape
        padded = np.pad(weight, ((0, -channels % lanes), (0, 0), (0, -width % self.packed)))
        words = np.zeros((len(padded), height, self.dots, depth), self.gemm.factor)
        words[..., depth - self.packed :] = padded.reshape(*words.shape[:3], -1)
        initial = np.zeros(len(padded), self.gemm.total)
        if encoding := self.source.encoding:
            initial[:channels] = -weight.sum((1, 2), dtype=np.int32) * (encoding.zero + self.gemm.shift)
        return words.view(self.gemm.total).reshape(-1, lanes, height * self.dots).mT.copy(), initial

    def _words(self, pixels: Int) -> Int:
        """How many are staged in a line, for so many output pixels."""
        last = (pixels - 1) * self.window.stride[1] + (self.dots - 1) * self.packed * self.window.dilation[1]
        return last // self.gap + 1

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
                        self._correlate(k, ring, line_size, top, count, channel, lanes, results)
                        epilogue.store_rows(
                            results, block, (image * height + y) * width + left, count, channel, lanes
                        )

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
        _, height, width, _ = k.sizes(self.source.image)
        pitch, bits = k.pitch(self.conv.input), 32 // self.gemm.depth
        source = k.tensor(self.conv.input) + ((image * height + y) * width * pitch + channel)
        padding, limit = k.constant(self._zero) + channel, k.where(within(k, y, height), width, 0)
        word = Variable(k.value(0, self.gemm.total).splat(lanes.width))

        def take(x: Int) -> None:
            """The newest pixel is in the top bits."""
            stored = lanes.load(either(within(k, x, limit), source + x * pitch, padding))
            if not self.gemm.integer:
                word.value = stored.to(F32)
                return
            newest = (stored ^ self.gemm.shift if self.gemm.shift else stored).to(I32) << 32 - bits
            word.value = newest | word.value >> bits if self.packed > 1 else newest

        start = left * self.window.stride[1] - self.window.before[1]
        for pixel in range(self.packed - self.gap):
            take(start + pixel)
        for number in k.range(0, self._words(count)):
            for pixel in range(self.packed - self.gap, self.packed):
                take(start + number * self.gap + pixel)
            (target + number * self.gemm.block).store(word.value)

    @cached_property
    def _zero(self) -> NDArray[Any]:
        return stored_zero(self.source)

    def _correlate(
        self,
        k: KernelWriter,
        ring: Pointer,
        line_size: int,
        top: Int,
        count: Int,
        channel: Int,
        lanes: Lanes,
        results: Pointer,
    ) -> None:
        assert isinstance(lanes.count, int)
        window, block, width = self.window, self.gemm.block, self.isa.lanes
        weights, initial = map(k.constant, self._packed)
        per_pixel = window.stride[1] // self.gap * block
        per_dot = self.packed * window.dilation[1] // self.gap * block
        for offset in k.range(0, self.gemm.vectors(lanes.count) * width, width):
            start = (initial + (channel + offset)).load(width)
            column = weights + (channel + offset) * (window.size[0] * self.dots)
            for x in k.range(0, count, self.tile):
                totals = [Variable(start) for _ in range(self.tile)]
                corner = (ring + (x * per_pixel + offset)).pinned()
                for tap in k.range(0, window.size[0]):
                    line = (corner + (top + tap * window.dilation[0]) % self.ring * line_size).pinned()
                    own = column + tap * (width * self.dots)
                    for number in range(self.dots) if self.dots <= _MOST_UNROLLED else k.range(0, self.dots):
                        weight = (own + number * width).load(width)
                        for pixel, total in enumerate(totals):
                            words = (line + (pixel * per_pixel + number * per_dot)).load(width)
                            total.value = self.gemm.dot(total.value, words, weight)
                for pixel, total in enumerate(totals):
                    (results + (x * block + offset) + pixel * block).store(total.value)
