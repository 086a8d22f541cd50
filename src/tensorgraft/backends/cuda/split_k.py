"""Split-K for convolutions and GEMMs that have too few tiles to fill the GPU at all tuning points.

The input channels are cut into groups, which a grouped convolution multiplies into float32 partial sums. A
pointwise layer adds those and applies the epilogue. Only shapes decide the split, never a timing, so that
sums keep their order from build to build.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Expression, Load, Result, apply, substitute
from tensorgraft.ir.layer import Conv, Layer, Pointwise, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor, unused_name
from tensorgraft.ir.verify import verified
from tensorgraft.shapes.dim import Values, evaluate

# Each part is a whole number of K steps, and each group's output of column tiles.
_STEP_BYTES, _COLUMNS = 128, 64
_MOST_PARTS = 10
_WORTHWHILE = 0.88


def with_split_k(program: Program, points: Sequence[Values], target: Target) -> Program:
    tensors, layers = dict(program.tensors), list[Layer]()
    for layer in program.layers:
        if isinstance(layer, Conv) and (parts := _parts(program, layer, points, target)) > 1:
            layers += _split(layer, parts, tensors)
        else:
            layers.append(layer)
    if len(layers) == len(program.layers):
        return program
    return verified(replace(program, tensors=tensors, layers=tuple(layers)), "splitting K")


def _parts(program: Program, conv: Conv, points: Sequence[Values], target: Target) -> int:
    outputs, *_, inputs = conv.weight.shape
    plain = conv.groups == 1 and not (conv.window.transposed or conv.supplied)
    if not plain or conv.weight.dtype == FLOAT32 or outputs % _COLUMNS:
        return 1
    rows = max(evaluate(program.tensors[conv.output].rows, at) for at in points)
    tap_bytes = inputs * conv.weight.itemsize
    steps = tap_bytes * conv.window.taps / _STEP_BYTES
    choices = (n for n in range(1, _MOST_PARTS + 1) if n == 1 or tap_bytes % (n * _STEP_BYTES) == 0)
    times = {parts: cost.split_k(rows, outputs, steps, parts, target) for parts in choices}
    best = min(times, key=times.__getitem__)
    return best if times[best] < _WORTHWHILE * times[1] else 1


def _split(conv: Conv, parts: int, tensors: dict[str, Tensor]) -> Iterator[Layer]:
    *outer, _ = tensors[conv.output].shape
    outputs = len(conv.weight)

    def partial_sums(channels: int) -> str:
        name = unused_name(f"{conv.output}@part{len(tensors)}", tensors)
        tensors[name] = Tensor((*outer, channels), FLOAT32, None)
        return name

    every, terms = partial_sums(parts * outputs), list[Expression]()
    weight = np.concatenate(np.split(conv.weight, parts, axis=-1))
    bias = np.pad(conv.bias, (0, (parts - 1) * outputs))
    scale = None if conv.scale is None else np.tile(conv.scale, parts)
    yield replace(conv, output=every, weight=weight, bias=bias, scale=scale, groups=parts, epilogue=RESULT)
    for channels in np.arange(parts * outputs, dtype=np.int32).reshape(parts, outputs, 1):
        part = partial_sums(outputs)
        yield Resample(nodes=(), input=every, output=part, axes=(*[None] * len(outer), Taps(channels)))
        terms.append(Load(part))
    total = reduce(lambda first, second: apply("Add", first, second), terms)
    epilogue = substitute(conv.epilogue, lambda leaf: total if isinstance(leaf, Result) else leaf)
    yield Pointwise(nodes=(), output=conv.output, epilogue=epilogue)
