"""What each layer means, in plain NumPy. Kernels and passes are tested against this.

Sums are taken in float64, which is exact for int8 operands. Everything after a sum is float32, and
`requantization` gives the order of the operations that take it to int8.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.serialise import extract
from tensorgraft.ir import requantization, tables
from tensorgraft.ir.axes import AxisMap, Strided, Taps
from tensorgraft.ir.expression import Apply, Constant, Count, Expression, Load, Operator, fold
from tensorgraft.ir.layer import (
    Attention,
    Composite,
    Concat,
    Conv,
    Copy,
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
    Window,
    kind_of,
)
from tensorgraft.ir.program import Program
from tensorgraft.ir.recurrence import recur
from tensorgraft.ir.tensor import FLOAT8, FLOAT8_MAX, INT8, Tensor
from tensorgraft.ir.term_values import tabulate
from tensorgraft.runtime import host
from tensorgraft.shapes import dim
from tensorgraft.shapes.dim import Expr, Symbol, Values, all_fixed, content, fixed, shape_at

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


def run(program: Program, inputs: Sequence[Array], sizes: Values | None = None) -> list[Array]:
    """The program's outputs. Without `sizes`, each symbol is read from an input that has it as an axis."""
    stored = trace(program, inputs, sizes)
    return [stored[name].reshape(()) if name in program.scalars else stored[name] for name in program.outputs]


def trace(program: Program, inputs: Sequence[Array], sizes: Values | None = None) -> dict[str, Array]:
    """Every tensor of the program, as it is stored."""
    stored = dict(zip(program.inputs, map(np.atleast_1d, inputs), strict=True))
    sizes = measured(program, inputs) if sizes is None else sizes
    for layer in program.layers:
        if isinstance(layer, Opaque):
            results = _run_node(layer, stored)
            extras = (x for x in program.readers[layer.output] if isinstance(x, ExtraOutput))
            for name, index in ((layer.output, 0), *((x.output, x.index) for x in extras)):
                stored[name] = results[index].reshape(shape_at(program.tensors[name].shape, sizes))
        else:
            stored[layer.output] = run_layer(layer, program.tensors, stored, sizes)
    return stored


def _run_node(layer: Opaque, stored: Mapping[str, Array]) -> list[Array]:
    """An opaque layer means what the host computes for its node."""
    node, arrays = (
        layer.node,
        [stored[x] if x else c for x, c in zip(layer.inputs, layer.constants, strict=True)],
    )
    assert node.graph is not None
    feeds = {
        str(x.name): a for x, a in zip(node.inputs, arrays, strict=True) if x is not None and a is not None
    }
    inputs = [ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in feeds.items()]
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports=dict(node.graph.opset_imports)), ir_version=10)
    given = [value for value in inputs if value.name not in node.graph.initializers]
    part = extract(model, [node], given, node.outputs)
    return host.run(host.session(part, optimise=False), {name: feeds[name] for name in part.inputs})


def measured(program: Program, inputs: Sequence[Array]) -> dict[str, int]:
    """The symbols of which an axis of an input is a multiple."""
    sizes = {}
    for name, array in zip(program.inputs, inputs, strict=True):
        for size, actual in zip(program.port_shape(name), array.shape, strict=True):
            unit = size // content(size)
            if isinstance(unit, Expr) and isinstance(symbol := unit.atom, Symbol):
                sizes[symbol.name] = actual // content(size)
    return sizes


