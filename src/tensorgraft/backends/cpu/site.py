"""The place in a tensor that a vector is being computed for, and the loads that are relative to it."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.vectors import Index, Lanes, is_uniform
from tensorgraft.ir.requantization import encoding_of
from tensorgraft.runtime.cpu.builder import F32, I32, I64, Value
from tensorgraft.shapes.dim import Dim, Dims, at_most, product


class Site:
    """Its lanes run along the channels, or along the rows of one line."""

    def __init__(
        self,
        k: KernelWriter,
        shape: Dims,
        lanes: Lanes,
        row: Index,
        channel: Index,
        leading: Sequence[Index] | None = None,
        *,
        in_row_loop: bool = False,
        vectors: dict[int, Value] | None = None,
    ) -> None:
        """`leading` are the coordinates of the row, if they are at hand.

        With `in_row_loop`, the innermost loop changes only the row, so constants are loaded before it.
        Sites of the same channels load those once if they share `vectors`.
        """
        self.k, self.shape, self.lanes, self.row, self.channel = k, shape, lanes, row, channel
        self._leading, self._in_row_loop, self._vectors = leading, in_row_loop, vectors

    @cached_property
    def coordinates(self) -> tuple[Index, ...]:
        leading = self.unravelled(self.row, self.shape[:-1]) if self._leading is None else self._leading
        return *leading, self.channel

    def unravelled(self, index: Index, shape: Sequence[Dim]) -> list[Index]:
        """The coordinates of an element of a dense array."""
        places: list[Index] = [0] * len(shape)
        varying = [axis for axis, size in enumerate(shape) if size != 1]
        narrow = len(varying) > 1 and not is_uniform(index) and at_most(product(shape), 2**31 - 1)
        index = self.lanes.expanded(index).to(I32) if narrow else index  # no vector unit divides 64 bits
        for axis in reversed(varying[1:]):
            size = self.k.size(shape[axis])
            index, places[axis] = self.lanes.divided(index, self.k.value(size).to(I32) if narrow else size)
        for axis in varying[:1]:
            places[axis] = index
        return [place.to(I64) if isinstance(place, Value) else place for place in places]

    def ravelled(self, places: Sequence[Index], shape: Sequence[Dim]) -> Index:
        """The reverse. Along an axis of size 1, any place counts as 0."""
        index: Index = 0
        for place, size in zip(places, shape, strict=True):
            index = index if size == 1 else self.lanes.scaled(index, self.k.size(size), place)
        return index

    def stored(self, name: str, places: Sequence[Index] | None = None) -> Value:
        """A tensor's elements at these coordinates, or else at the site's own, as they are stored."""
        shape = self.k.tensors[name].shape
        if places is None and shape[:-1] == self.shape[:-1]:
            row = self.row
        else:
            row = self.ravelled((places or self.coordinates)[:-1], shape[:-1])
        channel = 0 if shape[-1] == 1 else places[-1] if places else self.channel
        return self.lanes.load(self.k.tensor(name), self.lanes.scaled(row, self.k.pitch(name), channel))

    def real(self, name: str, places: Sequence[Index]) -> Value:
        value = self.stored(name, places).to(F32)
        if not (encoding := encoding_of(self.k.tensors[name])):
            return value
        zero, scale = (
            self.lanes.load(self.k.constant(x), places[-1]) for x in (encoding.zero, encoding.scale)
        )
        return (value - zero.to(F32)) * scale

    def constant(self, array: NDArray[Any]) -> Value:
        """The elements here of an array that broadcasts or repeats, as `ir.tables` describes."""
        if array.size == 1:
            return self.k.value(array.item(), np.dtype(array.dtype))
        if self._vectors is None or array.ndim > 1:
            return self._loaded(array)
        if id(array) not in self._vectors:
            self._vectors[id(array)] = self._loaded(array)
        return self._vectors[id(array)]

    def _loaded(self, array: NDArray[Any]) -> Value:
        with self.k.before_loop() if self._in_row_loop and array.ndim == 1 else nullcontext():
            own = [self.channel] if array.ndim == 1 else self.coordinates[-array.ndim :]
            places = [
                place if length == 1 or at_most(size, length) else self.lanes.divided(place, length)[1]
                for place, size, length in zip(own, self.shape[-array.ndim :], array.shape, strict=True)
            ]
            return self.lanes.load(self.k.constant(array), self.ravelled(places, array.shape))
