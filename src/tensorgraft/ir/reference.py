"""What each layer means, in plain NumPy. Kernels and passes are tested against this.

Sums are taken in float64, which is exact for int8 operands. Everything after a sum is float32.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.expression import Apply, Constant, Expression, Load, Operator, fold
from tensorgraft.ir.layer import (
    Attention,
    Composite,
    Concat,
    Conv,
    Copy,
    Layer,
    Lookup,
    MatMul,
    Normalise,
    Pool,
    Reduce,
    Resample,
    Window,
)
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, FLOAT8_MAX, INT8, Tensor

Array = NDArray[Any]


def _fma(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in float64. An inexact sum is made odd, so that rounding it again is right."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    added = total - product
    lost = (product - (total - added)) + (c - added)
    wrong = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(wrong, np.nextafter(total, lost * np.inf), total).astype(np.float32)


def _gelu(x: Array) -> Array:
    tail = np.vectorize(math.erfc, otypes=[np.float64])(np.multiply(x, -math.sqrt(0.5), dtype=np.float64))
    return np.asarray(x * tail / 2, np.float32)


def _gelu_tanh(x: Array) -> Array:
    x = np.asarray(x, np.float64)
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2, np.float32)


OPERATORS: Mapping[Operator, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Neg": np.negative,
    "Abs": np.abs,
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf, otypes=[np.float32]),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Pow": np.power,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Less": lambda a, b: np.less(a, b).astype(np.float32),
    "LessOrEqual": lambda a, b: np.less_equal(a, b).astype(np.float32),
    "Equal": lambda a, b: np.equal(a, b).astype(np.float32),
    "Where": np.where,
    "Fma": _fma,
    "Gelu": _gelu,
    "GeluTanh": _gelu_tanh,
}


def run(program: Program, inputs: Sequence[Array]) -> list[Array]:
    """The program's outputs. The batch size is taken from the inputs."""
    stored = trace(program, inputs)
    return [stored[name] for name in program.outputs]


def trace(program: Program, inputs: Sequence[Array]) -> dict[str, Array]:
    """Every tensor of the program, as it is stored."""
    stored = dict(zip(program.inputs, inputs, strict=True))
    batch = len(inputs[0]) // program.tensors[program.inputs[0]].shape[0] if program.batched else 1
    for layer in program.layers:
        stored[layer.output] = run_layer(layer, program.tensors, stored, batch)
    return stored


@np.errstate(all="ignore")  # infinities and NaN are results like any other
def run_layer(layer: Layer, tensors: Mapping[str, Tensor], stored: Mapping[str, Array], batch: int) -> Array:
    """The tensor that one layer stores, given the stored tensors that it reads."""
    output = tensors[layer.output]
    shape = (output.shape[0] * batch, *output.shape[1:])
    real = {name: decode(stored[name], tensors[name]) for name in layer.reads}
    result: Array | None = None
    match layer:
        case Conv():
            result = conv(layer, stored[layer.input], tensors[layer.input], output)
        case Pool():
            result = pool(layer, real[layer.input], tensors[layer.input], output)
        case Copy():
            result = real[layer.input].transpose(layer.order)
        case Resample():
            result = resample(layer, real[layer.input])
        case Concat():
            result = np.concatenate([real[name] for name in layer.inputs], layer.axis)
        case Reduce():
            result = reduce(layer, evaluate(layer.operand, None, real, batch), batch)
        case MatMul():
            left, right = (real[name].astype(np.float64) for name in (layer.left, layer.right))
            result = (left @ (right.mT if layer.transposed else right)).astype(np.float32)
        case Normalise():
            result = normalise(layer, np.broadcast_to(evaluate(layer.operand, None, real, batch), shape))
        case Attention():
            mask = None if layer.mask is None else evaluate(layer.mask, None, real, batch)
            result = attention(layer, real, mask)
        case Lookup():
            result = functools.reduce(
                np.add, map(look_up, layer.tables, map(stored.__getitem__, layer.indices))
            )
        case Composite(steps=steps):
            inner = trace(steps, [encode(real[layer.input], steps.tensors[steps.inputs[0]])])
            result = inner[steps.outputs[0]].astype(np.float32)
    result = None if result is None else result.reshape(shape)
    return encode(np.broadcast_to(evaluate(layer.epilogue, result, real, batch), shape), output)


def decode(stored: Array, tensor: Tensor) -> NDArray[np.float32]:
    """The real values of a stored tensor."""
    real = _centred(stored, tensor).astype(np.float32)
    return real if tensor.encoding is None else real * tensor.encoding.scale


def encode(real: Array, tensor: Tensor) -> Array:
    """Real values, rounded to the tensor's type."""
    if tensor.encoding is not None:
        real = real.astype(np.float32) / tensor.encoding.scale + tensor.encoding.zero.astype(np.float32)
    if tensor.dtype == INT8:
        real = np.nan_to_num(np.clip(np.rint(real), -128, 127))
    if tensor.dtype == FLOAT8:
        real = np.clip(real, -FLOAT8_MAX, FLOAT8_MAX)
    return real.astype(tensor.dtype, order="C")


def evaluate(epilogue: Expression, result: Array | None, loaded: Mapping[str, Array], batch: int) -> Array:
    """An epilogue's value, given the layer's result and the real values of the tensors it loads."""

    def visit(node: Expression, operands: list[Array]) -> Array:
        if isinstance(node, Apply):
            return OPERATORS[node.operator](*operands)
        if isinstance(node, Load):
            return loaded[node.tensor]
        if isinstance(node, Constant):
            repeats = node.value.ndim > 1 and len(node.value) > 1
            return np.tile(node.value, (batch, *[1] * (node.value.ndim - 1))) if repeats else node.value
        assert result is not None, "a Pointwise layer has no result"
        return result

    return fold(epilogue, visit)


