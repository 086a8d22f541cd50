"""The generated functions against float64."""

import ctypes
import math

import numpy as np
import pytest

from tensorgraft.backends.cpu import functions
from tensorgraft.runtime.cpu import isa, jit
from tensorgraft.runtime.cpu.builder import F32, Function
from tests.backends.cpu.running import needs_kernels

pytestmark = needs_kernels
LIMITS = np.finfo(np.float32)
SIZES = np.concatenate([
    [0, LIMITS.smallest_subnormal, LIMITS.tiny, 0.5, 1, 88.72, 88.73, 103.9, LIMITS.max, np.inf, np.nan],
    np.geomspace(1e-44, 1e38, 2000), np.linspace(0, 10, 4001), np.linspace(10, 110, 500),
])  # fmt: skip
X = np.concatenate([SIZES, -SIZES]).astype(np.float32)
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def generated(function, *arrays, lanes=8):
    f, host = Function(1 + len(arrays)), isa.supported()[0]
    for start in f.range(0, len(arrays[0]), lanes or 1):
        result = function(*((f.pointer(address, F32) + start).load(lanes) for address in f.parameters[1:]))
        (f.pointer(f.parameters[0], result.dtype) + start).store(result)
    name, source = f.source("function")
    library, output = (
        jit.Library({name: jit.compiled(source, host)}, host),
        np.zeros(len(arrays[0]), result.dtype),
    )
    assert len(output) % (lanes or 1) == 0
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(f.parameters))(library.address(name))
    call(*(array.ctypes.data for array in (output, *arrays)))
    return output


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * erfc(-x / math.sqrt(2)) / 2


def gelu_tanh(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def assert_close(function, exact, x, relative, absolute):
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    actual = generated(function, x)
    np.testing.assert_allclose(actual, expected, relative, absolute)
    np.testing.assert_array_equal(generated(function, x, lanes=0), actual)


@pytest.mark.parametrize(
    ("name", "exact", "relative", "absolute"),
    [
        ("Exp", np.exp, 3e-7, 2e-45),
        ("Log", np.log, 3e-7, 0),
        ("Sigmoid", sigmoid, 4e-7, LIMITS.tiny),
        ("Tanh", np.tanh, 4e-7, 0),
        ("Erf", erf, 4e-7, 2e-45),
        ("Sqrt", np.sqrt, 0, 0),
        ("Round", np.rint, 0, 0),
        ("Floor", np.floor, 0, 0),
        ("Ceil", np.ceil, 0, 0),
        ("Abs", np.abs, 0, 0),
        ("Atan", np.arctan, 2e-7, 0),
    ],
)
def test_function_is_right_over_all_of_float32(name, exact, relative, absolute):
    assert_close(functions.OPERATORS[name], exact, X, relative, absolute)


@pytest.mark.parametrize(("name", "exact"), [("Gelu", gelu), ("GeluTanh", gelu_tanh)])
def test_gelu_is_right_wherever_it_is_defined(name, exact):
    assert_close(functions.OPERATORS[name], exact, np.where(-np.inf == X, 0, X), 4e-7, 1e-7)


@pytest.mark.parametrize(("name", "exact"), [("Sigmoid", sigmoid), ("Gelu", gelu), ("GeluTanh", gelu_tanh)])
def test_rough_function_is_well_within_a_step_of_int8(name, exact):
    rough = functions.rough_operators(isa.supported()[0])[name]
    x = X if name == "Sigmoid" else np.where(np.abs(X) > 1e20, 0, X)
    assert_close(rough, exact, x, 1e-4, 2e-4)
    whole_registers = generated(rough, np.resize(x, 1 << 14), lanes=32)[: len(x)]
    np.testing.assert_allclose(whole_registers, generated(rough, x), 0, 1e-9)


def test_the_exponential_of_softmax_takes_a_mask_to_zero():
    assert_close(functions.exp_of_negative, np.exp, -np.abs(X), 1e-5, 2 * LIMITS.tiny)
    assert not generated(functions.exp_of_negative, np.float32([-np.inf, -1e4] * 4)).any()


@pytest.mark.parametrize(("name", "exact"), [("Max", np.maximum), ("Min", np.minimum)])
def test_extremes_pass_on_a_nan_from_either_side(name, exact):
    values = np.float32([np.nan, -np.inf, -1, -1e-45, 0, 1e-45, 1, np.inf])
    a, b = values.repeat(8), np.tile(values, 8)
    np.testing.assert_array_equal(generated(functions.OPERATORS[name], a, b), exact(a, b))


@pytest.mark.parametrize("lanes", [0, 2, 8, 32, 64])
def test_rounding_to_int8_takes_ties_to_even_and_saturates(lanes):
    x = np.concatenate([np.arange(-140, 140, 0.25, np.float32), X[~np.isnan(X)]])
    x = np.resize(x, len(x) + -len(x) % 64)
    actual = generated(lambda v: functions.saturated(v, isa.supported()[0], fits_int32=False), x, lanes=lanes)
    np.testing.assert_array_equal(actual, np.clip(np.rint(x), -128, 127))
