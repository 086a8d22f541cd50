"""Gives each tensor of a program a type, and converts where a convolution needs another.

A layer's precision is the least precision of what it reads, so a tensor is as precise as its most demanding
reader. Inputs, outputs and values that only pass between pointwise layers keep the model's type.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tensorgraft.layers.expression import Load, Result
from tensorgraft.layers.layer import Conv, Copy, Layer, Pointwise, Pool
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import BFLOAT16, FLOAT16, FLOAT32, INT8, Tensor
from tensorgraft.quantize.scheme import Scheme

Precision = Literal["fp32", "fp16", "bf16", "int8"]
DType = np.dtype[Any]

# From the narrowest range to the widest.
DTYPES: Mapping[Precision, DType] = {"int8": INT8, "fp16": FLOAT16, "bf16": BFLOAT16, "fp32": FLOAT32}

# Products of one row a sample, such as squeeze-and-excitation, have no pixels over which errors cancel, and
# take next to no time. They stay in float while they are this small, singly and together.
_TINY_WEIGHTS = 1 << 20
_TINY_SHARE = 0.04


@dataclass(frozen=True)
class Precisions:
    """An override on any node of a fused layer holds for the whole layer."""

    default: Precision | None  # None keeps the model's own types
    overrides: Mapping[str, Precision] = field(default_factory=dict)  # by node name


def assign_types(
    program: Program, precisions: Precisions, scheme: Scheme, encodable: Callable[[Tensor], bool]
) -> Program:
    """The program with new types, but with no encodings yet and its weights as they were."""
    spare = DTYPES[scheme.float_precision]
    computing = _layer_types(program, precisions, spare, encodable)
    beside_window = _beside_windows(program)
    tensors = dict(program.tensors)
    wanted: dict[str, DType] = {}

    def demand(reader: Layer, name: str) -> DType:
        hands_on = passes_values(reader) or name not in beside_window
        return _widest([computing[reader], wanted[reader.output]] if hands_on else [computing[reader]])

    for layer in reversed(program.layers):
        name, readers = layer.output, program.readers[layer.output]
        demands = [demand(reader, name) for reader in readers]
        # Unless a convolution rounds it anyway, a result is kept as precise as it was computed.
        if not _feeds_conv(program, name):
            demands += [
                computing[layer],
                spare if computing[layer] == INT8 and _one_pixel(tensors[name]) else INT8,
            ]
        dtype = _widest(demands)
        if dtype == INT8 and (name in program.outputs or not encodable(tensors[name])):
            dtype = spare
        wanted[name] = dtype
        narrows = name in beside_window or (dtype == INT8 and scheme.integer_operators)
        if narrows and name not in program.outputs:
            tensors[name] = replace(tensors[name], dtype=dtype)
    return _with_conversions(replace(program, tensors=tensors), computing)


def passes_values(layer: Layer) -> bool:
    """Whether each element that the layer stores is one that it read."""
    selects = isinstance(layer, Copy) or (isinstance(layer, Pool) and layer.kind == "max")
    return selects and isinstance(layer.epilogue, Result)


def _layer_types(
    program: Program, precisions: Precisions, spare: DType, encodable: Callable[[Tensor], bool]
) -> dict[Layer, DType]:
    tiny = _tiny(program)
    types = {}
    for layer in program.layers:
        own = program.tensors[layer.reads[0]].dtype
        pinned = [DTYPES[precisions.overrides[node]] for node in layer.nodes if node in precisions.overrides]
        dtype = _widest(pinned or [DTYPES[precisions.default] if precisions.default else own])
        if isinstance(layer, Conv):
            if dtype == INT8 and (
                (layer in tiny and not pinned) or not encodable(program.tensors[layer.input])
            ):
                dtype = spare
            if dtype == FLOAT16 and max(layer.weight.max(), -layer.weight.min()) > ml_dtypes.finfo(dtype).max:
                dtype = own
        types[layer] = dtype
    return types


def _tiny(program: Program) -> set[Layer]:
    budget = _TINY_SHARE * sum(map(program.macs, program.layers))
    tiny: set[Layer] = set()
    for layer in sorted(program.layers, key=program.macs):
        if (
            isinstance(layer, Conv)
            and _one_pixel(program.tensors[layer.input])
            and layer.weight.size <= _TINY_WEIGHTS
        ):
            budget -= program.macs(layer)
            if budget >= 0:
                tiny.add(layer)
    return tiny


def _one_pixel(tensor: Tensor) -> bool:
    return tensor.image[1:3] == (1, 1)


def _feeds_conv(program: Program, name: str) -> bool:
    return any(
        reader.input == name
        if isinstance(reader, Conv)
        else passes_values(reader) and _feeds_conv(program, reader.output)
        for reader in program.readers[name]
    )


def _beside_windows(program: Program) -> set[str]:
    """The tensors that a convolution or a pool takes in or writes, and the plain copies that lead to one."""
    names = set()
    for layer in reversed(program.layers):
        if isinstance(layer, Conv | Pool):
            names |= {layer.input, layer.output}
        elif isinstance(layer, Copy) and passes_values(layer) and layer.output in names:
            names.add(layer.input)
    return names


def _widest(dtypes: Iterable[DType]) -> DType:
    return max(dtypes, key=list(DTYPES.values()).index)


def _with_conversions(program: Program, computing: Mapping[Layer, DType]) -> Program:
    tensors = dict(program.tensors)
    layers: list[Layer] = []
    converted: dict[tuple[str, DType], str] = {}
    for layer in program.layers:
        dtype = computing[layer]
        if isinstance(layer, Conv) and tensors[layer.input].dtype != dtype:
            if (layer.input, dtype) not in converted:
                name = f"{layer.input}@{dtype.name}"
                while name in tensors:
                    name += "'"
                converted[layer.input, dtype] = name
                tensors[name] = replace(tensors[layer.input], dtype=dtype)
                layers.append(Pointwise(nodes=(), output=name, epilogue=Load(layer.input)))
            layer = replace(layer, input=converted[layer.input, dtype])
        layers.append(layer)
    return replace(program, tensors=tensors, layers=tuple(layers))