def conv(layer: Conv, stored: Array, source: Tensor, output: Tensor) -> NDArray[np.float32]:
    image = _centred(stored, source).astype(np.float64).reshape(-1, *source.image[1:])
    image = _spread(image, layer.window)
    depth = layer.weight.shape[3]
    weights = layer.weight.astype(np.float64).reshape(layer.groups, -1, layer.window.taps, depth)
    total = np.zeros((layer.groups, len(image) * math.prod(output.image[1:3]), weights.shape[1]))
    for tap, pixels in enumerate(_taps(image, layer.window, output, fill=0)):
        total += pixels.reshape(-1, layer.groups, depth).transpose(1, 0, 2) @ weights[:, :, tap].mT
    result = total.transpose(1, 0, 2).reshape(-1, output.channels).astype(np.float32)
    return (result if layer.scale is None else result * layer.scale) + layer.bias


def pool(layer: Pool, real: Array, source: Tensor, output: Tensor) -> NDArray[np.float32]:
    image = real.reshape(-1, *source.image[1:])
    if layer.kind == "max":
        return functools.reduce(np.maximum, _taps(image, layer.window, output, fill=-np.inf))
    total = sum(_taps(image.astype(np.float64), layer.window, output, fill=0))
    ones = np.ones((1, *source.image[1:3], 1))
    count = sum(_taps(ones, layer.window, output, fill=0, padding=int(layer.count_padding)))
    return np.asarray(total / count, np.float32)


def resample(layer: Resample, real: Array) -> NDArray[np.float32]:
    for axis, taps in enumerate(layer.axes):
        if taps is not None:
            last = np.moveaxis(real, axis, -1)
            found = last[..., taps.index]
            if taps.weight is None:
                last = np.where(taps.index < 0, layer.fill, found)[..., 0]
            else:
                last = (found * taps.weight.astype(np.float64)).sum(-1)
            real = np.moveaxis(last, -1, axis)
    return real.astype(np.float32)


def reduce(layer: Reduce, operand: Array, batch: int) -> NDArray[np.float32]:
    shape = (layer.shape[0] * batch, *layer.shape[1:])
    runs = np.broadcast_to(operand, shape).reshape(*shape[: layer.axes.start], -1, *shape[layer.axes.stop :])
    return np.asarray(getattr(runs.astype(np.float64), layer.kind)(layer.axes.start), np.float32)


def normalise(layer: Normalise, operand: Array) -> NDArray[np.float32]:
    x = operand.astype(np.float64)
    x = x - x.mean(-1, keepdims=True) if layer.centred else x
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + layer.epsilon), np.float32)


def attention(layer: Attention, real: Mapping[str, Array], mask: Array | None) -> NDArray[np.float32]:
    query, key, value = (
        real[name].astype(np.float64).reshape(*real[name].shape[:2], layer.heads, -1).swapaxes(1, 2)
        for name in (layer.query, layer.key, layer.value)
    )
    scores = (query @ key.mT * layer.scale).astype(np.float32)
    scores = scores if mask is None else scores + mask  # in float32, where a huge mask swallows the score
    if layer.causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=np.bool_), scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores.astype(np.float64) - top)
    weights = np.where(layer.guarded & (top == -np.inf), 0, weights / weights.sum(-1, keepdims=True))
    return np.asarray((weights @ value).swapaxes(1, 2), np.float32)


def look_up(table: Array, indices: Array) -> NDArray[np.float32]:
    valid = (indices >= -len(table)) & (indices < len(table))
    return np.where(
        valid[..., None], table[np.where(valid, indices, 0)].astype(np.float32), np.float32("nan")
    )


def _centred(stored: Array, tensor: Tensor) -> Array:
    if tensor.encoding is None or tensor.dtype == FLOAT8:
        return stored
    return stored.astype(np.int32) - tensor.encoding.zero


def _spread(image: Array, window: Window) -> Array:
    (images, height, width, channels), (down, across) = image.shape, window.spread
    spread = np.zeros((images, (height - 1) * down + 1, (width - 1) * across + 1, channels))
    spread[:, ::down, ::across] = image
    return spread


def _taps(
    image: Array, window: Window, output: Tensor, fill: float, padding: float | None = None
) -> Iterator[Array]:
    """For each place in the window, row by row, the pixel that every output pixel finds there.

    Beyond the image it finds `fill`, or `padding` in the padding if that is given.
    """
    border = np.maximum(0, ((0, 0), *zip(window.before, window.after, strict=True), (0, 0)))
    image = np.pad(image, border, constant_values=fill if padding is None else padding)
    rows, columns = (
        np.arange(size)[:, None] * dilation + np.arange(steps) * stride + max(0, -before)
        for size, dilation, steps, stride, before in zip(
            window.size, window.dilation, output.image[1:3], window.stride, window.before, strict=True
        )
    )
    below, right = max(0, rows.max() + 1 - image.shape[1]), max(0, columns.max() + 1 - image.shape[2])
    image = np.pad(image, ((0, 0), (0, below), (0, right), (0, 0)), constant_values=fill)
    for row in rows:
        for column in columns:
            yield image[:, row[:, None], column]
