"""Staging the left-hand rows of a convolution's GEMM: for each output pixel, its window with the padding."""

import itertools
from dataclasses import dataclass

from tensorgraft.backends.cpu.gemm import Gemm
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.vectors import Span, either, segments, unravelled, within
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir.layer import Window
from tensorgraft.runtime.cpu.builder import BOOL, Int, Pointer, Value
from tensorgraft.shapes.dim import Dims

_MOST_UNROLLED = 3  # taps
_ALONG_A_LINE = "size", "stride", "dilation", "before"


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

    def stage(self, staged: Pointer, rows: Span, group: Int) -> None:
        k, window, pitch = self.k, self.window, self.k.pitch(self.name)
        source = k.tensor(self.name) + group * self.inputs
        if window == Window.of(window.size) and window.taps == 1 and self.pixels == self.image:
            for row in k.range(*rows):
                target = staged + (row - rows[0]) * self.row_size
                self._copy(source + row * pitch, target, self.inputs)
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
                self._line(pixels.pinned(), target.pinned(), span, inside, group)

    def _line(self, source: Pointer, target: Pointer, span: Span, inside: Value, group: Int) -> None:
        """One line of each window of one line of pixels."""
        k, inputs, pitch, width = self.k, self.inputs, self.k.pitch(self.name), self.k.size(self.image[-1])
        size, stride, dilation, before = (getattr(self.window, name)[-1] for name in _ALONG_A_LINE)
        # Away from the borders no tap needs a test, and taps side by side may be one run of memory.
        run = size if dilation == 1 and k.storage.pitch(self.name) == inputs else 1
        first = k.least(k.most(span[0], -(-before // stride)), span[1])
        fitting = k.most(width + (before + stride - self.window.extent(-1)), 0) // stride
        end = k.most(k.where(inside, k.least(span[1], fitting), 0), first)

        def copy(x: Int, tap: Int, pixel: Pointer, taps: int) -> None:
            self._copy(pixel, target + x * self.row_size + tap * inputs, taps * inputs)

        for x in k.range(first, end):
            for tap in range(0, size, run) if size <= _MOST_UNROLLED else k.range(0, size, run):
                copy(x, tap, source + (x * stride - before) * pitch + tap * dilation * pitch, run)
        padding = k.constant(stored_zero(k.tensors[self.name])) + group * inputs
        for side in k.range(0, 2):
            is_left = k.value(side).equals(0)
            for x in k.range(k.where(is_left, span[0], end), k.where(is_left, first, span[1])):
                for tap in k.range(0, size):
                    place = x * stride - before + tap * dilation
                    copy(x, tap, either(inside & within(k, place, width), source + place * pitch, padding), 1)

    def _copy(self, source: Pointer, target: Pointer, count: int) -> None:
        """The last vector overlaps the one before, so that nothing past the end is touched."""
        gemm = self.gemm
        width = min(1 << count.bit_length() - 1, 2 * gemm.isa.lanes * gemm.depth)
        whole = count // width * width
        starts = range(0, whole, width) if whole <= 4 * width else self.k.range(0, whole, width)
        for start in itertools.chain(starts, [count - width] if whole < count else []):
            values = (source + start).load(width)
            if gemm.shift:
                values ^= gemm.shift
            (target + start).store(values.to(gemm.factor))
