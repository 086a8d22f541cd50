"""Gives each tensor of a program a type, and converts where a product needs another.

A layer's precision is the least precision of what it reads, so a tensor is as precise as its most demanding
reader; tensors that can share a buffer are as precise as the most precise of them. Inputs, outputs and values
that no convolution writes and no product reads keep the model's type.

Two kinds of tensor have 8 bits only where products read them, through a conversion if need be. Fp8 is too
coarse for anything else, and a transformer's residual stream would gather the errors of every layer.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from tensorgraft.ir.axes import Computed, Strided
from tensorgraft.ir.expression import Load, Result, loads
from tensorgraft.ir.layer import (
    Attention,
    Composite,
    Concat,
    Conv,
    ExtraOutput,
    Indexed,
    Iota,
    Layer,
    Lookup,
    MatMul,
    Normalise,
    Opaque,
    Pointwise,
    Pool,
    Recurrent,
    Reduce,
    Resample,
    Take,
)
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, Tensor, unused_name
from tensorgraft.ir.terms import coordinates_read
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.interchange.fixed import FixedScales
from tensorgraft.quantize.links import normalised_tensors, passes_values, sharing_memory
from tensorgraft.quantize.scheme import Scheme

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
DType = np.dtype[Any]

# From the narrowest range to the widest.
DTYPES: Mapping[Precision, DType] = {
    "int8": INT8,
    "fp8": FLOAT8,
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "fp32": FLOAT32,
}
EIGHT_BITS = ("int8", "fp8")
_BYTES = (INT8, FLOAT8)

# Products of one row a sample, such as squeeze-and-excitation, have no pixels over which errors cancel, and
# take next to no time. They stay in float while they are this small, singly and together.
_TINY_WEIGHTS = 1 << 20
_TINY_SHARE = 0.04
_SPARED_SHARE = 0.095  # of those and the noisy products together

FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Precisions:
    """An override on any node of a fused layer holds for the whole layer."""

    default: Precision | None  # None keeps the model's own types
    overrides: Mapping[str, Precision] = field(default_factory=dict)  # by node name
    mixed: bool = False  # whether an int8 product may run in fp8, where that is more exact
    outliers: bool = False  # whether outlier columns of int8 weights are added in float
    wide: bool = False  # whether what stays out of 8 bits is fp32, even where the backend would use fp16

    @property
    def used(self) -> set[Precision | None]:
        return {self.default, *self.overrides.values()}

    @property
    def bits(self) -> int:
        """The narrowest that was asked for, of 8 and 16."""
        return 16 if self.used.isdisjoint(EIGHT_BITS) else 8


def assign_types(
    program: Program,
    precisions: Precisions,
    scheme: Scheme,
    scales: Calibration | FixedScales,
    spared: Collection[Layer],
    in_float8: Collection[Layer] = (),
) -> Program:
    """The program with new types, but with no encodings yet and its weights as they were.

    Unless an override says otherwise, the `spared` layers are not in 8 bits, and those `in_float8` are fp8.
    """
    computing = _layer_types(program, precisions, scheme, scales, spared, in_float8)
    multiplied, normalised = _leading_to_products(program), normalised_tensors(program)
    beside_product = multiplied | _convolved(program) | _added_to_products(program, normalised)
    beside_product |= _relative_biases(program)
    spare = DTYPES[scheme.float_precision]
    groups = sharing_memory(program)
    alone = {group[0] for group in groups if len(group) == 1}
    coordinates = {
        name for x in program.layers if isinstance(x, Indexed) for name in coordinates_read(x.body)
    }
    wanted: dict[str, DType] = {}
    for layer in reversed(program.layers):
        name, tensor, readers = layer.output, program.tensors[layer.output], program.readers[layer.output]
        # Unless a product rounds it anyway, a result is kept as precise as it was computed.
        demands = [] if name in multiplied else [computing[layer]]
        if name in coordinates and tensor.dtype == FLOAT32:  # in 16 bits they would miss by part of a pixel
            demands.append(FLOAT32)
        for reader in readers:
            demands.append(computing[reader])
            if passes_values(reader) or (isinstance(reader, Pointwise) and name not in beside_product):
                demands.append(wanted[reader.output])
        wanted[name] = _widest(demands)
        needless = name in program.outputs or (name not in multiplied and _one_pixel(tensor))
        needless |= any(map(_computes_channels, readers))
        loaded = any(name in loads(reader.epilogue) for reader in readers)
        needless |= isinstance(layer, Indexed)
        if wanted[name] == FLOAT8:
            needless |= loaded or name not in alone or not readers or INT8 in demands
        if wanted[name] in _BYTES and (
            needless or (loaded and name in normalised) or not scales.covers(tensor)
        ):
            wanted[name] = spare
        if wanted[name] == FLOAT16 and precisions.default in EIGHT_BITS and _overflows(tensor, scales):
            wanted[name] = FLOAT32
    tensors = dict(program.tensors)
    opaque = (layer for layer in program.layers if isinstance(layer, Opaque | ExtraOutput))
    kept = {name for layer in opaque for name in (layer.output, *layer.reads)}
    kept |= {layer.output for layer in program.layers if isinstance(layer, Recurrent)}
    for group in groups:
        dtype = _widest(wanted[name] for name in group)
        for name in group:
            exact = tensors[name].dtype.kind in "iu" or tensors[name].dtype == np.float64
            if exact or name in kept:
                continue
            if name in beside_product or (dtype == INT8 and scheme.integer_operators):
                tensors[name] = replace(tensors[name], dtype=dtype)
    settled = beside_product | kept
    for layer in program.layers:
        name = layer.output
        if passes_values(layer) and name in alone and name not in settled:
            tensors[name] = _as_narrow_as(tensors[name], [tensors[source] for source in layer.reads])
    return _with_conversions(replace(program, tensors=tensors), computing)


def _computes_channels(layer: Layer) -> bool:
    """Whether it finds at run time which channels to read, so that their scales cannot be put in order."""
    return isinstance(layer, Resample) and isinstance(layer.axes[-1], Computed | Strided)


def _as_narrow_as(tensor: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Values that were only moved gain nothing from more bits than they had."""
    dtypes = {source.dtype for source in sources}
    exact = tensor.dtype == FLOAT32 and dtypes in ({FLOAT16}, {BFLOAT16})
    return replace(tensor, dtype=sources[0].dtype) if exact else tensor


