"""Turns a fused floating-point program into one of reduced precision."""

from dataclasses import replace

from tensorgraft.layers.layer import Conv, Layer
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import Tensor
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.encodings import choose_encodings
from tensorgraft.quantize.fixed import FixedScales
from tensorgraft.quantize.precision import Precisions, assign_types
from tensorgraft.quantize.ranges import Method
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.quantize.weights import round_weights


def quantize(
    program: Program,
    precisions: Precisions,
    calibration: Calibration | FixedScales | None,
    scheme: Scheme,
    method: Method = "auto",
) -> Program:
    """The program in these precisions. A tensor of which `calibration` says nothing stays in float."""
    source = calibration or FixedScales({})
    program = assign_types(program, precisions, scheme, source)
    if isinstance(source, Calibration):
        encodings = choose_encodings(program, source, scheme, method)
    else:
        encodings = source.encodings(program, scheme)
    tensors = {
        name: replace(tensor, encoding=encodings.get(name)) for name, tensor in program.tensors.items()
    }
    layers = tuple(
        _with_weights_for(layer, tensors[layer.input], source) if isinstance(layer, Conv) else layer
        for layer in program.layers
    )
    return replace(program, tensors=tensors, layers=layers)


def _with_weights_for(layer: Conv, tensor: Tensor, source: Calibration | FixedScales) -> Layer:
    if tensor.encoding is None:
        return replace(layer, weight=layer.weight.astype(tensor.dtype, copy=False))
    if isinstance(source, Calibration):
        return round_weights(layer, tensor.encoding.scale, mean=source.of(tensor).mean)
    return round_weights(layer, tensor.encoding.scale, given=source.weights.get(layer.nodes[0]))
