"""Writing one elementwise Triton function of `row` and `channel`, and collecting the operands it reads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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

    Each method appends lines to the function, and returns the source text of a value.
    """

    def __init__(
        self, storage: Storage, shape: Dims, split: int, *, exact: bool, packed: bool = False
    ) -> None:
        self.storage, self.shape, self.split, self.exact = storage, shape, split, exact
        self.packed = packed  # whether `row` counts packed tokens
        self._rows: dict[bool, str] = {packed: "row"}
        self._lines: list[str] = []
        self._sizes: dict[Dim, str] = {}
        self._indent = ""
        self._loaded: dict[tuple[Stored | Packed, str, str], str] = {}
        self._vectors: list[Packed] = []
        self._operands: list[Stored | Packed | Number] = []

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
    def loop(self, steps: Dim | str) -> Iterator[str]:
        """Lines that are added within run once for each step, whose number it gives."""
        step, outer = f"v{len(self._lines)}", self._indent
        self._lines.append(
            f"{outer}for {step} in range({steps if isinstance(steps, str) else self.size(steps)}):"
        )
        self._indent += "    "
        yield step
        self._indent = outer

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
            each = fixed(product(self.shape[batch.axes(self.shape) : self.split]))
            token = self.quotient("row", each)
            if packed:
                found = self.packed_token(
                    self.quotient(token, batch.length), f"{token} % {self.size(batch.length)}"
                )
            else:
                found = f"padded_token({self._index()}, {token}, {self.size(batch.tokens)})"
            self._rows[packed] = self.assign(f"{found} * {each} + row % {each}")
        return self._rows[packed]

    def packed_token(self, sequence: str, position: str) -> str:
        assert self.storage.packing
        sequences = self.size(self.storage.packing.batch.sequences)
        return f"packed_token({self._index()}, {sequence}, {position}, {sequences})"

    def _index(self) -> str:
        return self.operand(self.storage.pointer(self.storage.token_index))

    def load(self, pointer: Stored | Packed, address: str, mask: str = "mask") -> str:
        if (key := (pointer, address, mask)) not in self._loaded:
            self._loaded[key] = self.assign(f"gather({self.operand(pointer)}, {address}, {mask})")
        return self._loaded[key]

    def constant(self, factor: Factor) -> str:
        value = np.asarray(factor, np.float32)
        if value.ndim > 1 or (value.size > 1 and not at_most(self.shape[-1], value.size)):
            table = np.ascontiguousarray(value).reshape((1,) * (len(self.shape) - value.ndim) + value.shape)
            return self.load(Packed(table), self._in_table(table.shape))
        if not value.any():
            return self.assign("real(0.0)")
        # Ratios of scales that are equal by design differ in their last bits.
        if value.ndim == 0 or np.allclose(value, value[0], rtol=0 if self.exact else 5e-7, atol=0):
            return self.operand(Number(float(value.flat[0])))
        self._vectors.append(per_channel(np.tile(value, fixed(product(self.shape[self.split : -1])))))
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

    def load_tensor(self, name: str) -> str:
        """The stored value of a tensor that broadcasts to this function's shape, in either layout."""
        storage, packed = self.storage, self.storage.is_packed(name)
        address = self.broadcast(storage.program.tensors[name].shape, storage.pitch(name), packed=packed)
        mask = f"mask & ({self.row(packed=True)} >= 0)" if packed and not self.packed else "mask"
        return self.load(storage.pointer(name), address, mask)

    def broadcast(self, shape: Dims, pitch: Dim, *, packed: bool = False) -> str:
        """The offset in a tensor that broadcasts to this function's shape."""
        pairs = zip(strides_of(shape, pitch), shape, strict=True)
        return self.address([0 if size == 1 else stride for stride, size in pairs], self.row(packed=packed))

    def _in_table(self, shape: tuple[int, ...]) -> str:
        """The offset in a constant, which along a free axis may be longer, or repeat."""
        axes: list[tuple[Dim, Dim]] = []
        split, wrapped = self.split, []
        for axis, (size, length, stride) in enumerate(
            zip(self.shape, shape, strides_of(shape, shape[-1]), strict=True)
        ):
            if length == 1 or at_most(size, length):
                axes.append((size, 0 if length == 1 else stride))
            elif (repeats := quotient(size, length)) is not None:
                axes += (repeats, 0), (length, stride)
                split += axis < self.split
            else:
                axes.append((size, 0))
                wrapped.append(f"{self.coordinate(axis, self.row())} % {length} * {stride}")
        return " + ".join([self.split_address(axes, split, self.row()), *wrapped])

    def coordinate(self, axis: int, row: str = "row") -> str:
        return self.assign(self.address([int(other == axis) for other in range(len(self.shape))], row))

    def address(self, strides: Sequence[Dim], row: str = "row") -> str:
        """The sum of each coordinate times its stride."""
        return self.split_address(list(zip(self.shape, strides, strict=True)), self.split, row)

    def split_address(self, axes: Sequence[tuple[Dim, Dim]], split: int, row: str = "row") -> str:
        """As `address`, for other axes with the same number of rows before `split`."""
        return " + ".join(self.terms(row, axes[:split]) + self.terms("channel", axes[split:])) or "row * 0"

    def terms(self, index: str, axes: Sequence[tuple[Dim, Dim]]) -> list[str]:
        """An index split into coordinates along axes of these sizes, each times its stride."""
        merged: list[tuple[Dim, Dim]] = []
        for position, (size, stride) in enumerate(axes):
            if merged and merged[-1][1] == size * stride:
                merged[-1] = merged[-1][0] * size, stride
            elif size != 1 or position == 0:
                merged.append((size, stride))
        terms = []
        for position, (size, stride) in enumerate(merged):
            if stride:
                term, inner = index, product(size for size, _ in merged[position + 1 :])
                if inner != 1:
                    term = self.quotient(term, inner)
                if position:
                    term = f"{self._divide(term, size)}[1]" if is_free(size) else f"{term} % {size}"
                terms.append(term if stride == 1 else f"{term} * {self.size(stride)}")
        return terms
