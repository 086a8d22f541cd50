"""Pointwise layers, and those that move elements: copies, slices, resizes, concatenations and look-ups."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import add

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.epilogue import Epilogue, evaluate
from tensorgraft.backends.cpu.functions import fma
from tensorgraft.backends.cpu.jobs.elementwise import Elementwise
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Index, Ramp
from tensorgraft.ir import reference, requantization, tables
from tensorgraft.ir.axes import AxisMap, Computed, Strided, Taps
from tensorgraft.ir.expression import Result
from tensorgraft.ir.layer import Concat, Copy, Layer, Lookup, Resample, Take
from tensorgraft.runtime.cpu.builder import F32, I64, Int, Value
from tensorgraft.shapes.dim import Dim, Dims, content, is_free, quotient

Read = Callable[[Sequence[Index]], Value]
Tap = tuple[Index, Value | None]  # a place, and its weight or whether it is inside the input


class PointwiseJob(Elementwise):
    def value(self, epilogue: Epilogue, site: Site) -> Value:
        return epilogue.value(site, None)


class IotaJob(Elementwise):
    def value(self, epilogue: Epilogue, site: Site) -> Value:
        return epilogue.value(site, site.lanes.expanded(site.channel))


class LookupJob(Elementwise):
    """`index_checks` reports an index that is out of range. Here it is only kept from faulting."""

    def __init__(self, storage: Storage, layer: Lookup) -> None:
        super().__init__(storage, layer)
        self.layer, self.reads = layer, 4 * len(layer.tables)

    def value(self, epilogue: Epilogue, site: Site) -> Value:
        def row(name: str, table: NDArray[np.floating]) -> Value:
            index = _wrapped(site.stored(name, site.coordinates[:-1] or [0]).to(I64), len(table))
            return site.lanes.load(
                site.k.constant(table), site.ravelled([index, site.channel], table.shape)
            ).to(F32)

        return epilogue.value(site, reduce(add, map(row, self.layer.indices, self.layer.tables)))


class _Move(Elementwise):
    """Stored bits are moved as they are, unless an epilogue or another encoding changes them."""

    def __init__(self, storage: Storage, layer: Layer, source: str) -> None:
        super().__init__(storage, layer)
        self.name, self.source = source, storage.tensors[source]

    @abstractmethod
    def result(self, site: Site, read: Read, fill: Callable[[float], Value]) -> Value: ...

    def channel_map(self) -> tuple[slice, NDArray[np.integer] | slice] | None:
        """The channels that it writes and the ones that they come from, if that is known and simple."""
        return None

    @cached_property
    def is_verbatim(self) -> bool:
        old, new = self.source.encoding, self.output.encoding
        if not isinstance(self.layers[0].epilogue, Result) or self.source.dtype != self.output.dtype:
            return False
        if old is None or new is None:
            return old is new
        pairs = (old.scale, new.scale), (old.zero, new.zero)
        if mapped := self.channel_map():
            return all(np.array_equal(theirs[mapped[1]], ours[mapped[0]]) for theirs, ours in pairs)
        return all(len(np.union1d(*pair)) == 1 for pair in pairs)

    def value(self, epilogue: Epilogue, site: Site) -> Value:
        if not self.is_verbatim or epilogue.checks:
            real = self.result(
                site, lambda places: site.real(self.name, places), lambda x: site.k.value(x, F32)
            )
            return epilogue.value(self.placed(site), real)

        def encoded(fill: float) -> Value:
            if self.output.encoding is None:
                return site.k.value(fill, F32).to(self.output.dtype)
            return site.constant(reference.encode(np.array(fill), self.output))

        return self.result(site, lambda places: site.stored(self.name, places), encoded)


class CopyJob(_Move):
    def __init__(self, storage: Storage, layer: Copy) -> None:
        super().__init__(storage, layer, layer.input)
        self.order = layer.order
        self.permuted = tuple(self.source.shape[axis] for axis in layer.order)

    @cached_property
    def shape(self) -> Dims:
        """The input's permuted one takes no division, but only a plain move can do without the output's."""
        name = self.layers[0].output
        plain = self.is_verbatim and not any(name in (*x.tested, *x.poisoned) for x in self.storage.flags)
        divides = (
            self.order != tuple(sorted(self.order))
            and quotient(self.permuted[-1], self.output.channels) is None
        )
        return (
            self.permuted
            if plain and divides and self.storage.pitch(name) == self.output.channels
            else self.output.shape
        )

    @property
    def inner_axis(self) -> int | None:
        return self.order.index(len(self.order) - 1) if self.shape == self.permuted else None

    @cached_property
    def gathers(self) -> bool:
        moved = [axis for axis in self.order if self.source.shape[axis] != 1][-1:] != [len(self.order) - 1]
        return moved or not self._lanes_stay_in_a_row(4 * self.isa.lanes)

    def _lanes_stay_in_a_row(self, width: int) -> bool:
        """Whether a vector of the output's channels lies along the last axis of the permuted input."""
        old, new = self.permuted[-1], self.shape[-1]
        return quotient(old, new) is not None or not (content(old) % width or content(new) % width)

    def channel_map(self) -> tuple[slice, slice] | None:
        kept = self.order[-1] == len(self.order) - 1 and self.source.channels == self.output.channels
        return (slice(None), slice(None)) if kept else None

    def result(self, site: Site, read: Read, fill: Callable[[float], Value]) -> Value:
        places: list[Index] = [0] * len(self.order)
        if self.order == tuple(sorted(self.order)) and self._is_flat:
            # Any coordinates that add up to the right offset will do, and no scale depends on the channel.
            places[-1] = site.lanes.scaled(site.row, site.k.size(self.output.channels), site.channel)
            return read(places)
        old_runs, new_runs = tables.runs(self.permuted, site.shape)
        for run in set(old_runs.values()):
            old, new = ([axis for axis, own in each.items() if own == run] for each in (old_runs, new_runs))
            index = site.ravelled(
                [site.coordinates[axis] for axis in new], [site.shape[axis] for axis in new]
            )
            sizes = [self.permuted[axis] for axis in old]
            along_channels = isinstance(site.channel, Ramp) and sizes[-1] == self.permuted[-1]
            if isinstance(index, Ramp) and along_channels and self._lanes_stay_in_a_row(site.lanes.width):
                *leading, last = site.unravelled(index.base, sizes)
                assert not isinstance(last, Ramp)
                found = [*leading, Ramp(last)]
            else:
                found = site.unravelled(index, sizes)
            for axis, place in zip(old, found, strict=True):
                places[self.order[axis]] = place
        return read(places)

    @property
    def _is_flat(self) -> bool:
        dense = self.storage.pitch(self.name) == self.source.channels != 1
        return dense and self.source.encoding is None


