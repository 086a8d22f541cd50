"""Max and average pooling. Over int8 they compute with `stored - zero`, exactly."""

import math
from collections.abc import Callable, Sequence

from tensorgraft.backends.cpu import functions
from tensorgraft.backends.cpu.epilogue import Epilogue
from tensorgraft.backends.cpu.gemm import BLOCK_VECTORS
from tensorgraft.backends.cpu.jobs.job import Job, Tiling
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Ramp, Span, blocks, segments, unravelled, within
from tensorgraft.ir.expression import Result
from tensorgraft.ir.layer import MOST_SUMMED, Pool, Window
from tensorgraft.runtime.cpu.builder import F32, F64, I32, Int, Value, Variable
from tensorgraft.shapes.dim import Dim, at_most, ceil_divide, is_free, product

_MOST_UNROLLED = 9  # taps
_EXACT_IN_FLOAT32 = 2**24 // 255  # taps


class Pooling(Job):
    """Its rows are output pixels, and its columns blocks of channels."""

    def __init__(self, storage: Storage, pool: Pool) -> None:
        super().__init__(storage, pool)
        self.pool, self.source = pool, storage.tensors[pool.input]
        self.image, self.pixels = pool.window.over(self.source)[:-1], pool.window.over(self.output)[:-1]
        self.window = Window() if pool.whole else pool.window
        self.size: Sequence[Dim] = self.image[1:] if pool.whole else self.window.size
        self.width = self.isa.lanes * (1 if is_free(self.output.channels) else BLOCK_VECTORS)
        old, new = self.source.encoding, self.output.encoding
        same = old and new and (old.scale == new.scale).all() and (old.zero == new.zero).all()
        self.is_verbatim = bool(same) and pool.kind == "max" and isinstance(pool.epilogue, Result)

    @property
    def tiling(self) -> Tiling:
        columns, each = ceil_divide(self.output.channels, self.width), 1 if self.is_verbatim else 4
        return Tiling(rows=product(self.pixels), columns=columns, cell_cycles=product(self.size) * each + 8)

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        epilogue, width = Epilogue(k, self.pool), k.size(self.pixels[-1])
        for line, pixels in segments(k, rows, width):
            image, *places = unravelled(line, k.sizes(self.pixels[:-1]))
            for x in k.range(*pixels):
                for channel, lanes in blocks(k, k.size(self.output.channels), self.width, columns):
                    site = Site(k, self.output.shape, lanes, line * width + x, Ramp(channel))
                    if self.pool.kind == "average":
                        epilogue.store(site, self._mean(site, image, [*places, x]))
                    elif self.is_verbatim and not epilogue.checks:
                        epilogue.write(site, self._largest(site, image, [*places, x]))
                    else:
                        epilogue.store(site, self._centred(site, self._largest(site, image, [*places, x]), 1))

    def _largest(self, site: Site, image: Int, places: Sequence[Int]) -> Value:
        k, encoded = site.k, self.source.encoding is not None
        lowest = k.value(-128, self.source.dtype) if encoded else k.value(-math.inf, F32)
        best = Variable(lowest.splat(site.lanes.width))

        def take(value: Value) -> None:
            best.value = (
                k.intrinsic("smax", best.value, value)
                if encoded
                else functions.maximum(best.value, value.to(F32))
            )

        self._each_tap(site, image, places, take)
        return best.value

    def _mean(self, site: Site, image: Int, places: Sequence[Int]) -> Value:
        k, taps = site.k, product(self.size)
        few = at_most(taps, _EXACT_IN_FLOAT32 if self.source.encoding else 256)
        dtype = I32 if self.source.encoding and at_most(taps, MOST_SUMMED) else F32 if few else F64
        total, found = Variable(k.value(0, dtype).splat(site.lanes.width)), Variable(k.value(0))

        def take(value: Value) -> None:
            total.value += value.to(dtype)
            found.value += 1

        self._each_tap(site, image, places, take)
        divisor: Int = found.value
        if self.pool.count_padding and not self.pool.whole:
            window, divisor = self.window, 1
            for axis, (place, size) in enumerate(zip(places, k.sizes(self.image[1:]), strict=True)):
                room = size + window.before[axis] + window.after[axis] - place * window.stride[axis]
                divisor *= k.least(
                    (room + window.dilation[axis] - 1) // window.dilation[axis], window.size[axis]
                )
        real = F32 if few else F64
        return self._centred(site, total.value, found.value).to(real) / k.value(divisor).to(real)

    def _centred(self, site: Site, total: Value, count: Int) -> Value:
        if not (encoding := self.source.encoding):
            return total
        dtype = F64 if total.dtype == F64 else I32
        return total.to(dtype) - site.constant(encoding.zero).to(dtype) * site.k.value(count).to(dtype)

    def _each_tap(self, site: Site, image: Int, places: Sequence[Int], take: Callable[[Value], None]) -> None:
        """Give `take` each pixel of the window that is inside the image."""
        k, window, sizes = site.k, self.window, site.k.sizes(self.image[1:])
        unrolled = at_most(product(self.size), _MOST_UNROLLED) and not is_free(*self.size)

        def visit(axis: int, row: Int) -> None:
            if axis == len(sizes):
                take(
                    site.lanes.load(k.tensor(self.pool.input) + row * k.pitch(self.pool.input), site.channel)
                )
                return
            taps = k.size(self.size[axis])
            for tap in range(taps) if unrolled and isinstance(taps, int) else k.range(0, taps):
                place = places[axis] * window.stride[axis] + (
                    tap * window.dilation[axis] - window.before[axis]
                )
                with k.if_(self.pool.whole or within(k, place, sizes[axis])):
                    visit(axis + 1, row * sizes[axis] + place)

        visit(0, image)
