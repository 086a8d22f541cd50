"""The operator's values on the CPU, in the interpreter and, where there is one, on the GPU."""

import numpy as np
import pytest

from tensorgraft.ops import fused_conv2d_bias_activation as fused
from tests.ops import cases

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("device", ["cpu", "interpreter", GPU])
in_kernels = pytest.mark.parametrize("device", ["interpreter", GPU])

# TensorFlow's test of its operator: batch, channels in and out, size, kernel, stride, scales, padding.
INT8_TABLE = [
    (1, 4, 4, 8, (6, 6), (2, 2), 0.002, 0.0, "SAME"),
    (1, 4, 4, 6, (6, 6), (2, 2), 0.002, 0.0, "SAME"),
    (2, 8, 16, 8, (3, 3), (2, 2), 0.002, 0.0, "SAME"),
    (2, 8, 16, 8, (3, 3), (2, 2), 0.002, 0.0, "VALID"),
    (2, 8, 16, 8, (3, 3), (2, 2), 0.002, 0.5, "VALID"),
    (2, 16, 16, 9, (3, 3), (1, 1), 0.001, 0.5, "SAME"),
    (3, 8, 8, 9, (5, 5), (1, 1), 0.001, 0.5, "SAME"),
    (3, 8, 8, 9, (7, 1), (2, 1), 0.002, 0.5, "SAME"),
    (3, 8, 8, 9, (1, 7), (1, 1), 0.002, 0.5, "SAME"),
]
LARGEST_ROW = (4, 256, 256, 228, (6, 6), (1, 1), 2e-5, 0.2, "SAME")

GEOMETRIES = {
    "one by one": {"kernel": (1, 1), "channels": 32, "outputs": 64},
    "ragged channels": {"channels": 5, "outputs": 19, "padding": "VALID"},
    "one channel": {"channels": 1, "outputs": 1},
    "stem": {"channels": 3, "size": (13, 12), "kernel": (7, 7), "stride": (2, 2)},
    "dilated": {"dilations": [1, 2, 3, 1], "stride": (2, 1)},
    "padding wider than the filter": {"padding": [[0, 0], [4, 0], [1, 2], [0, 0]], "stride": (1, 3)},
    "wide groups": {"channels": 32, "outputs": 96, "groups": 2},
    "narrow groups": {"channels": 32, "outputs": 32, "groups": 8},
    "odd groups": {"channels": 15, "outputs": 6, "groups": 3},
    "depthwise": {"channels": 21, "outputs": 21, "groups": 21, "stride": (2, 2)},
    "depth multiplier": {"channels": 16, "outputs": 32, "groups": 16},
}


def table_call(row, activation):
    *counts, size, kernel, stride, conv_scale, side_scale, padding = row
    scales = {"conv_input_scale": conv_scale, "side_input_scale": side_scale}
    return cases.call(
        "int8", *counts, (size, size), kernel, stride, padding=padding, activation_mode=activation, **scales
    )


def assert_equals_the_cpu(arguments, device):
    on_cpu = fused(**cases.formatted(arguments, "NHWC", "HWIO"))
    vectorised = fused(**cases.formatted(arguments, "NCHW_VECT_C", "OIHW_VECT_I"), device=device)
    assert np.array_equal(vectorised, cases.in_format(on_cpu, "NCHW_VECT_C"))
    return on_cpu


@in_kernels
@pytest.mark.parametrize("activation", ["Relu", "None"])
@pytest.mark.parametrize("row", INT8_TABLE, ids=str)
def test_int8_table_is_right_and_equals_the_cpu(row, activation, device):
    arguments = table_call(row, activation)
    cases.assert_right(assert_equals_the_cpu(arguments, device), arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["Relu", "None"])
def test_the_largest_int8_row_is_right_and_equals_the_cpu(activation):
    arguments = table_call(LARGEST_ROW, activation)
    result = assert_equals_the_cpu(arguments, "cuda")
    corner = {name: arguments[name][-1:, -16:, -16:] for name in ("conv_input", "side_input")}
    wanted = np.clip(cases.expected(arguments | corner), -128, 127)
    np.testing.assert_allclose(result[-1:, -12:, -12:], wanted[:, -12:, -12:], rtol=0, atol=0.501)


@everywhere
@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_geometry_matches_float64(geometry, dtype, device):
    arguments = cases.call(dtype, **GEOMETRIES[geometry])
    cases.assert_right(fused(**arguments, device=device), arguments)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "data_format", "filter_format", "geometry"),
    [
        ("float32", "NHWC", "HWIO", "dilated"),
        ("float32", "NCHW", "OIHW", "padding wider than the filter"),
        ("float32", "NHWC", "HWIO", "depthwise"),
        ("bfloat16", "NCHW", "HWIO", "stem"),
        ("bfloat16", "NHWC", "OIHW", "wide groups"),
        ("int8", "NCHW", "OIHW", "ragged channels"),
        ("int8", "NCHW_VECT_C", "OIHW_VECT_I", "narrow groups"),
    ],
)
def test_layouts_give_the_same_values(dtype, data_format, filter_format, geometry, device):
    arguments = cases.call(dtype, **GEOMETRIES[geometry])
    result = fused(**cases.formatted(arguments, data_format, filter_format), device=device)
    assert result.flags.c_contiguous
    shape = arguments["side_input"].shape
    places = cases.in_format(np.arange(result.size).reshape(shape), data_format)
    assert result.shape == places.shape
    cases.assert_right(result.ravel()[places.ravel().argsort()].reshape(shape), arguments)