def _layer_types(
    program: Program,
    precisions: Precisions,
    scheme: Scheme,
    scales: Calibration | FixedScales,
    spared: Collection[Layer],
    in_float8: Collection[Layer],
) -> dict[Layer, DType]:
    spare = DTYPES[scheme.float_precision]
    types = {}
    for layer in program.layers:
        held = [program.tensors[name] for name in _factors(layer) or (*layer.reads, layer.output)]
        own = next((tensor.dtype for tensor in held if tensor.dtype in (FLOAT16, BFLOAT16)), FLOAT32)
        pinned = [DTYPES[precisions.overrides[node]] for node in layer.nodes if node in precisions.overrides]
        default = "fp8" if layer in in_float8 else precisions.default
        dtype = _widest(pinned or [DTYPES[default] if default else own])
        if isinstance(layer, Conv):
            able = scales.covers(held[0]) and (dtype != FLOAT8 or (scheme.float8 and layer.groups == 1))
            if dtype in _BYTES and (not able or (layer in spared and not pinned)):
                dtype = FLOAT32 if _overflows(held[0], scales) else spare
            if dtype == FLOAT16 and max(layer.weight.max(), -layer.weight.min()) > FLOAT16_MAX:
                dtype = own
        elif isinstance(layer, Opaque | ExtraOutput):
            dtype = own
        elif dtype == FLOAT8 or (dtype == INT8 and not _takes_int8(program, layer, scheme)):
            dtype = spare
        types[layer] = dtype
    return types


def _overflows(tensor: Tensor, scales: Calibration | FixedScales) -> bool:
    """Whether calibration saw the tensor come near the end of fp16, which 8 bits would have held."""
    recorded = isinstance(scales, Calibration) and tensor.origin and scales.statistics.get(tensor.origin)
    return bool(recorded and recorded.largest > FLOAT16_MAX / 2)


def _takes_int8(program: Program, layer: Layer, scheme: Scheme) -> bool:
    """Softmax and normalisation magnify rounding errors, so what is reduced stays in float.

    The exception is a window's result where integer operators store nothing but int8.
    """
    steps = layer.steps.layers if isinstance(layer, Composite) else (layer,)
    if not any(isinstance(step, Reduce | Normalise) for step in steps):
        joins_stream = isinstance(layer, Pointwise) and any(
            isinstance(reader, Normalise) for reader in program.readers[layer.output]
        )
        return not (
            joins_stream or isinstance(layer, Attention | Indexed | Iota | Lookup | MatMul | Recurrent | Take)
        )
    writer = program.writer.get(layer.reads[0])
    return scheme.integer_operators and isinstance(writer, Conv) and writer.window.taps > 1


