"""Layers whose every element is computed on its own: the loops that they share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.jobs.job import BYTES_A_CYCLE, Job, Tiling
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.vectors import Index, Lanes, Ramp, Span, blocks, segments, unravelled
from tensorgraft.runtime.cpu.builder import Int, Value
from tensorgraft.shapes.dim import Dim, Dims, ceil_divide, is_free, product, usual

_FEW_CHANNELS = 4
_COLUMN_VECTORS = 16  # in a column of the grid


class Elementwise(Job):
    """Its rows are the output's, and its columns runs of channels.

    Lanes run along the channels. With only a few of those, as in an image, they run along its width.
    """

    reads = 1  # vectors loaded for each one computed, apart from the epilogue's

    @property
    def shape(self) -> Dims:
        """What it loops over."""
        return self.output.shape

    @property
    def gathers(self) -> bool:
        """Whether lanes along the channels read from places that are not consecutive."""
        return False

    @abstractmethod
    def value(self, epilogue: Epilogue, site: Site) -> Value:
        """What to store at a site of `shape`."""

    def placed(self, site: Site) -> Site:
        """The site in the output."""
        return site

    @cached_property
    def along_rows(self) -> bool:
        channels = self.shape[-1]
        return (
            len(self.shape) > 2
            and not is_free(channels)
            and channels <= _FEW_CHANNELS < usual(self.shape[-2])
        )

    @cached_property
    def width(self) -> int:
        """Bytes are stored a whole register at a time, if that takes no gathers and no masks."""
        if self.gathers or self.along_rows or is_free(self.shape[-1]):
            return self.isa.lanes
        return self.isa.lanes * (4 if self.output.dtype.itemsize == 1 else 2)

    @property
    def tiling(self) -> Tiling:
        channels, lanes = self.shape[-1], self.isa.lanes
        loads = self.reads * (lanes if self.gathers and not self.along_rows else 1)
        traffic = lanes * self.output.dtype.itemsize // BYTES_A_CYCLE
        each = loads + traffic + instructions(self.layers[0].epilogue) // 3  # cycles for a vector
        rows, run = product(self.shape[:-1]), _COLUMN_VECTORS * self.width
        if self.along_rows:
            return Tiling(rows=rows, granule=4 * lanes, cell_cycles=4 * each * channels)
        split = is_free(channels) or channels > 4 * run
        columns: Dim = ceil_divide(channels, run) if split else 1
        return Tiling(
            rows=rows, columns=columns, cell_cycles=2 + each * ceil_divide(run if split else channels, lanes)
        )

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        epilogue, shape = Epilogue(k, self.layers[0]), self.shape
        length, channels = k.sizes((1, *shape)[-2:])
        span = (
            None if self.tiling.columns == 1 else (columns[0] * _COLUMN_VECTORS, columns[1] * _COLUMN_VECTORS)
        )
        for line, (first, end) in segments(k, rows, length):
            outer = unravelled(line, k.sizes(shape[:-2])) if len(shape) > 2 else []
            if self.along_rows:
                for start, lanes in blocks(k, end - first, self.width):
                    self._interleaved(
                        epilogue, lanes, line * length + first + start, [*outer, Ramp(first + start)]
                    )
                continue
            for x in k.range(first, end):
                for channel, lanes in blocks(k, channels, self.width, span):
                    leading = [*outer, x][: len(shape) - 1]
                    site = Site(k, shape, lanes, line * length + x, Ramp(channel), leading)
                    epilogue.write(self.placed(site), self.value(epilogue, site))

    def _interleaved(self, epilogue: Epilogue, lanes: Lanes, row: Int, leading: Sequence[Index]) -> None:
        k, channels, name = epilogue.k, usual(self.shape[-1]), epilogue.name
        sites = [Site(k, self.shape, lanes, Ramp(row), channel, leading) for channel in range(channels)]
        values = [self.value(epilogue, site).splat(lanes.width) for site in sites]
        if not lanes.is_full or self.shape != self.output.shape or self.storage.pitch(name) != channels:
            for site, value in zip(sites, values, strict=True):
                epilogue.write(self.placed(site), value)
            return
        first, second, third, fourth = values + values[:1] * (_FEW_CHANNELS - channels)
        low, high = (a.shuffled(range(2 * lanes.width), b) for a, b in ((first, second), (third, fourth)))
        order = [channel * lanes.width + lane for lane in range(lanes.width) for channel in range(channels)]
        (k.tensor(name) + row * channels).store(low.shuffled(order, high))
