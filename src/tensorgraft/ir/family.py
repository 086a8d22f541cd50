"""One program for a range of lengths, from those that a uniform model has at a few."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.graph.lengths import NotUniform
from tensorgraft.graph.probes import are_same, are_starts, line
from tensorgraft.ir.expression import Constant, Count
from tensorgraft.ir.layer import Layer, Resample, Taps
from tensorgraft.ir.program import Program
from tensorgraft.ir.size import Size, column_of, size
from tensorgraft.ir.tensor import Encoding

# Their arrays have an entry for each position, so the longest program's serve all.
_TABLES = Constant, Encoding, Taps


@dataclass(frozen=True, eq=False)
class _Cut(Taps):
    """Consecutive elements from a place that depends on the length, such as the last token."""

    first: int = 0

    @property
    def start(self) -> int:
        return self.first


class Family:
    """Programs that differ only in sizes, and in how much of their tables they have. The longest is first."""

    def __init__(self, programs: Sequence[Program], probes: Sequence[int], lengths: range) -> None:
        self._programs, self._probes = programs, probes
        self._compared: set[int] = set()
        self._merged: dict[tuple[int, ...], Any] = {}
        program = self.at(probes[0], lengths)
        dims = {dim for tensor in program.tensors.values() for dim in tensor.shape if isinstance(dim, Size)}
        least = np.min([np.full(len(lengths), 2), *(dim.column for dim in dims)], axis=0)
        possible = np.flatnonzero((least > 0) & self._in_bounds(program))
        self.lengths = lengths[possible[0] : possible[-1] + 1]
        # Code for an axis of 1 is simpler, so it is made for a length at which none has shrunk to that.
        self.shortest_typical = lengths[np.argmax(least > 1)]

    def at(self, length: int, lengths: range) -> Program:
        """The program for all these lengths, with each `Size` standing for one of them."""
        self._length, self._lengths, self._merged = length, lengths, {}
        program: Program = self._merge(self._programs, "the program")
        return program

    def _in_bounds(self, program: Program) -> NDArray[np.bool_]:
        """At which lengths no index is past the end of its tensor, which kernels do not check."""
        possible = np.ones(len(self._lengths), bool)
        for layer in (layer for layer in program.layers if isinstance(layer, Resample)):
            source, output = (program.tensors[name].shape for name in (layer.input, layer.output))
            for taps, extent, count in zip(layer.axes, source, output, strict=True):
                if taps and taps.start is not None:
                    possible &= (column_of(taps.start) >= 0) & (column_of(extent - count - taps.start) >= 0)
                elif taps:
                    highest = np.maximum.accumulate(taps.index.max(axis=1))
                    possible &= highest.take(column_of(count - 1), mode="clip") < column_of(extent)
        return possible

    def _merge(self, values: Sequence[Any], where: str, *, table: bool = False) -> Any:
        first = values[0]
        alike = len({type(value) for value in values}) == 1
        if alike and dataclasses.is_dataclass(first):
            key = tuple(map(id, values))  # expressions share their nodes
            if key not in self._merged:
                self._merged[key] = self._record(values, where)
            return self._merged[key]
        if alike and isinstance(first, np.ndarray):
            if id(first) in self._compared or (are_starts if table else are_same)(values):
                self._compared.add(id(first))
                return first
        elif alike and isinstance(first, Mapping):
            if all(list(value) == list(first) for value in values):
                return {key: self._merge([value[key] for value in values], f"'{key}'") for key in first}
        elif alike and isinstance(first, tuple):
            if len(set(map(len, values))) == 1:
                return tuple(self._merge(items, where) for items in zip(*values, strict=True))
        elif len(set(map(repr, values))) == 1:
            return first
        elif alike and type(first) is int and (found := self._size(values)) is not None:
            return found
        raise NotUniform(f"{where} is not the same at every length")

    def _record(self, values: Sequence[Any], where: str) -> Any:
        first = values[0]
        if isinstance(first, Layer):
            where = f"the layer that computes '{first.output}'"
        elif isinstance(first, Constant) and len({v.value.tobytes() for v in values if not v.value.ndim}) > 1:
            if (count := self._size([each.value for each in values])) is not None:
                return Count(np.array(count, np.float32), count)
        elif isinstance(first, Taps):
            starts = [each.start for each in values]
            if None not in starts and isinstance(start := self._size(starts), Size):
                return _Cut(first.index - starts[0] + int(start), first=start)
        fields = {
            field.name: self._merge(
                [getattr(value, field.name) for value in values], where, table=isinstance(first, _TABLES)
            )
            for field in dataclasses.fields(first)
        }
        return dataclasses.replace(first, **fields) if fields else first

    def _size(self, values: Sequence[Any]) -> int | None:
        if found := line(values, self._probes):
            slope, offset = found
            return size(slope * np.array(self._lengths) + offset, self._length - self._lengths.start)
        return None
