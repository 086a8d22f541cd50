import itertools

import numpy as np
import pytest

import tensorgraft as tg
from tests import models
from tests.graph.checks import ops, output_shape, prepared

MODES = ["SAME_UPPER", "SAME_LOWER", "VALID"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
def test_auto_pad_becomes_explicit(op, mode):
    for stride, size in itertools.product((1, 2, 3), (7, 8)):
        b = models.Builder()
        weights = [b.weight(2, 2, 3, 4)] if op == "Conv" else []
        x = b.input("x", ("N", 2, "H", "W"))
        y = b.op(op, x, *weights, kernel_shape=[3, 4], strides=[stride] * 2, auto_pad=mode)
        (node,) = prepared(b.model(y), free=size).graph
        assert "auto_pad" not in node.attributes and "pads" in node.attributes


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("size", [8, "free"])
def test_a_dilated_auto_pad_conv_runs_as_its_kernel_spread_out_would(mode, stride, size):
    def conv(weight, dilation):
        b = models.Builder()
        x = b.input("x", ("N", 2, size, size))
        return b.model(b.op("Conv", x, weight, auto_pad=mode, strides=[stride] * 2, dilations=[dilation] * 2))

    weight = np.random.default_rng(0).normal(size=(2, 2, 2, 3)).astype(np.float32)
    spread = np.zeros((2, 2, 4, 7), np.float32)
    spread[:, :, ::3, ::3] = weight
    assert ops(prepared(conv(weight, 3), like=conv(spread, 1))) == ["Conv"]


@pytest.mark.parametrize("opset", [13, 19, 22])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(op, opset):
    b = models.Builder(opset=opset)
    y = b.op(
        op,
        b.input("x", ("N", 1, "H", "W")),
        kernel_shape=[2, 2],
        strides=[2, 2],
        pads=[1, 0, 1, 0],
        ceil_mode=1,
    )
    proto = b.model(b.gemm(b.op("Flatten", y), 9, 2))
    assert output_shape(prepared(proto, free=5)) == ("batch", 2)


@pytest.mark.parametrize(
    ("operands", "mode", "folded"),
    [
        ([[0, 0, 1, 2, 0, 0, 3, 0]], "constant", True),
        ([[1, 2], 0.0, [-1]], "constant", True),
        ([[1, 2], 1.0, [-1]], "constant", False),
        ([[1, -1], "", [2]], "constant", False),
        ([[1, 1], "", [0]], "constant", False),
        ([[1, 1], "", [2]], "reflect", False),
    ],
)
def test_only_zero_padding_of_the_image_folds_into_a_conv(operands, mode, folded):
    b = models.Builder()
    y = b.conv(b.op("Pad", b.input("x", ("N", 2, 5, 5)), *operands, mode=mode), 2, 2, kernel=3, stride=2)
    assert ops(prepared(b.model(y))) == (["Conv"] if folded else ["Pad", "Conv"])


@pytest.mark.parametrize(
    ("activation", "window", "border", "folded"),
    [
        ("Neg", "Conv", 3, True),
        ("Relu", "MaxPool", 1, True),
        ("Neg", "MaxPool", 1, False),
        ("Relu", "MaxPool", 3, False),  # some windows hold nothing but the border
    ],
)
def test_padding_with_channels_last_folds_where_it_changes_no_answer(activation, window, border, folded):
    b = models.Builder()
    padded = b.op("Pad", b.op(activation, b.input("x", ("N", 5, 6, 2))), [0, border, 0, 0, 0, 1, 2, 0])
    weights = [b.weight(2, 2, 3, 3)] if window == "Conv" else []
    y = b.op(window, b.op("Transpose", padded, perm=[0, 3, 1, 2]), *weights, kernel_shape=[3, 3])
    assert ("Pad" not in ops(prepared(b.model(y)))) == folded


def test_the_shape_is_onnx_runtimes_where_onnx_disagrees():
    b = models.Builder()
    window = {"auto_pad": "SAME_UPPER", "strides": [3, 3], "output_padding": [2, 0]}
    y = b.op("ConvTranspose", b.input("x", ("N", 2, "H", "W")), b.weight(2, 2, 3, 3), **window)
    assert output_shape(prepared(b.model(y))) == ("batch", 2, 24, 24)


@pytest.mark.parametrize(
    ("stride", "dilation", "padding", "extra"), [(1, 3, 2, 2), (1, 3, 0, 2), (2, 4, 1, 3), (2, 3, 3, 2)]
)
def test_a_transposed_convolution_may_be_padded_past_its_stride(stride, dilation, padding, extra):
    b = models.Builder()
    x, weight, bias = (b.random.normal(size=shape).astype("f") for shape in ((2, 4, 7), (4, 3, 2), 3))
    window = {"strides": [stride], "dilations": [dilation], "pads": [padding] * 2, "output_padding": [extra]}
    y = b.op("ConvTranspose", b.op("Neg", b.op("Neg", b.input("x", ("N", 4, 7)))), weight, bias, **window)
    full = np.zeros((2, 3, 6 * stride + dilation + 1 + extra)) + bias[:, None]
    for tap in (0, 1):
        full[..., tap * dilation :: stride][..., :7] += np.einsum("ncw,co->now", x, weight[..., tap])
    engine = tg.compile(b.model(y), precision="fp32", device="cpu")
    assert engine.summary().compiled_fraction == 1
    np.testing.assert_allclose(engine(x), full[..., padding : full.shape[2] - padding], atol=1e-5)


@pytest.mark.parametrize(
    "window", [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": [9]}]
)
def test_a_transposed_convolution_gets_explicit_pads(window):
    b = models.Builder()
    y = b.op(
        "ConvTranspose",
        b.input("x", ("N", 4, 5)),
        b.weight(4, 3, 4),
        strides=[2],
        output_padding=[1],
        **window,
    )
    (node,) = prepared(b.model(y)).graph
    assert set(node.attributes) == {"strides", "output_padding", "pads"}
