"""Generating a kernel's epilogue from a layer's expression.

The generated function takes stored values and gives the value to store. Scales and zero points fold into
a few multiply-adds, and are passed at run time, so that layers of one shape share a kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cuda.arguments import Number, Output, Packed, Source, Stored
from tensorgraft.backends.cuda.storage import Storage, round_up
from tensorgraft.layers.expression import Apply, Constant, Expression, Load, Result, loads
from tensorgraft.layers.layer import Conv, Copy, Layer
from tensorgraft.layers.tensor import FLOAT32, INT8, Tensor

WIDEST_TILE = 256

_TEMPLATES = {
    "Add": "{} + {}", "Sub": "{} - {}", "Mul": "{} * {}", "Div": "{} / {}",
    "Max": "maximum({}, {})", "Min": "minimum({}, {})", "Neg": "{} * -1.0", "Abs": "tl.abs({})",
    "Exp": "tl.exp({})", "Log": "tl.log({})", "Sqrt": "tl.sqrt({})", "Sigmoid": "tl.sigmoid({})",
    "Tanh": "tanh({})", "Erf": "tl.erf({})", "Floor": "tl.floor({})", "Ceil": "tl.ceil({})",
}  # fmt: skip

Factor = float | NDArray[Any]  # one number, or one for each channel


@dataclass(frozen=True)
class Affine:
    """`value * scale + offset`."""

    scale: Factor = 1.0
    offset: Factor = 0.0


def decoding(tensor: Tensor) -> Affine:
    """From a tensor's stored values to real ones."""
    if tensor.encoding is None:
        return Affine()
    scale = tensor.encoding.scale.astype(np.float64)
    return Affine(scale, -tensor.encoding.zero * scale)


def per_channel(values: NDArray[Any]) -> Packed:
    """Values along the last axis, padded so that a tile starting at any channel may read them unmasked."""
    padding = round_up(values.shape[-1], 16) + WIDEST_TILE - values.shape[-1]
    return Packed(np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)]))


def output(storage: Storage, layer: Layer, result: Affine | None = None) -> Output:
    """The layer's output and epilogue. `result` takes what its kernel computes to real numbers."""
    program, name = storage.program, layer.output
    tensor = program.tensors[name]
    writer = _Writer(storage, layer, result or Affine())
    if tensor.encoding is None:
        value = writer.real(layer.epilogue)
    else:
        encode = Affine(1 / tensor.encoding.scale.astype(np.float64), tensor.encoding.zero)
        value = writer.encoded(layer.epilogue, encode)
    lines = ["def finish(result, side, vectors, operands, row, channel, mask):", *writer.lines]
    multiplied = any(
        isinstance(r, Conv) and r.input == name and not r.depthwise for r in program.readers[name]
    )
    channels = storage.channel_size(name, tensor.channels)
    padded = isinstance(channels, Number) or channels < storage.pitch(name)
    return Output(
        *storage.rows(name),
        channels=channels,
        side=storage.rows(writer.side) if writer.side else None,
        vectors=tuple(writer.vectors),
        operands=tuple(writer.operands),
        finish=Source("\n    ".join([*lines, f"return {value}\n"])),
        zero_fill=tensor.dtype != INT8 and name not in storage.ports and padded,
        tf32=program.tf32 and tensor.dtype == FLOAT32 and multiplied and name not in storage.ports,
    )