@np.errstate(all="ignore")  # infinities and NaN are results like any other
def run_layer(
    layer: Layer, tensors: Mapping[str, Tensor], stored: Mapping[str, Array], sizes: Values
) -> Array:
    """The tensor that one layer stores, given the stored tensors that it reads."""
    names = (layer.output, *layer.reads)
    tensors = {name: replace(tensors[name], shape=shape_at(tensors[name].shape, sizes)) for name in names}
    output = tensors[layer.output]
    shape = all_fixed(output.shape)
    real = {name: decode(stored[name], tensors[name]) for name in layer.reads}

    def over(formula: Expression, domain: Sequence[int], result: Array | None = None) -> Array:
        return np.broadcast_to(evaluate(formula, result, real, domain, sizes), domain)

    result: Array | None
    integer = requantization.accumulator(layer, tensors) is not None
    match known := kind_of(layer):
        case Pointwise():
            result = None
        case Conv():
            result = (correlate if integer else conv)(
                known, stored[known.input], tensors[known.input], output
            )
        case Pool():
            source = tensors[known.input]
            result = pool(
                known, _centred(stored[known.input], source) if integer else real[known.input], source, output
            )
        case Copy():
            result = real[known.input].transpose(known.order)
        case Resample():
            result = resample(known, real[known.input], shape, sizes)
        case Concat():
            result = np.concatenate([real[name] for name in known.inputs], known.axis)
        case Reduce():
            result = reduce(known, over(known.operand, shape_at(known.shape, sizes)))
        case MatMul():
            left, right = (real[name].astype(np.float64) for name in (known.left, known.right))
            result = (left @ (right.mT if known.transposed else right)).astype(np.float32)
        case Normalise():
            result = normalise(known, over(known.operand, shape))
        case Attention():
            scores = shape[0], known.heads, shape[1], real[known.key].shape[1]
            result = attention(known, real, None if known.mask is None else over(known.mask, scores))
        case Recurrent():
            result = recur(known, real)
        case Lookup():
            result = functools.reduce(
                np.add, map(look_up, known.tables, map(stored.__getitem__, known.indices))
            )
        case Take():
            result = np.take_along_axis(real[known.input], over(known.places, shape).astype(np.intp), -1)
        case Indexed():
            return tabulate(known.body, known.axes, stored, sizes).astype(output.dtype, order="C")
        case Iota():
            result = np.arange(shape[0], dtype=np.float32)
        case ExtraOutput():
            return stored[layer.output]
        case Opaque():
            return _run_node(known, stored)[0]
        case Composite(steps=steps):
            inner = trace(steps, [encode(real[known.input], steps.tensors[steps.inputs[0]])], sizes)
            result = inner[steps.outputs[0]].astype(np.float32)
        case _:
            assert_never(known)
    loaded = {
        n: stored[n].astype(np.float32) if requantization.encoding_of(tensors[n]) else x
        for n, x in real.items()
    }
    result = None if result is None else result.reshape(shape)
    value = np.broadcast_to(
        evaluate(requantization.to_store(layer, tensors), result, loaded, shape, sizes), shape
    )
    return encode(value, replace(output, encoding=None) if output.dtype == INT8 else output)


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


def evaluate(
    epilogue: Expression,
    result: Array | None,
    loaded: Mapping[str, Array],
    shape: Sequence[int] | None = None,
    sizes: Values | None = None,
) -> Array:
    """An epilogue's value, given the layer's result and the real values of the tensors it loads."""

    def visit(node: Expression, operands: list[Array]) -> Array:
        if isinstance(node, Apply):
            return OPERATORS[node.operator](*operands)
        if isinstance(node, Load):
            return loaded[node.tensor]
        if isinstance(node, Constant):
            return node.value if shape is None else tables.fitted(node.value, shape)
        if isinstance(node, Count):
            return np.array(dim.evaluate(node.size, sizes or {}), np.float32)
        assert result is not None, "a Pointwise layer has no result"
        return result

    return fold(epilogue, visit)


def conv(layer: Conv, stored: Array, source: Tensor, output: Tensor) -> NDArray[np.float32]:
    result = correlate(layer, stored, source, output)
    return (result if layer.scale is None else result * layer.scale) + layer.bias


def correlate(layer: Conv, stored: Array, source: Tensor, output: Tensor) -> NDArray[np.float32]:
    """The accumulators."""
    image = _centred(stored, source).astype(np.float64).reshape(all_fixed(layer.window.over(source)))
    image = _spread(image, layer.window)
    depth = layer.weight.shape[3]
    weights = layer.weight.astype(np.float64).reshape(layer.groups, -1, layer.window.taps, depth)
    total = np.zeros((layer.groups, fixed(output.rows), weights.shape[1]))
    for tap, pixels in enumerate(_taps(image, layer.window, output, fill=0)):
        total += pixels.reshape(-1, layer.groups, depth).transpose(1, 0, 2) @ weights[:, :, tap].mT
    return total.transpose(1, 0, 2).reshape(-1, output.features).astype(np.float32)


