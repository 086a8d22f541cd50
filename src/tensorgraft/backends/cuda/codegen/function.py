"""Writing one elementwise Triton function of `row` and `channel`, and collecting the operands it reads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import (
    Formula,
    Number,
    Packed,
    Source,
    Stored,
    Supplied,
    reciprocal,
    value_of,
)
from tensorgraft.backends.cuda.codegen import places
from tensorgraft.backends.cuda.codegen.places import Coordinate, Digit, Place
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.scales import Affine, Factor
from tensorgraft.ir.expression import Parameter
from tensorgraft.shapes.dim import (
    Dim,
    Dims,
    at_most,
    fixed,
    is_free,
    product,
    quotient,
)

WIDEST_TILE = 256


def per_channel(values: NDArray[Any]) -> Packed:
    """Values along the last axis, padded so that a tile starting at any channel may read them unmasked."""
    padding = round_up(values.shape[-1], 16) + WIDEST_TILE - values.shape[-1]
    return Packed(np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)]))


def strides_of(shape: Sequence[Dim], pitch: Dim) -> list[Dim]:
    return [product(shape[axis + 1 : -1]) * pitch for axis in range(len(shape) - 1)] + [1]


class FormulaWriter:
    """A function evaluated over `shape`: `row` indexes the axes before `split`, and `channel` the rest.

    Within `at`, it is evaluated over another tensor's shape, at a place that follows from those two.
    Each method appends lines to the function, and returns the source text of a value.
    """

    def __init__(
        self, storage: Storage, shape: Dims, split: int, *, exact: bool, packed: bool = False
    ) -> None:
        self.storage, self.shape, self.split, self.exact = storage, shape, split, exact
        self.packed = packed  # whether `row` counts packed tokens
        self._rows: dict[bool, str] = {packed: "row"}
        rows, channels = shape[:split], shape[split:]
        self.place = self.own_place = (
            *places.split(places.whole("row", product(rows)), rows),
            *places.split(places.whole("channel", product(channels)), channels),
        )
        self.mask, self._own_shape = "mask", shape
        self._row_codes: Sequence[str] = ("row",)
        self._repeats = product(channels[:-1])  # of a vector along `channel`
        self._lines: list[str] = []
        self._sizes: dict[Dim, str] = {}
        self._indent = ""
        self._loaded: dict[tuple[Stored | Packed, str, str], str] = {}
        self._vectors: list[Packed] = []
        self._operands: list[Stored | Packed | Number] = []

    def take_coordinates(self, codes: Sequence[str]) -> None:
        """Use these in place of `row`'s digits, so that the compiler sees which are uniform in a tile."""
        rows = (
            places.split(places.whole(code, n), [n])[0] for code, n in zip(codes, self.shape, strict=False)
        )
        self.place = self.own_place = (*rows, *self.place[self.split :])
        self._row_codes = codes

    def returning(self, value: str) -> Formula:
        head = "def formula(result, side, vectors, operands, row, channel, mask, exists):"
        text = "\n    ".join([head, *self._lines, f"return {value}\n"])
        supplied = any(isinstance(vector, Supplied) for vector in self._vectors)
        return Formula(Source(text), tuple(self._vectors), tuple(self._operands), supplied)

    def assign(self, code: str, name: str = "") -> str:
        name = name or f"v{len(self._lines)}"
        self._lines.append(f"{self._indent}{name} = {code}")
        return name

    @contextmanager
    def loop(self, steps: Dim | str, unroll: int = 1) -> Iterator[str]:
        """Lines that are added within run once for each step, whose number it gives."""
        step, outer = f"v{len(self._lines)}", self._indent
        count = steps if isinstance(steps, str) else self.size(steps)
        each = f"range({count})" if unroll == 1 else f"tl.range({count}, loop_unroll_factor={unroll})"
        self._lines.append(f"{outer}for {step} in {each}:")
        self._indent += "    "
        yield step
        self._indent = outer

    @contextmanager
    def at(self, shape: Dims, place: Sequence[Coordinate], mask: str = "") -> Iterator[None]:
        outer = self.shape, self.place, self.mask
        self.shape, self.place, self.mask = shape, tuple(place), mask or self.mask
        yield
        self.shape, self.place, self.mask = outer

    @property
    def is_same_along_row(self) -> bool:
        """Whether the place depends on nothing but `row`."""
        return all(digit.code in self._row_codes for coordinate in self.place for digit in coordinate)

    def broadcast_from(self, shape: Dims) -> AbstractContextManager[None]:
        """As `at`, in a tensor that broadcasts to the present shape."""
        return self.at(shape, [() if size == 1 else x for size, x in zip(shape, self.place, strict=True)])

    def operand(self, operand: Stored | Packed | Number | int) -> str:
        if isinstance(operand, int):
            return str(operand)
        self._operands.append(operand)
        return f"operands[{len(self._operands) - 1}]"

    def size(self, value: Dim) -> str:
        """Equal free sizes are one operand, so that the compiler shares the arithmetic on them."""
        if value not in self._sizes:
            self._sizes[value] = self.operand(self.storage.size(value))
        return self._sizes[value]

    def quotient(self, index: str, divisor: Dim) -> str:
        return f"{self._divide(index, divisor)}[0]" if is_free(divisor) else f"{index} // {divisor}"

    def _divide(self, index: str, divisor: Dim) -> str:
        return f"divide({index}, {self.size(divisor)}, {self.size(value_of(reciprocal(divisor)))})"

    def row(self, *, packed: bool = False) -> str:
        """The row's number in the padded batch, or among the packed tokens, where padding's is negative."""
        if packed not in self._rows:
            assert self.storage.packing
            batch = self.storage.packing.batch
            each = fixed(product(self._own_shape[batch.axes(self._own_shape) : self.split]))
            token = self.quotient("row", each)
            if packed:
                found = self.packed_token(
                    self.quotient(token, batch.length), f"{token} % {self.size(batch.length)}"
                )
            else:
                found = f"padded_token({self._index()}, {token}, {self.size(batch.tokens)})"
            self._rows[packed] = self.assign(f"{found} * {each} + row % {each}")
        return self._rows[packed]

    @contextmanager
    def laid_out(self, *, packed: bool) -> Iterator[None]:
        """As `at`, for the same token in the padded batch or among the packed tokens."""
        outer, old, new = self.packed, self.row(packed=self.packed), self.row(packed=packed)
        place = [
            tuple(x._replace(code=re.sub(rf"\b{old}\b", new, x.code)) for x in each) for each in self.place
        ]
        with self.at(self.shape, place, f"{self.mask} & ({new} >= 0)" if packed and not outer else ""):
            self.packed = packed
            yield
            self.packed = outer

    def packed_token(self, sequence: str, position: str) -> str:
        assert self.storage.packing
        sequences = self.size(self.storage.packing.batch.sequences)
        return f"packed_token({self._index()}, {sequence}, {position}, {sequences})"

    def _index(self) -> str:
        return self.operand(self.storage.pointer(self.storage.token_index))

    def load(self, pointer: Stored | Packed, address: str, mask: str = "") -> str:
        mask = mask or self.mask
        if (key := (pointer, address, mask)) not in self._loaded:
            self._loaded[key] = self.assign(f"gather({self.operand(pointer)}, {address}, {mask})")
        return self._loaded[key]

    def constant(self, factor: Factor) -> str:
        value = np.asarray(factor, np.float32)
        # Ratios of scales that are equal by design differ in their last bits.
        uniform = value.ndim == 0 or (
            value.ndim == 1 and np.allclose(value, value[0], rtol=0 if self.exact else 5e-7, atol=0)
        )
        is_vector = at_most(self.shape[-1], value.size) and (uniform or self.place[-1] == self.own_place[-1])
        if value.ndim > 1 or (value.size > 1 and not is_vector):
            table = np.ascontiguousarray(value).reshape((1,) * (len(self.shape) - value.ndim) + value.shape)
            with self.laid_out(packed=self.packed and value.ndim == 1):
                return self.load(Packed(table), self._in_table(table.shape))
        if not value.any():
            return self.assign("real(0.0)")
        if uniform:
            return self.operand(Number(float(value.flat[0])))
        self._vectors.append(per_channel(np.tile(value, fixed(self._repeats))))
        return f"vectors[{len(self._vectors) - 1}]"

    def parameter(self, parameter: Parameter) -> str:
        supplied = Supplied(parameter.value, parameter.name)
        if parameter.value.ndim == 0:
            return self.operand(supplied)
        if parameter.value.size == 1:
            return self.assign(f"tl.load({self.operand(supplied)}).to(tl.float32)")
        self._vectors.append(supplied)
        return self.assign(f"vectors[{len(self._vectors) - 1}].to(tl.float32)")

    def linear(self, terms: Sequence[tuple[str, Factor]], offset: Factor) -> str:
        """The sum of each value times its factor, and the offset."""
        total = self.constant(offset) if np.any(offset) else None
        for value, factor in terms:
            if np.allclose(factor, 1, rtol=1e-7, atol=0):
                total = self.assign(f"{value} + {total}") if total else value
            elif total:
                total = self.assign(f"fma({value}, {self.constant(factor)}, {total})")
            else:
                total = self.assign(f"{value} * {self.constant(factor)}")
        assert total
        return total

    def mapped(self, value: str, by: Affine) -> str:
        return self.linear([(value, by.scale)], by.offset)

    def broadcast(self, shape: Dims, pitch: Dim) -> str:
        """The offset in a tensor that broadcasts to this function's shape."""
        pairs = zip(strides_of(shape, pitch), shape, strict=True)
        return self.address([0 if size == 1 else stride for stride, size in pairs])

    def _in_table(self, shape: tuple[int, ...]) -> str:
        """The offset in a constant, which along a free axis may be longer, or repeat."""
        place, strides = list(self.place), strides_of(shape, shape[-1])
        for axis, (size, length) in enumerate(zip(self.shape, shape, strict=True)):
            if length == 1:
                place[axis] = ()
            elif at_most(size, length):
                pass
            elif (repeats := quotient(size, length)) is not None:
                place[axis] = self.regrouped(place[axis], (repeats, length))[1]
            else:
                place[axis] = (Digit(self.coordinate(axis), 1, length, False),)
        return self.sum_of(place, strides)

    def coordinate(self, axis: int) -> str:
        return self.assign(self.sum_of([self.place[axis]], [1]))

    def address(self, strides: Sequence[Dim]) -> str:
        """The sum of each coordinate times its stride."""
        return self.sum_of(self.place, strides)

    def sum_of(self, place: Sequence[Coordinate], strides: Sequence[Dim]) -> str:
        """As `address`, for any place."""
        by_index: dict[str, list[str]] = {}  # summed apart, a tile's rows and columns each do theirs once
        for digit, stride in places.strided(place, strides):
            if stride:
                term = digit.code if digit.inner == 1 else self.quotient(digit.code, digit.inner)
                if not digit.leads:
                    size = digit.size
                    term = f"{self._divide(term, size)}[1]" if is_free(size) else f"{term} % {size}"
                terms = by_index.setdefault(digit.code, [])
                terms.append(term if stride == 1 else f"{term} * {self.size(stride)}")
        sums = (f"({' + '.join(terms)})" if terms[1:] else terms[0] for terms in by_index.values())
        return " + ".join(sums) or "row * 0"

    def regrouped(self, digits: Coordinate, sizes: Sequence[Dim]) -> Place:
        """The place in a tensor of these sizes, of the element whose number the digits give."""
        pending = [digit for digit, _ in places.strided([digits], [1])]
        found: list[Coordinate] = []
        for axis in reversed(range(len(sizes))):
            size, taken = sizes[axis], list[Digit]()
            while size != 1 and pending:
                if (left := quotient(size, pending[-1].size)) is not None:
                    size, taken = left, [pending.pop(), *taken]
                elif (left := quotient(pending[-1].size, size)) is not None:
                    outer, inner = places.split(pending.pop(), (left, size))
                    pending, size, taken = [*pending, *outer], 1, [*inner, *taken]
                else:  # the axis would end within a digit
                    rest, number = (*pending, *taken), product(sizes[: axis + 1])
                    digit = places.whole(f"({self.sum_of([rest], [1])})", number) if rest[1:] else rest[0]
                    return (*places.split(digit, sizes[: axis + 1]), *found)
            found.insert(0, tuple(taken))
        return tuple(found)
