"""Writing one elementwise Triton function of `row` and `channel`, and collecting the operands it reads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import Formula, Number, Packed, Source, Stored, Supplied
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.scales import Affine, Factor
from tensorgraft.ir.expression import Parameter

WIDEST_TILE = 256


def per_channel(values: NDArray[Any]) -> Packed:
    """Values along the last axis, padded so that a tile starting at any channel may read them unmasked."""
    padding = round_up(values.shape[-1], 16) + WIDEST_TILE - values.shape[-1]
    return Packed(np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)]))


def strides_of(shape: Sequence[int], pitch: int) -> list[int]:
    return [math.prod(shape[axis + 1 : -1]) * pitch for axis in range(len(shape) - 1)] + [1]


class FormulaWriter:
    """A function evaluated over `shape`: `row` indexes the axes before `split`, and `channel` the rest.

    Each method appends lines to the function, and returns the source text of a value.
    """

    def __init__(self, storage: Storage, shape: tuple[int, ...], split: int, *, exact: bool) -> None:
        self.storage, self.shape, self.split, self.exact = storage, shape, split, exact
        self._lines: list[str] = []
        self._loaded: dict[tuple[Stored | Packed, str, str], str] = {}
        self._vectors: list[Packed] = []
        self._operands: list[Stored | Packed | Number] = []

    def returning(self, value: str) -> Formula:
        head = "def formula(result, side, vectors, operands, row, channel, mask, exists):"
        text = "\n    ".join([head, *self._lines, f"return {value}\n"])
        supplied = any(isinstance(vector, Supplied) for vector in self._vectors)
        return Formula(Source(text), tuple(self._vectors), tuple(self._operands), supplied)

    def assign(self, code: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {code}")
        return name

    def operand(self, operand: Stored | Packed | Number | int) -> str:
        if isinstance(operand, int):
            return str(operand)
        self._operands.append(operand)
        return f"operands[{len(self._operands) - 1}]"

    def size(self, value: int) -> str:
        return self.operand(self.storage.size(value))

    def load(self, pointer: Stored | Packed, address: str, mask: str = "mask") -> str:
        if (key := (pointer, address, mask)) not in self._loaded:
            self._loaded[key] = self.assign(f"gather({self.operand(pointer)}, {address}, {mask})")
        return self._loaded[key]

    def constant(self, factor: Factor) -> str:
        value = np.asarray(factor, np.float32)
        if value.ndim > 1:
            address = self.broadcast(value.shape, value.shape[-1], repeats=True)
            return self.load(Packed(np.ascontiguousarray(value)), address)
        if not value.any():
            return self.assign("real(0.0)")
        # Ratios of scales that are equal by design differ in their last bits.
        if value.ndim == 0 or np.allclose(value, value[0], rtol=0 if self.exact else 5e-7, atol=0):
            return self.operand(Number(float(value.flat[0])))
        self._vectors.append(per_channel(np.tile(value, math.prod(self.shape[self.split : -1]))))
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

    def broadcast(self, shape: tuple[int, ...], pitch: int, *, repeats: bool) -> str:
        """The offset in an array that broadcasts to this function's shape."""
        strides = strides_of(shape, pitch)
        grows = self.storage.program.batched and not repeats
        kept = [size > 1 or (axis == 0 and grows) for axis, size in enumerate(shape)]
        return self.address([s if keep else 0 for s, keep in zip(strides, kept, strict=True)], repeats)

    def coordinate(self, axis: int) -> str:
        return self.assign(self.address([int(other == axis) for other in range(len(self.shape))]))

    def address(self, strides: Sequence[int], repeats: bool = False) -> str:
        """The sum of each coordinate times its stride."""
        return self.split_address(list(zip(self.shape, strides, strict=True)), self.split, repeats)

    def split_address(self, axes: Sequence[tuple[int, int]], split: int, repeats: bool) -> str:
        """As `address`, for other axes with the same number of rows before `split`."""
        terms = self.terms("row", axes[:split], repeats) + self.terms("channel", axes[split:], False)
        return " + ".join(terms) or "row * 0"

    def terms(self, index: str, axes: Sequence[tuple[int, int]], repeats: bool) -> list[str]:
        """An index split into coordinates along axes of these sizes, each times its stride.

        The index outgrows the first axis with the batch; it wraps around if the array `repeats`.
        """
        merged: list[tuple[int, int]] = []
        for position, (size, stride) in enumerate(axes):
            if merged and merged[-1][1] == size * stride:
                merged[-1] = merged[-1][0] * size, stride
            elif size > 1 or position == 0:
                merged.append((size, stride))
        terms = []
        for position, (size, stride) in enumerate(merged):
            if stride:
                term, inner = index, math.prod(size for size, _ in merged[position + 1 :])
                if inner > 1:
                    term += f" // {self.size(inner)}"
                if position or repeats:
                    term += f" % {self.size(size)}"
                terms.append(term if stride == 1 else f"{term} * {self.size(stride)}")
        return terms
