"""Staging the left-hand rows of a convolution's GEMM: for each output pixel, its window with the padding."""

import itertools
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tensorgraft.backends.cpu.gemm import Gemm
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.vectors import Span, either, segments, unravelled, within
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir.layer import Window
from tensorgraft.runtime.cpu.builder import BOOL, Int, Pointer, Value
from tensorgraft.shapes.dim import Dims

_FEW_CHANNELS = 32


@dataclass(frozen=True)
class Im2col:
    k: KernelWriter
    gemm: Gemm
    name: str  # of the input
    window: Window
    image: Dims  # the input's sizes, and then the output's, without their channels
    pixels: Dims
    inputs: int  # channels in a group
    row_size: int  # elements from one staged row to the next
    masks: NDArray[Any] | None  # for each group and element of a row, the bits to flip

    def stage(self, staged: Pointer, rows: Span, group: Int) -> None:
        k, window, pitch = self.k, self.window, self.k.pitch(self.name)
        source = k.tensor(self.name) + group * self.inputs
        if window == Window.of(window.size) and window.taps == 1 and self.pixels == self.image:
            for row in k.range(*rows):
                target = staged + (row - rows[0]) * self.row_size
                self._copy(source + row * pitch, target, self._mask(group, 0), self.inputs)
            return
        sizes, width = k.sizes(self.image[1:]), k.size(self.pixels[-1])
        for line, span in segments(k, rows, width):
            image, *places = unravelled(line, k.sizes(self.pixels[:-1]))
            for number in k.range(0, window.taps // window.size[-1]):
                row, inside = image, k.value(True, BOOL)
                for axis, tap in enumerate(unravelled(number, window.size[:-1])):
                    place = places[axis] * window.stride[axis] + tap * window.dilation[axis]
                    place -= window.before[axis]
                    row, inside = row * sizes[axis] + place, inside & within(k, place, sizes[axis])
                start = number * (window.size[-1] * self.inputs)
                target = staged + ((line * width - rows[0]) * self.row_size + start)
                pixels = source + row * sizes[-1] * pitch
                self._line(pixels.pinned(), target.pinned(), span, inside, group, self._mask(group, start))

    def _line(
        self, source: Pointer, target: Pointer, span: Span, inside: Value, group: Int, mask: Pointer | None
    ) -> None:
        """One line of each window of one line of pixels."""
        k, inputs, pitch, width = self.k, self.inputs, self.k.pitch(self.name), self.k.size(self.image[-1])
        window = self.window
        size, stride, dilation, before = (
            window.size[-1],
            window.stride[-1],
            window.dilation[-1],
            window.before[-1],
        )
        borders = [span]
        if dilation == 1 and k.storage.pitch(self.name) == inputs and inputs < _FEW_CHANNELS:
            # Away from the borders, taps side by side are one run of memory.
            first = k.least(k.most(span[0], -(-before // stride)), span[1])
            fitting = k.most(width + before - size + stride, 0) // stride
            end = k.most(k.where(inside, k.least(span[1], fitting), 0), first)
            for x in k.range(first, end):
                self._copy(
                    source + (x * stride - before) * pitch, target + x * self.row_size, mask, size * inputs
                )
            borders = [(span[0], first), (end, span[1])]
        padding = k.constant(stored_zero(k.tensors[self.name])) + group * inputs
        for side in k.range(0, len(borders)):
            own = (
                k.where(k.value(side) > 0, last, first)
                for first, last in zip(borders[0], borders[-1], strict=True)
            )
            for x in k.range(*own):
                for tap in k.range(0, size):
                    place = x * stride - before + tap * dilation
                    pixel = either(inside & within(k, place, width), source + place * pitch, padding)
                    self._copy(
                        pixel,
                        target + (x * self.row_size + tap * inputs),
                        mask and mask + tap * inputs,
                        inputs,
                    )

    def _mask(self, group: Int, start: Int) -> Pointer | None:
        return (
            None
            if self.masks is None
            else self.k.constant(self.masks) + (group * self.masks.shape[1] + start)
        )

    def _copy(self, source: Pointer, target: Pointer, mask: Pointer | None, count: int) -> None:
        """The last vector overlaps the one before, so that nothing past the end is touched."""
        gemm = self.gemm
        width = min(1 << count.bit_length() - 1, 2 * gemm.isa.lanes * gemm.depth)
        whole = count // width * width
        starts = range(0, whole, width) if whole <= 4 * width else self.k.range(0, whole, width)
        for start in itertools.chain(starts, [count - width] if whole < count else []):
            values = (source + start).load(width)
            if gemm.shift:
                values ^= (mask + start).load(width) if mask else gemm.shift
            (target + start).store(values.to(gemm.factor))