@everywhere
@pytest.mark.parametrize("activation", cases.ACTIVATIONS)
def test_activation_matches_float64(activation, device):
    arguments = cases.call("float32", kernel=(1, 1), conv_input_scale=3, activation_mode=activation)
    cases.assert_right(fused(**arguments, device=device), arguments)


@everywhere
@pytest.mark.parametrize("geometry", ["one by one", "ragged channels", "depthwise"])
def test_scales_can_differ_by_channel(geometry, device):
    arguments = cases.call("int8", **GEOMETRIES[geometry], activation_mode="HardSwish")
    factors = np.linspace(-1, 2, len(arguments["bias"]))
    arguments["conv_input_scale"] *= factors
    arguments["side_input_scale"] *= factors[::-1]
    result = fused(**arguments, device=device)
    cases.assert_right(result, arguments)
    np.testing.assert_array_equal(result, fused(**arguments))


@everywhere
def test_tf32_stays_near(device):
    arguments = cases.call("float32")
    cases.assert_right(fused(**arguments, tf32=True, device=device), arguments, tolerance=5e-3)


def copying(values, **options):
    """An int8 call whose sums are these values."""
    x = np.array(values, np.int8).reshape(1, 1, -1, 1).repeat(16, axis=3)
    weight = np.eye(16, dtype=np.int8).reshape(16, 1, 1, 16)
    defaults = {"bias": np.zeros(16), "padding": "VALID", "activation_mode": "None"}
    return cases.PLAIN | defaults | {"conv_input": x, "filter": weight} | options


@everywhere
@pytest.mark.parametrize(
    ("scale", "wanted"),
    [(0.5, [0, 1, 2, 2, 0, -2, 64, -64]), (1e30, [127] * 4 + [-128, -128, 127, -128])],
)
def test_int8_rounds_half_to_even_and_saturates(scale, wanted, device):
    result = fused(**copying([1, 2, 3, 4, -1, -3, 127, -128], conv_input_scale=scale), device=device)
    assert result[0, 0, :, 0].tolist() == wanted


@everywhere
def test_int8_scales_then_fuses_the_side_input_then_adds_the_bias(device):
    # The terms are so large, and cancel so nearly, that any other order or rounding changes the result.
    random, values = np.random.default_rng(0), np.arange(1, 128, 9)
    scale = random.uniform(2**23, 2**24, 16).astype(np.float32)
    bias = random.uniform(-9, 9, 16).astype(np.float32)
    arguments = copying(values, bias=bias, conv_input_scale=scale, side_input_scale=-scale)
    result = fused(**arguments, side_input=arguments["conv_input"], device=device)
    wanted = [[cases.fma(v, -s, np.float32(v) * s) for s in scale] for v in values] + bias
    np.testing.assert_array_equal(result[0, 0], np.rint(wanted))


def test_the_cpu_does_not_round_a_fused_sum_twice():
    # The exact sum is a hair above a float32 tie, and float64 would round it onto the tie.
    one, side = np.ones((1, 1, 1, 1), np.float32), np.full((1, 1, 1, 1), 1 + 2**-12, np.float32)
    result = fused(one, one, [0], None, "SAME", 2**-80, 1 + 2**-12, side)
    assert result.item() == cases.fma(side.item(), side.item(), 2**-80) != side * side


@everywhere
def test_int8_sums_are_exact_beyond_float32s_integers(device):
    # The first half sums to more than 2**24, and the second half all but cancels it.
    weight = np.repeat(np.array([127, -127], np.int8), 2048).reshape(1, 1, 1, -1).repeat(16, axis=0)
    x = np.full((1, 1, 2, 4096), 127, np.int8)
    x[0, 0, :, 0] = 126, 127
    result = fused(
        x, weight, np.ones(16), None, "VALID", activation_mode="None", device=device, **cases.PLAIN
    )
    assert result[0, 0, :, 0].tolist() == [-126, 1]


@everywhere
def test_the_side_input_is_ignored_at_scale_zero(device):
    arguments = cases.call("float16", side_input_scale=0)
    cases.assert_right(fused(**arguments | {"side_input": np.full(3, np.nan)}, device=device), arguments)


@everywhere
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"outputs": 0}, {"size": (0, 6)}], ids=str)
def test_an_output_may_be_empty(sizes, device):
    arguments = cases.call("int8", **sizes)
    result = fused(**arguments, device=device)
    assert (result.shape, result.dtype) == (arguments["side_input"].shape, np.int8)


def test_the_defaults_are_nhwc_hwio_relu_and_unit_strides():
    arguments = cases.call("float32", conv_input_scale=1, side_input_scale=0)
    weight = cases.in_format(arguments["filter"], "HWIO")
    cases.assert_right(fused(arguments["conv_input"], weight, arguments["bias"], padding="SAME"), arguments)
