"""The rounded weights of a lean file.

A weight becomes a whole number of steps. A plan usually holds the same matrix already, in int8 or float16 and
with scales folded into its rows and columns. Then only the difference from that copy is stored, which takes
about two bits a weight. Copies are found by their signs, so nothing here depends on what a backend did.
"""

import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tensorgraft.runtime.engine import repeats, vectors
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.variant import Blob

Floats = NDArray[np.float32]

_TYPES = {1: np.int8, 2: np.float16}  # by their size
_TILE = 64  # rows and columns
_ALIGNMENT = 128  # bytes, of a copy's start
_CANDIDATES, _SAMPLED_ROWS = 8, 16
_AGREEMENT = 0.9  # the share of signs, by magnitude, that a copy must have right


@dataclass(frozen=True)
class _Copy:
    """Where a matrix lies in a plan's unshuffled weights. Strides count elements."""

    plan: int  # the CRC-32 of its weights
    itemsize: int
    transposed: int
    start: int
    row_stride: int  # within a tile
    tile_down: int
    tile_across: int


class _PlanWeights:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _data(self) -> NDArray[np.uint8]:
        return np.pad(repeats.unshuffled(self._plan), (0, 2 * _TILE))

    def runs(self, itemsize: int) -> NDArray[Any]:
        """The tile's row that would start at each element."""
        return sliding_window_view(self._data.view(_TYPES[itemsize]), _TILE)

    @cached_property
    def signs(self) -> dict[int, NDArray[np.uint64]]:
        """For each size of element, the signs of the run at each aligned place."""
        return {size: _bits(np.signbit(self.runs(size)[:: _ALIGNMENT // size])) for size in _TYPES}

    def read(self, copy: _Copy, rows: NDArray[Any], width: int) -> Floats:
        starts = copy.start + rows % _TILE * copy.row_stride + rows // _TILE * copy.tile_down
        places = starts[:, None] + np.arange(-(-width // _TILE)) * copy.tile_across
        runs = self.runs(copy.itemsize)
        found: NDArray[Any] = runs[places.clip(0, len(runs) - 1)].reshape(len(rows), -1)[:, :width]
        return np.nan_to_num(found.astype(np.float32), copy=False, posinf=0, neginf=0)


class Rounder:
    """Weights are restored with the plans that they were rounded with."""

    def __init__(self, plans: Iterable[Plan]) -> None:
        self._plans = {zlib.crc32(plan.weights): _PlanWeights(plan) for plan in plans}

    def round(self, values: Floats, fineness: float) -> bytes:
        """Steps follow the size of each row and of each column, since activation scales fold into either.

        The result holds the shape and any `_Copy`; the steps; that copy's factors; and the whole numbers.
        """
        copy = self._find(values)
        matrix = _as_matrix(values, copy)
        rows = _sizes(matrix, 1)
        columns = _short(_sizes(matrix / rows, 0) / np.float32(fineness))
        matrix = matrix / rows / columns
        parts = [np.array(values.shape), np.array(astuple(copy) if copy else (), np.int64), rows, columns]
        whole = np.rint(matrix).astype(np.int32)
        if copy:
            held = self._read(copy, matrix.shape)
            parts += (factors := _fit(held, matrix))
            whole -= _predicted(held, *factors)
        return b"".join(vectors.pack(part.ravel()) for part in (*parts, whole))

    def restore(self, stored: Blob) -> Floats:
        stream = io.BytesIO(stored)
        shape, fields = (vectors.unpack(stream, np.int64).tolist() for _ in range(2))
        copy = _Copy(*fields) if fields else None
        rows, columns, *factors = (vectors.unpack(stream, np.float32) for _ in range(4 if copy else 2))
        whole = vectors.unpack(stream, np.int32).reshape(len(rows), len(columns))
        if copy:
            whole += _predicted(self._read(copy, whole.shape), *factors)
        matrix: Floats = whole.astype(np.float32) * columns * rows[:, None]
        matrix = matrix.T if copy and copy.transposed else matrix
        return np.moveaxis(matrix.reshape(shape[0], *shape[2:], shape[1]), -1, 1)

    def _read(self, copy: _Copy, shape: tuple[int, ...]) -> Floats:
        return self._plans[copy.plan].read(copy, np.arange(shape[0]), shape[1])

    def _find(self, values: Floats) -> _Copy | None:
        def agreement(copy: _Copy) -> float:
            matrix = matrices[copy.transposed]
            rows = np.linspace(0, len(matrix) - 1, _SAMPLED_ROWS).astype(int)
            signs = np.sign(self._plans[copy.plan].read(copy, rows, matrix.shape[1]))
            return float((signs * matrix[rows]).sum() / (np.abs(matrix[rows]).sum() or 1))

        matrices = [_as_matrix(values, None), *([values.T] if values.ndim == 2 else [])]
        best = max(self._candidates(matrices), key=agreement, default=None)
        return best if best and agreement(best) > _AGREEMENT else None

    def _candidates(self, matrices: list[Floats]) -> Iterator[_Copy]:
        """Each layout at the places whose signs are most like those of the start of the first row."""
        for (transposed, matrix), (name, plan), size in itertools.product(
            enumerate(matrices), self._plans.items(), _TYPES
        ):
            width, first = matrix.shape[1], np.pad(matrix[0, :_TILE], (0, _TILE))[:_TILE]
            clear = np.abs(first) > np.abs(matrix[0, :_TILE]).mean() / 8  # smaller ones may round to 0
            wrong = np.bitwise_count((plan.signs[size] ^ _bits(first < 0)) & _bits(clear))
            pitches = sorted({width + -width % unit for unit in (16 // size, _TILE)})
            layouts = [*((p, _TILE * p, _TILE) for p in pitches), (_TILE, _TILE * pitches[-1], _TILE**2)]
            for place, layout in itertools.product(
                np.flatnonzero(wrong == wrong.min())[:_CANDIDATES], layouts
            ):
                yield _Copy(name, size, transposed, int(place) * _ALIGNMENT // size, *layout)


def _as_matrix(values: Floats, copy: _Copy | None) -> Floats:
    """A convolution's weights have their input channels last, as in a plan."""
    return values.T if copy and copy.transposed else np.moveaxis(values, 1, -1).reshape(len(values), -1)


def _bits(flags: NDArray[np.bool_]) -> NDArray[np.uint64]:
    return np.packbits(flags, axis=-1).view(np.uint64).ravel()


def _sizes(values: Floats, axis: int) -> Floats:
    found = np.sqrt(np.square(values, dtype=np.float64).mean(axis, keepdims=True)).astype(np.float32)
    return _short(np.where(found > 1e-30, found, np.float32(1)))


def _short(values: Floats) -> Floats:
    """With eight bits of precision, which leaves two byte planes to store."""
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def _fit(held: Floats, wanted: Floats) -> tuple[Floats, Floats]:
    """Row and column factors that turn one matrix into the other, by alternating least squares."""

    def ratio(top: NDArray[Any], bottom: NDArray[Any]) -> Floats:
        return np.asarray(top / np.maximum(bottom, 1e-30), np.float32)

    products, squares, columns = held * wanted, held * held, np.ones(held.shape[1], np.float32)
    for _ in range(4):
        rows = ratio(products @ columns, squares @ columns**2)
        columns = ratio(rows @ products, rows**2 @ squares)
    return rows, columns


def _predicted(held: Floats, rows: Floats, columns: Floats) -> NDArray[np.int32]:
    """Each operation is exact or rounded by IEEE 754, so every machine gets the same numbers."""
    scaled = np.nan_to_num(held * rows[:, None] * columns).clip(-(2**29), 2**29)
    return np.asarray(np.rint(scaled), np.int32)