def _factors(layer: Layer) -> tuple[str, ...]:
    """The tensors that must have the very type that the layer computes in."""
    if isinstance(layer, MatMul):
        return layer.left, layer.right
    if isinstance(layer, Attention):
        return layer.query, layer.key, layer.value
    return (layer.input,) if isinstance(layer, Conv | Recurrent) else ()


def worth_sparing(program: Program, noisy: Sequence[str] = ()) -> set[Layer]:
    """The tiny products, and as many writers of the `noisy` tensors as little work allows."""
    convs = [layer for layer in program.layers if isinstance(layer, Conv)]
    small = [c for c in convs if _one_pixel(program.tensors[c.input]) and c.weight.size <= _TINY_WEIGHTS]
    small.sort(key=program.macs)
    work = sum(map(program.macs, convs))
    totals = accumulate(map(program.macs, small))
    spared: set[Layer] = {c for c, total in zip(small, totals, strict=True) if total <= _TINY_SHARE * work}
    for layer in map(program.writer.__getitem__, noisy):
        if sum(map(program.macs, spared | {layer})) <= _SPARED_SHARE * work:
            spared.add(layer)
    return spared


def _one_pixel(tensor: Tensor) -> bool:
    return tensor.image[1:3] == (1, 1)


def _leading_to_products(program: Program) -> set[str]:
    """The factors of products, and the tensors whose values are passed on to one."""
    return _passed_on_to(program, {name for layer in program.layers for name in _factors(layer)})


def _added_to_products(program: Program, normalised: set[str]) -> set[str]:
    """The parts of a residual stream: what products load, if a normalisation reads or writes it.

    The upsampled partial sums of a product are alike.
    """
    among = normalised | {name for x in program.layers if isinstance(x, Normalise) for name in x.reads}
    among |= {
        x.output for x in program.layers if isinstance(x, Resample) and not program.tensors[x.output].origin
    }
    convs = (layer for layer in program.layers if isinstance(layer, Conv))
    return _passed_on_to(program, {name for conv in convs for name in loads(conv.epilogue)} & among)


def _relative_biases(program: Program) -> set[str]:
    """The results of products that are only moved on their way to an attention's mask, and those moves."""
    masks = (layer.mask for layer in program.layers if isinstance(layer, Attention) and layer.mask)
    leading, names = _passed_on_to(program, {name for mask in masks for name in loads(mask)}), set[str]()
    for layer in program.layers:
        multiplies = isinstance(layer, MatMul) and isinstance(layer.epilogue, Result)
        if layer.output in leading and (
            multiplies or (passes_values(layer) and names.issuperset(layer.reads))
        ):
            names.add(layer.output)
    return names


def _passed_on_to(program: Program, names: set[str]) -> set[str]:
    for layer in reversed(program.layers):
        if passes_values(layer) and layer.output in names:
            names.update(layer.reads)
    return names


def _convolved(program: Program) -> set[str]:
    """The results of convolutions, and the tensors that join or cut nothing but those, pooled or not."""
    names: set[str] = set()
    features: set[str] = set()
    for layer in program.layers:
        if isinstance(layer, Conv):
            names.add(layer.output)
            features.add(layer.output)
        elif (passes_values(layer) or isinstance(layer, Pool)) and features.issuperset(layer.reads):
            features.add(layer.output)
            if isinstance(layer, Concat | Resample):
                names.update((*layer.reads, layer.output))
    return names


def _widest(dtypes: Iterable[DType]) -> DType:
    return max(dtypes, key=list(DTYPES.values()).index)


def _with_conversions(program: Program, computing: Mapping[Layer, DType]) -> Program:
    tensors = dict(program.tensors)
    layers: list[Layer] = []
    converted: dict[tuple[str, DType], str] = {}
    for layer in program.layers:
        dtype = computing[layer]
        for factor in _factors(layer):
            if tensors[factor].dtype != dtype and (factor, dtype) not in converted:
                name = unused_name(f"{factor}@{dtype.name}", tensors)
                converted[factor, dtype] = name
                tensors[name] = replace(tensors[factor], dtype=dtype)
                layers.append(Pointwise(nodes=(), output=name, epilogue=Load(factor)))
        layers.append(_with_factors(layer, [converted.get((name, dtype), name) for name in _factors(layer)]))
    return replace(program, tensors=tensors, layers=tuple(layers))


def _with_factors(layer: Layer, names: Sequence[str]) -> Layer:
    if isinstance(layer, MatMul):
        return replace(layer, left=names[0], right=names[1])
    if isinstance(layer, Attention):
        return replace(layer, query=names[0], key=names[1], value=names[2])
    return replace(layer, input=names[0]) if isinstance(layer, Conv | Recurrent) else layer
