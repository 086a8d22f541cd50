"""Takes outlier columns out of int8 products, and adds them in float in the epilogue.

Trained transformers route their massive activations through a few weights that are hundreds of times larger
than the rest of their rows. One scale for the row then rounds all of its other weights to 0. Those weights
share one or two input channels, so a rank-1 update for each restores the row and keeps the GEMM in int8.
"""

from dataclasses import replace

import numpy as np

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Constant, Expression, Load, Result, apply, substitute
from tensorgraft.ir.layer import Conv, Layer, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import INT8, Encoding, unused_name
from tensorgraft.quantize.statistics import Floats

_MOST_COLUMNS = 2
_WORTHWHILE = 1.5  # how many times less rounding noise the other weights must get, for each column
_NARROWEST = 64  # channels. In a narrower product the update is a good part of the work


def split_off(program: Program) -> Program:
    """The program with such columns split off. Its tensors have encodings, and its weights are floats."""
    tensors, layers = dict(program.tensors), list[Layer]()
    for layer in program.layers:
        source = tensors[layer.input] if isinstance(layer, Conv) and layer.is_product else None
        if not (isinstance(layer, Conv) and source and source.dtype == INT8 and source.encoding):
            layers.append(layer)
            continue
        matrix, encoding = layer.weight[:, 0, 0].astype(np.float32), source.encoding
        same_rows = source.shape[:-1] == tensors[layer.output].shape[:-1]
        result: Expression = RESULT
        for column in outlier_columns(matrix * encoding.scale) if same_rows else ():
            name = unused_name(f"{layer.input}[{column}]", tensors)
            own = Encoding(encoding.scale[[column]], encoding.zero[[column]])
            tensors[name] = replace(source, shape=(*source.shape[:-1], 1), origin=None, encoding=own)
            axes = (*[None] * (len(source.shape) - 1), Taps(np.array([[column]], np.int32)))
            layers.append(Resample(nodes=(), output=name, input=layer.input, axes=axes))
            result = apply("Add", result, apply("Mul", Load(name), Constant(matrix[:, column].copy())))
            matrix[:, column] = 0
        layers.append(layer if result is RESULT else _with_result(layer, matrix, result))
    return replace(program, tensors=tensors, layers=tuple(layers))


def outlier_columns(weight: Floats) -> list[int]:
    """The columns that set so many rows' scales, so high, that they are better left out."""
    sizes, found = np.abs(weight), list[int]()
    while len(found) < _MOST_COLUMNS and sizes.shape[1] >= _NARROWEST:
        second, peak = np.square(np.partition(sizes, -2, axis=1)[:, -2:].T, dtype=np.float64)
        saved = np.bincount(sizes.argmax(axis=1), peak - second)
        if peak.sum() <= _WORTHWHILE * (peak.sum() - saved.max()):
            break
        found.append(int(saved.argmax()))
        sizes[:, found[-1]] = 0
    return found


def _with_result(layer: Conv, matrix: Floats, result: Expression) -> Conv:
    epilogue = substitute(layer.epilogue, lambda leaf: result if isinstance(leaf, Result) else leaf)
    return replace(layer, weight=matrix[:, None, None], epilogue=epilogue)
