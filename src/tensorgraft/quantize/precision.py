"""Gives each tensor of a program a type, and converts where a convolution needs another.

A layer's precision is the least precision of what it reads, so a tensor is as precise as its most demanding
reader. Inputs, outputs and values that no convolution writes or reads keep the model's type.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from tensorgraft.layers.expression import Load
from tensorgraft.layers.layer import Conv, Layer, Pointwise
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import BFLOAT16, FLOAT16, FLOAT32, INT8, Tensor
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.fixed import FixedScales
from tensorgraft.quantize.links import convolving, passes_values
from tensorgraft.quantize.scheme import Scheme

Precision = Literal["fp32", "fp16", "bf16", "int8"]
DType = np.dtype[Any]

# From the narrowest range to the widest.
DTYPES: Mapping[Precision, DType] = {"int8": INT8, "fp16": FLOAT16, "bf16": BFLOAT16, "fp32": FLOAT32}

# Products of one row a sample, such as squeeze-and-excitation, have no pixels over which errors cancel, and
# take next to no time. They stay in float while they are this small, singly and together.
_TINY_WEIGHTS = 1 << 20
_TINY_SHARE = 0.04

_FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Precisions:
    """An override on any node of a fused layer holds for the whole layer."""

    default: Precision | None  # None keeps the model's own types
    overrides: Mapping[str, Precision] = field(default_factory=dict)  # by node name


def assign_types(
    program: Program, precisions: Precisions, scheme: Scheme, scales: Calibration | FixedScales
) -> Program:
    """The program with new types, but with no encodings yet and its weights as they were."""
    computing = _layer_types(program, precisions, scheme, scales)
    convolved = _leading_to_convs(program)
    beside_conv = convolved | {layer.output for layer in program.layers if isinstance(layer, Conv)}
    tensors = dict(program.tensors)
    wanted: dict[str, DType] = {}
    for layer in reversed(program.layers):
        name, tensor = layer.output, tensors[layer.output]
        # Unless a convolution rounds it anyway, a result is kept as precise as it was computed.
        demands = [] if name in convolved else [computing[layer]]
        for reader in program.readers[name]:
            demands.append(computing[reader])
            if passes_values(reader) or (isinstance(reader, Pointwise) and name not in beside_conv):
                demands.append(wanted[reader.output])
        wanted[name] = _widest(demands)
        needless = name in program.outputs or (name not in convolved and _one_pixel(tensor))
        if wanted[name] == INT8 and (needless or not scales.covers(tensor)):
            wanted[name] = DTYPES[scheme.float_precision]
        if wanted[name] == FLOAT16 and precisions.default == "int8" and _overflows(tensor, scales):
            wanted[name] = FLOAT32
        narrows = name in beside_conv or (wanted[name] == INT8 and scheme.integer_operators)
        if narrows and name not in program.outputs:
            tensors[name] = replace(tensor, dtype=wanted[name])
    return _with_conversions(replace(program, tensors=tensors), computing)


def _layer_types(
    program: Program, precisions: Precisions, scheme: Scheme, scales: Calibration | FixedScales
) -> dict[Layer, DType]:
    tiny = _tiny(program)
    types = {}
    for layer in program.layers:
        source = program.tensors[layer.reads[0]]
        own = source.dtype if source.dtype in DTYPES.values() else FLOAT32  # pixels come as uint8
        pinned = [DTYPES[precisions.overrides[node]] for node in layer.nodes if node in precisions.overrides]
        dtype = _widest(pinned or [DTYPES[precisions.default] if precisions.default else own])
        if isinstance(layer, Conv):
            if dtype == INT8 and (not scales.covers(source) or (layer in tiny and not pinned)):
                dtype = FLOAT32 if _overflows(source, scales) else DTYPES[scheme.float_precision]
            if dtype == FLOAT16 and max(layer.weight.max(), -layer.weight.min()) > _FLOAT16_MAX:
                dtype = own
        types[layer] = dtype
    return types


def _overflows(tensor: Tensor, scales: Calibration | FixedScales) -> bool:
    """Whether calibration saw the tensor come near the end of fp16, which int8 would have held."""
    seen = scales.statistics.get(tensor.origin) if isinstance(scales, Calibration) else None
    return seen is not None and seen.largest > _FLOAT16_MAX / 2


def _tiny(program: Program) -> set[Layer]:
    convs = [layer for layer in program.layers if isinstance(layer, Conv)]
    small = [c for c in convs if _one_pixel(program.tensors[c.input]) and c.weight.size <= _TINY_WEIGHTS]
    small.sort(key=program.macs)
    budget = _TINY_SHARE * sum(map(program.macs, convs))
    totals = accumulate(map(program.macs, small))
    return {conv for conv, total in zip(small, totals, strict=True) if total <= budget}


def _one_pixel(tensor: Tensor) -> bool:
    return tensor.image[1:3] == (1, 1)


def _leading_to_convs(program: Program) -> set[str]:
    """The inputs of convolutions, and the tensors whose values are passed on to one."""
    names = {name for name in program.tensors if convolving(program, name)}
    for layer in reversed(program.layers):
        if passes_values(layer) and layer.output in names:
            names.update(layer.reads)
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
