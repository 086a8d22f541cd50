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

    @property
    def inner_axis(self) -> int | None:
        """An axis along which it reads consecutive elements, if its lanes do not."""
        return None

    @property
    def is_dense(self) -> bool:
        """Whether the elements of `shape` are the whole of the output's buffer, in order."""
        whole = product(self.shape) == product(self.output.shape)
        return whole and self.storage.pitch(self.layers[0].output) == self.output.channels

    def start_row(self, site: Site) -> None:  # most have nothing to share
        """Compute what all the channels of a row share."""

    def placed(self, site: Site) -> Site:
        """The site in the output."""
        return site

    def write(self, epilogue: Epilogue, site: Site, value: Value) -> None:
        if self.is_dense:
            index = site.lanes.scaled(site.row, site.k.size(self.shape[-1]), site.channel)
            site.lanes.store(value, site.k.tensor(epilogue.name), index)
        else:
            epilogue.write(self.placed(site), value)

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
        epilogue, shape, order = Epilogue(k, self.layers[0]), self.shape, self._loop_order()
        sizes, channels = k.sizes([shape[axis] for axis in order]), k.size(shape[-1])
        span = (columns[0] * _COLUMN_VECTORS, columns[1] * _COLUMN_VECTORS)

        def located(places: Sequence[Int]) -> tuple[Int, list[Index]]:
            """A row's number and its coordinates, from those in the order of the loops."""
            leading, row = [places[order.index(axis)] for axis in range(len(order))], k.value(0)
            for place, size in zip(leading, k.sizes(shape[:-1]), strict=True):
                row = row * size + place
            return row, [*leading]

        for line, (first, end) in segments(k, rows, sizes[-1] if sizes else 1):
            outer = unravelled(line, sizes[:-1]) if len(sizes) > 1 else []
            if self.along_rows:
                for start, lanes in blocks(k, end - first, self.width):
                    row, leading = located([*outer, first + start])
                    self._interleaved(epilogue, lanes, row, [*leading[:-1], Ramp(first + start)])
                continue
            for x in k.range(first, end):
                row, leading = located([*outer, x])
                self.start_row(Site(k, shape, Lanes.of(k, 1), row, 0, leading))
                for channel, lanes in blocks(
                    k, channels, self.width, None if self.tiling.columns == 1 else span
                ):
                    site = Site(k, shape, lanes, row, Ramp(channel), leading)
                    self.write(epilogue, site, self.value(epilogue, site))

    def _loop_order(self) -> list[int]:
        """The axes but the last, with the `inner_axis` as far inside as the lanes allow."""
        axes = list(range(len(self.shape) - 1))
        lanes = axes[-1:] if self.along_rows else []
        return sorted(axes, key=lambda axis: (axis in lanes, axis == self.inner_axis))

    def _interleaved(self, epilogue: Epilogue, lanes: Lanes, row: Int, leading: Sequence[Index]) -> None:
        k, channels = epilogue.k, usual(self.shape[-1])
        sites = [Site(k, self.shape, lanes, Ramp(row), channel, leading) for channel in range(channels)]
        self.start_row(sites[0])
        values = [self.value(epilogue, site).splat(lanes.width) for site in sites]
        if not (lanes.is_full and self.is_dense):
            for site, value in zip(sites, values, strict=True):
                self.write(epilogue, site, value)
            return
        first, second, third, fourth = values + values[:1] * (_FEW_CHANNELS - channels)
        low, high = (a.shuffled(range(2 * lanes.width), b) for a, b in ((first, second), (third, fourth)))
        order = [channel * lanes.width + lane for lane in range(lanes.width) for channel in range(channels)]
        (k.tensor(epilogue.name) + row * channels).store(low.shuffled(order, high))