class ResampleJob(_Move):
    def __init__(self, storage: Storage, layer: Resample) -> None:
        super().__init__(storage, layer, layer.input)
        self.layer = layer
        self.reads = math.prod(_tap_count(axis) for axis in layer.axes if axis)
        self._row_taps: list[list[Tap]] = []

    def start_row(self, site: Site) -> None:
        axes = zip(self.layer.axes[:-1], site.coordinates, self.source.shape, strict=False)
        self._row_taps = [self._taps(site, *axis) for axis in axes]

    @cached_property
    def gathers(self) -> bool:
        return (last := self.layer.axes[-1]) is not None and last.start is None

    @cached_property
    def is_verbatim(self) -> bool:
        return self.layer.selects and super().is_verbatim

    def channel_map(self) -> tuple[slice, NDArray[np.integer] | slice] | None:
        last = self.layer.axes[-1]
        if isinstance(last, Taps):
            return slice(None), last.index[:, 0]
        return None if last else (slice(None), slice(None))

    def result(self, site: Site, read: Read, fill: Callable[[float], Value]) -> Value:
        def resampled(chosen: list[Index], taps: Sequence[list[Tap]]) -> Value:
            """As in the reference, the first axis is resampled first."""
            if not taps:
                return read(chosen)
            (place, weight), *others = taps[-1]
            total, mapping = resampled([place, *chosen], taps[:-1]), self.layer.axes[len(taps) - 1]
            if weight is None or mapping is None:
                return total
            if mapping.weight is None:
                return site.k.where(weight, total, fill(self.layer.fill))
            total *= weight
            for place, weight in others:
                assert weight is not None
                total = fma(resampled([place, *chosen], taps[:-1]), weight, total)
            return total

        return resampled(
            [], [*self._row_taps, self._taps(site, self.layer.axes[-1], site.channel, self.source.channels)]
        )

    def _taps(self, site: Site, mapping: AxisMap | None, place: Index, size: Dim) -> list[Tap]:
        k, lanes = site.k, site.lanes
        if mapping is None:
            return [(place, None)]
        if isinstance(mapping, Strided):
            return [(lanes.scaled(place, mapping.step, k.size(mapping.first)), None)]
        if isinstance(mapping, Computed):
            own = lanes.expanded(place)
            places = [evaluate(each, site, own).to(I64) for each in mapping.index]
            weights = [evaluate(each, site, own) for each in mapping.weight or ()]
        elif mapping.start is not None:
            return [(lanes.add(place, k.argument(mapping.start, key=("start", id(mapping)))), None)]
        else:
            count = _tap_count(mapping)
            rows = [lanes.scaled(place, count, tap) for tap in range(count)]
            places = [lanes.load(k.constant(mapping.index), row).to(I64) for row in rows]
            weights = (
                []
                if mapping.weight is None
                else [lanes.load(k.constant(mapping.weight), row) for row in rows]
            )
        if mapping.fills and not weights:
            weights = [places[0] >= 0]
        return list(itertools.zip_longest((_clamped(each, k.size(size)) for each in places), weights))


