"""Turns a fused floating-point program into one of reduced precision."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import Conv, Copy, Layer, Lookup
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, INT8, Encoding, Tensor
from tensorgraft.quantize import outliers
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.interchange.fixed import FixedScales
from tensorgraft.quantize.links import keeps_channels
from tensorgraft.quantize.noise import better_in_float8, noisiest, unbounded
from tensorgraft.quantize.precision import FLOAT16_MAX, Precisions, assign_types, worth_sparing
from tensorgraft.quantize.scaling import float8
from tensorgraft.quantize.scaling.encodings import choose_encodings
from tensorgraft.quantize.scaling.ranges import Method
from tensorgraft.quantize.scaling.weights import round_weights
from tensorgraft.quantize.scheme import Scheme

_LARGE_TABLE = 1 << 16  # elements
_FLOAT16_NORMAL = 2.0**-14  # the least number with all of its bits


def quantize(
    program: Program,
    precisions: Precisions,
    calibration: Calibration | FixedScales | None,
    scheme: Scheme,
    method: Method = "auto",
) -> Program:
    """The program in these precisions. A tensor of which `calibration` says nothing stays in float."""
    source = calibration or FixedScales({})
    # While types are chosen, int8 means a quantized tensor, so the model's own int8 goes by another name.
    own = {name: tensor for name, tensor in program.tensors.items() if tensor.dtype == INT8}
    aside = {name: replace(tensor, dtype=np.dtype(np.int16)) for name, tensor in own.items()}
    program = replace(program, tensors={**program.tensors, **aside}) if own else program
    if precisions.outliers and all(x.is_product for x in program.layers if isinstance(x, Conv)):
        scheme = replace(scheme, zero_points="channel")  # a product's bias absorbs them on any backend
    if precisions.wide:
        scheme = replace(scheme, float_precision="fp32")
    if isinstance(source, Calibration):
        program = _with_origins_shared(program, source)
        program, encodings = _calibrated(program, precisions, source, scheme, method)
    else:
        program = assign_types(program, precisions, scheme, source, worth_sparing(program))
        encodings = source.encodings(program, scheme)
    tensors = {
        name: replace(tensor, encoding=encodings.get(name)) for name, tensor in program.tensors.items()
    } | own
    program = replace(program, tensors=tensors)
    program = outliers.split_off(program) if precisions.outliers else program
    layers = tuple(
        _with_weights_for(layer, tensors[layer.input], source) if isinstance(layer, Conv) else layer
        for layer in program.layers
    )
    if any(tensor.encoding or tensor.dtype == np.float16 for tensor in tensors.values()):
        layers = tuple(_with_narrow_tables(x, precisions) if isinstance(x, Lookup) else x for x in layers)
    return replace(program, layers=layers)


def _with_origins_shared(program: Program, calibration: Calibration) -> Program:
    """A product's result that is only reshaped, as from tokens to an image, has the reshape's statistics."""
    tensors = dict(program.tensors)
    for layer in program.layers:
        if (
            isinstance(layer, Copy)
            and keeps_channels(program, layer)
            and program.readers[layer.input] == [layer]
        ):
            source, moved = tensors[layer.input], tensors[layer.output]
            product = isinstance(program.writer.get(layer.input), Conv) and layer.input not in program.outputs
            if product and calibration.covers(moved) and not calibration.covers(source):
                tensors[layer.input] = replace(source, origin=moved.origin)
    return replace(program, tensors=tensors)


def _calibrated(
    program: Program, precisions: Precisions, calibration: Calibration, scheme: Scheme, method: Method
) -> tuple[Program, dict[str, Encoding]]:
    def encoded(spared: set[Layer], in_float8: set[Layer]) -> tuple[Program, dict[str, Encoding]]:
        typed = assign_types(program, precisions, scheme, calibration, spared, in_float8)
        floats = {
            name: float8.encoding(calibration.of(tensor), scheme)
            for name, tensor in typed.tensors.items()
            if tensor.dtype == FLOAT8
        }
        return typed, choose_encodings(typed, calibration, scheme, method) | floats

    # Lowering leaves weights as transposed views, which each step below would copy anew.
    dense = (
        replace(layer, weight=np.ascontiguousarray(layer.weight)) if isinstance(layer, Conv) else layer
        for layer in program.layers
    )
    program = replace(program, layers=tuple(dense)) if precisions.bits == 8 else program
    heavy = unbounded(program, calibration) if (precisions.default, method) == ("int8", "auto") else set()
    tiny = worth_sparing(program) | heavy
    first = encoded(tiny, set())
    spared = worth_sparing(program, noisiest(*first, calibration)) | heavy
    better = better_in_float8(*first, calibration) if precisions.mixed and scheme.float8 else []
    return first if spared == tiny and not better else encoded(spared, {program.writer[n] for n in better})


def _with_narrow_tables(layer: Lookup, precisions: Precisions) -> Lookup:
    """Below 32 bits, a large embedding table is stored in float16, if every row keeps its precision."""

    def narrowed(table: NDArray[Any]) -> NDArray[Any]:
        if table.dtype != np.float32 or table.size < _LARGE_TABLE:
            return table
        largest = np.maximum(table.max(axis=1), -table.min(axis=1))
        fits = (largest == 0) | ((largest > _FLOAT16_NORMAL) & (largest < FLOAT16_MAX))
        return table.astype(np.float16) if fits.all() else table

    kept = precisions.default in (None, "fp32") or "fp32" in map(precisions.overrides.get, layer.nodes)
    return layer if kept else replace(layer, tables=tuple(map(narrowed, layer.tables)))


def _with_weights_for(layer: Conv, tensor: Tensor, source: Calibration | FixedScales) -> Layer:
    if tensor.encoding is None:
        return replace(layer, weight=layer.weight.astype(tensor.dtype, copy=False))
    seen = source.of(tensor) if isinstance(source, Calibration) else None
    if tensor.dtype == FLOAT8:
        return float8.round_weights(layer, tensor.encoding.scale, seen)
    given = source.weights.get(layer.nodes[0]) if isinstance(source, FixedScales) else None
    return round_weights(layer, tensor.encoding.scale, seen, given)
