"""Seeded operands, and the operator written out in float64."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

PLAIN = {"data_format": "NHWC", "filter_format": "OHWI"}

ACTIVATIONS = {
    "None": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "LeakyRelu": lambda x: np.where(x < 0, 0.2 * x, x),
    "HardSwish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "Elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "Gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Swish": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "Tanh": np.tanh,
}
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def call(
    dtype, batch=2, channels=16, outputs=16, size=(7, 6), kernel=(3, 3), stride=(1, 1), *, seed=0, **options
):  # fmt: skip
    """Keyword arguments in the plain layouts, with a side input."""
    random = np.random.default_rng(seed)
    depth = channels // options.get("groups", 1)

    def draw(*shape, spread=1.0):
        if dtype == "int8":
            return random.integers(-128, 128, shape, np.int8)
        return (random.normal(size=shape) * spread).astype(getattr(ml_dtypes, dtype, dtype))

    terms = math.sqrt(max(depth, 1) * math.prod(kernel))
    arguments = PLAIN | {
        "conv_input": draw(batch, *size, channels),
        "filter": draw(outputs, *kernel, depth, spread=1 / terms),
        "bias": random.uniform(*((-10, 20) if dtype == "int8" else (-1, 1)), outputs).astype(np.float32),
        "strides": [1, *stride, 1],
        "padding": "SAME",
        "conv_input_scale": 0.01 / terms if dtype == "int8" else 0.7,
        "side_input_scale": 0.3,
        "activation_mode": "Relu",
    }
    arguments |= options
    shape = [len(taps[0]) for taps, _ in _windows(arguments)]
    return arguments | {"side_input": draw(batch, *shape, outputs)}


def _windows(arguments):
    """For height and width: the padded places that each tap reads, and the padding."""
    for axis in (1, 2):
        extent, size = arguments["conv_input"].shape[axis], arguments["filter"].shape[axis]
        stride, dilation = arguments["strides"][axis], arguments.get("dilations", [1] * 4)[axis]
        reach, padding = (size - 1) * dilation + 1, arguments["padding"]
        if padding == "SAME":
            total = max(0, (math.ceil(extent / stride) - 1) * stride + reach - extent)
            pads = total // 2, total - total // 2
        else:
            pads = (0, 0) if padding == "VALID" else padding[axis]
        starts = np.arange(0, extent + sum(pads) - reach + 1, stride)
        yield [starts + tap * dilation for tap in range(size)], pads


def sums(arguments):
    (rows, down), (columns, across) = _windows(arguments)
    x = np.pad(arguments["conv_input"].astype(np.float64), [(0, 0), down, across, (0, 0)])
    weight, groups = arguments["filter"].astype(np.float64), arguments.get("groups", 1)
    x, weight = x.reshape(*x.shape[:3], groups, -1), weight.reshape(groups, -1, *weight.shape[1:])
    total = sum(
        np.einsum("nhwgc,gkc->nhwgk", x[:, row[:, None], column], weight[:, :, i, j], optimize=True)
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    )
    return total.reshape(*total.shape[:3], -1)


def expected(arguments):
    total = sums(arguments) * arguments["conv_input_scale"] + arguments["bias"].astype(np.float64)
    total += arguments["side_input"].astype(np.float64) * arguments["side_input_scale"]
    return ACTIVATIONS[arguments["activation_mode"]](total)


def assert_right(result, arguments, tolerance=None):
    wanted, dtype = expected(arguments), arguments["conv_input"].dtype
    assert (result.shape, result.dtype) == (wanted.shape, dtype)
    if dtype == np.int8:  # only a value within float32's error of a tie may round the other way
        np.testing.assert_allclose(result, np.clip(wanted, -128, 127), rtol=0, atol=0.501)
    else:
        tolerance = tolerance or TOLERANCES[dtype.name]
        np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=tolerance, atol=tolerance)


def in_format(array, name):
    """An NHWC or OHWI array in another layout."""
    if name in ("NHWC", "OHWI"):
        return array
    if name == "HWIO":
        return np.ascontiguousarray(array.transpose(1, 2, 3, 0))
    first = array.transpose(0, 3, 1, 2)
    if "VECT" in name:
        first = np.stack([first[:, lane::4] for lane in range(4)], axis=-1)
    return np.ascontiguousarray(first)


def formatted(arguments, data_format, filter_format):
    """The same call in other layouts."""
    result = arguments | {"data_format": data_format, "filter_format": filter_format}
    result |= {name: in_format(arguments[name], data_format) for name in ("conv_input", "side_input")}
    for name in ("strides", "dilations", "padding"):
        if data_format != "NHWC" and isinstance(arguments.get(name), list):
            result[name] = [arguments[name][axis] for axis in (0, 3, 1, 2)]
    return result | {"filter": in_format(arguments["filter"], filter_format)}


def fma(a, b, c):
    """The float32 nearest to `a * b + c`, found with fractions."""
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    near = np.float32(float(exact))
    candidates = [near, np.nextafter(near, np.float32("inf")), np.nextafter(near, np.float32("-inf"))]
    return min(candidates, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) & 1))