class TakeJob(_Move):
    gathers = True

    def __init__(self, storage: Storage, layer: Take) -> None:
        super().__init__(storage, layer, layer.input)
        self.places = requantization.real(layer.places, storage.tensors)

    def result(self, site: Site, read: Read, fill: Callable[[float], Value]) -> Value:
        place = _wrapped(evaluate(self.places, site).to(I64), site.k.size(self.source.channels))
        return read([*site.coordinates[:-1], place])


class ConcatPart(_Move):
    """One input of a concatenation. It loops over that input."""

    def __init__(self, storage: Storage, layer: Concat, number: int) -> None:
        super().__init__(storage, layer, layer.inputs[number])
        self.axis = layer.axis
        self.start = sum(storage.tensors[name].shape[layer.axis] for name in layer.inputs[:number])

    @property
    def shape(self) -> Dims:
        return self.source.shape

    def channel_map(self) -> tuple[slice, slice]:
        if self.axis < len(self.shape) - 1 or is_free(self.start):
            return slice(None), slice(None)
        return slice(self.start, self.start + self.source.features), slice(None)

    def placed(self, site: Site) -> Site:
        places = list(site.coordinates)
        places[self.axis] = site.lanes.add(places[self.axis], site.k.argument(self.start, key="start"))
        shape = self.output.shape
        row = site.row if self.axis == len(shape) - 1 else site.ravelled(places[:-1], shape[:-1])
        return Site(site.k, shape, site.lanes, row, places[-1], places[:-1])

    def result(self, site: Site, read: Read, fill: Callable[[float], Value]) -> Value:
        return read(site.coordinates)


def _tap_count(mapping: AxisMap) -> int:
    return (
        1
        if isinstance(mapping, Strided)
        else len(mapping.index[0] if isinstance(mapping, Taps) else mapping.index)
    )


def _clamped(index: Value, size: Int) -> Value:
    return index.f.intrinsic("smax", index.f.intrinsic("smin", index, size - 1), 0)


def _wrapped(index: Value, size: Int) -> Value:
    """A negative index counts from the end."""
    return _clamped(index.f.where(index < 0, index + size, index), size)