def pool(layer: Pool, real: Array, source: Tensor, output: Tensor) -> NDArray[np.float32]:
    image = real.astype(np.float32).reshape(all_fixed(layer.window.over(source)))
    if layer.whole:
        return np.asarray(
            image.max((1, 2)) if layer.kind == "max" else image.mean((1, 2), np.float64), np.float32
        )
    if layer.kind == "max":
        return functools.reduce(np.maximum, _taps(image, layer.window, output, fill=-np.inf))
    total = sum(_taps(image.astype(np.float64), layer.window, output, fill=0))
    ones = np.ones((1, *image.shape[1:-1], 1))
    count = sum(_taps(ones, layer.window, output, fill=0, padding=int(layer.count_padding)))
    return np.asarray(total / count, np.float32)


def tabulated(axis: AxisMap, length: int, sizes: Values) -> Taps:
    """The map of an axis as a table, for an output of this length."""
    if isinstance(axis, Taps):
        return axis
    if isinstance(axis, Strided):
        return Taps(
            (dim.evaluate(axis.first, sizes) + np.arange(length, dtype=np.int32) * axis.step)[:, None]
        )

    def columns(formulas: Sequence[Expression]) -> Array:
        places = np.arange(length, dtype=np.float32)
        return np.stack([evaluate(each, places, {}, sizes=sizes) + 0 * places for each in formulas], axis=1)

    return Taps(columns(axis.index).astype(np.int32), None if axis.weight is None else columns(axis.weight))


def resample(layer: Resample, real: Array, shape: Sequence[int], sizes: Values) -> NDArray[np.float32]:
    for axis, mapping in enumerate(layer.axes):
        if mapping is not None:
            taps = tabulated(mapping, shape[axis], sizes)
            last = np.moveaxis(real, axis, -1)
            found = last[..., taps.index]
            if taps.weight is None:
                last = np.where(taps.index < 0, layer.fill, found)[..., 0]
            else:
                last = (found * taps.weight.astype(np.float64)).sum(-1)
            real = np.moveaxis(last, -1, axis)
    return real.astype(np.float32)


def reduce(layer: Reduce, operand: Array) -> NDArray[np.float32]:
    runs = operand.reshape(*operand.shape[: layer.axes.start], -1, *operand.shape[layer.axes.stop :])
    return np.asarray(getattr(runs.astype(np.float64), layer.kind)(layer.axes.start), np.float32)


def normalise(layer: Normalise, operand: Array) -> NDArray[np.float32]:
    x = operand.astype(np.float64)
    x = x - x.mean(-1, keepdims=True) if layer.centred else x
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + layer.epsilon), np.float32)


def attention(layer: Attention, real: Mapping[str, Array], mask: Array | None) -> NDArray[np.float32]:
    def by_head(name: str, group: int) -> Array:
        heads = real[name].astype(np.float64).reshape(*real[name].shape[:2], layer.heads // group, -1)
        return heads.swapaxes(1, 2).repeat(group, 1)

    query, key, value = by_head(layer.query, 1), *(by_head(x, layer.group) for x in (layer.key, layer.value))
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
    sizes = (np.array(image.shape[1:-1]) - 1) * window.spread + 1
    spread = np.zeros((len(image), *sizes, image.shape[-1]))
    spread[:, *(slice(None, None, gap) for gap in window.spread)] = image
    return spread


def _taps(
    image: Array, window: Window, output: Tensor, fill: float, padding: float | None = None
) -> Iterator[Array]:
    """For each place in the window, row by row, the pixel that every output pixel finds there.

    Beyond the image it finds `fill`, or `padding` in the padding if that is given.
    """
    border = np.maximum(0, ((0, 0), *zip(window.before, window.after, strict=True), (0, 0)))
    image = np.pad(image, border, constant_values=fill if padding is None else padding)
    places = [
        window.places(axis, steps).T + max(0, window.before[axis])
        for axis, steps in enumerate(all_fixed(window.over(output)[1:-1]))
    ]
    overhangs = (
        (0, max(0, each.max() + 1 - size)) for each, size in zip(places, image.shape[1:], strict=False)
    )
    image = np.pad(image, ((0, 0), *overhangs, (0, 0)), constant_values=fill)
    for tap in itertools.product(*places):
        yield image[:, *np.ix_(*tap)]