class _Writer:
    """Collects the lines of one epilogue, and the arguments they read."""

    def __init__(self, storage: Storage, layer: Layer, result: Affine) -> None:
        self.storage, self.layer, self.result = storage, layer, result
        self.tensors = storage.program.tensors
        self.shape = self.tensors[layer.output].shape
        whole = [name for name in loads(layer.epilogue) if self.tensors[name].shape == self.shape]
        self.side = whole[0] if whole and layer.output not in storage.cells else None
        self.lines: list[str] = []
        self.vectors: list[Packed] = []
        self.operands: list[Stored | Packed | Number] = []
        self._values: dict[Expression | str, str] = {}

    def real(self, node: Expression) -> str:
        """A name for the node's real value."""
        key = node.tensor if isinstance(node, Load) else node
        if key not in self._values:
            if isinstance(node, Apply):
                value = self._assign(_TEMPLATES[node.operator].format(*map(self.real, node.operands)))
            elif isinstance(node, Constant):
                value = self._constant(node.value)
            else:
                stored, decode = self._stored(node)
                value = self._sum([(stored, decode.scale)], decode.offset)
            self._values[key] = value
        return self._values[key]

    def encoded(self, node: Expression, encode: Affine) -> str:
        """A name for the node's value in steps of the int8 output."""
        match node:
            case Apply("Max" | "Min" as operator, (inner, Constant(bound)) | (Constant(bound), inner)):
                if bound.ndim < 2:
                    value, limit = self.encoded(inner, encode), bound * encode.scale + encode.offset
                    saturates = np.all(limit < -127.5) if operator == "Max" else np.all(limit > 126.5)
                    if saturates:
                        return value
                    return self._assign(_TEMPLATES[operator].format(value, self._constant(limit)))
        terms, offset = [], encode.offset
        for term in _addends(node):
            if isinstance(term, Result | Load):
                stored, decode = self._stored(term)
                terms.append((stored, decode.scale * encode.scale))
                offset = offset + decode.offset * encode.scale
            else:
                terms.append((self.real(term), encode.scale))
        return self._sum(terms, offset)

    def _assign(self, code: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {code}")
        return name

    def _operand(self, operand: Stored | Packed | Number | int) -> str:
        if isinstance(operand, int):
            return str(operand)
        self.operands.append(operand)
        return f"operands[{len(self.operands) - 1}]"

    def _sum(self, terms: Sequence[tuple[str, Factor]], offset: Factor) -> str:
        total = self._constant(offset) if np.any(offset) else None
        for value, factor in terms:
            if np.allclose(factor, 1, rtol=1e-7, atol=0):
                total = self._assign(f"{value} + {total}") if total else value
            elif total:
                total = self._assign(f"fma({value}, {self._constant(factor)}, {total})")
            else:
                total = self._assign(f"{value} * {self._constant(factor)}")
        assert total
        return total

    def _constant(self, factor: Factor) -> str:
        value = np.asarray(factor, np.float32)
        if value.ndim > 1:
            address = self._address(value.shape, value.shape[-1], repeats=True)
            return self._load(Packed(np.ascontiguousarray(value)), address)
        if not value.any():
            return self._assign("tl.zeros((), tl.float32)")
        # Ratios of scales that are equal by design differ in their last bits.
        if value.ndim == 0 or np.allclose(value, value[0], rtol=0 if self._exact else 5e-7, atol=0):
            return self._operand(Number(float(value.flat[0])))
        self.vectors.append(per_channel(value))
        return f"vectors[{len(self.vectors) - 1}]"

    @property
    def _exact(self) -> bool:
        return self.tensors[self.layer.output].encoding is None

    def _stored(self, leaf: Result | Load) -> tuple[str, Affine]:
        """A name for a leaf as it is stored, and the way from there to its real value."""
        if isinstance(leaf, Result):
            return self._copied(self.layer) if isinstance(self.layer, Copy) else ("result", self.result)
        tensor = self.tensors[leaf.tensor]
        if leaf.tensor == self.side:
            return "side", decoding(tensor)
        address = self._address(tensor.shape, self.storage.pitch(leaf.tensor), repeats=False)
        return self._load(self.storage.pointer(leaf.tensor), address), decoding(tensor)

    def _copied(self, copy: Copy) -> tuple[str, Affine]:
        source = self.tensors[copy.input]
        strides = _strides(source.shape, self.storage.pitch(copy.input))
        address = self._reordered(copy, strides, repeats=False)
        value, decode = self._load(self.storage.pointer(copy.input), address), decoding(source)
        if source.encoding is None or (
            copy.order[-1] == len(copy.order) - 1 and source.channels == self.shape[-1]
        ):
            return value, decode
        channel = self._reordered(copy, [0] * (len(strides) - 1) + [1], repeats=True)
        scale, offset = (
            self._load(Packed(np.asarray(f, np.float32)), channel) for f in (decode.scale, decode.offset)
        )
        return self._assign(f"fma({value}, {scale}, {offset})"), Affine()

    def _load(self, pointer: Stored | Packed, address: str) -> str:
        return self._assign(f"gather({self._operand(pointer)}, {address}, mask)")

    def _address(self, shape: tuple[int, ...], pitch: int, repeats: bool) -> str:
        """The offset in an array that broadcasts to the output."""
        strides = [
            stride if size > 1 else 0 for size, stride in zip(shape, _strides(shape, pitch), strict=True)
        ]
        if self.storage.program.batched and not repeats:
            strides[0] = _strides(shape, pitch)[0]
        axes = list(zip(self.shape, strides, strict=True))
        return f"{self._offset('row', axes[:-1], repeats)} + {self._offset('channel', axes[-1:], False)}"

    def _reordered(self, copy: Copy, strides: Sequence[int], repeats: bool) -> str:
        """The offset in a copy's input, were its axes to have these strides."""
        shape = self.tensors[copy.input].shape
        axes = [(shape[axis], strides[axis]) for axis in copy.order]
        for split in reversed(range(int(self.storage.program.batched), len(axes))):
            if math.prod(size for size, _ in axes[split:]) == self.shape[-1]:
                row = self._offset("row", axes[:split], repeats)
                return f"{row} + {self._offset('channel', axes[split:], False)}"
        channels = self._operand(self.storage.size(self.shape[-1]))
        return self._offset(f"(row * {channels} + channel)", axes, repeats)

    def _offset(self, index: str, axes: Sequence[tuple[int, int]], repeats: bool) -> str:
        """Split an index into coordinates along axes of these sizes, and add them up by these strides.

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
                    term += f" // {self._operand(self.storage.size(inner))}"
                if position or repeats:
                    term += f" % {self._operand(self.storage.size(size))}"
                terms.append(term if stride == 1 else f"{term} * {self._operand(self.storage.size(stride))}")
        return " + ".join(terms) or f"{index} * 0"


def _strides(shape: Sequence[int], pitch: int) -> list[int]:
    return [math.prod(shape[axis + 1 : -1]) * pitch for axis in range(len(shape) - 1)] + [1]


def _addends(node: Expression) -> list[Expression]:
    """The two sides of a sum. Deeper sums stay as written: reordering them could cancel."""
    return list(node.operands) if isinstance(node, Apply) and node.operator == "Add" else [node]
