import numpy as np
import pytest

from tensorgraft.ir.layer import Conv, Pointwise
from tensorgraft.quantize.scheme import CPU, GPU
from tests import models
from tests.quantize.programs import quantize

IMAGE = ("batch", 4, 8, 8)


def conversions(quantized):
    return [layer for layer in quantized.program.layers if isinstance(layer, Pointwise) and not layer.nodes]


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [(None, "float32", 1e-5), ("fp16", "float16", 3e-3), ("bf16", "bfloat16", 3e-2)],
)
def test_floats_need_no_calibration_and_the_layout_copy_converts(precision, dtype, tolerance):
    quantized = quantize(models.resnet(size=16), default=precision)
    assert set(quantized.weight_types()) == {dtype}
    assert not conversions(quantized)
    assert quantized.program.tensors["x"].dtype == quantized.program.tensors["logits"].dtype == np.float32
    assert quantized.error() < tolerance


def test_readers_of_an_input_share_one_conversion():
    b = models.Builder()
    x = b.input("x", ("batch", 16))
    quantized = quantize(b.model(b.gemm(x, 16, 8), b.gemm(x, 16, 8)))
    assert quantized.weight_types() == ["int8", "int8"] and len(conversions(quantized)) == 1
    assert quantized.error() < 0.02


@pytest.mark.parametrize(("pin", "dtype"), [("fp16", "float16"), ("fp32", "float32")])
def test_a_raised_layer_reads_values_that_were_never_int8(pin, dtype):
    b = models.Builder()
    x = b.conv(b.input("x", IMAGE), 4, 8, name="first")
    x = b.op("MaxPool", x, kernel_shape=[2, 2])
    proto = b.model(b.op("Relu", b.conv(x, 8, 8), name="raised"), b.conv(x, 8, 8, name="other"))
    quantized = quantize(proto, overrides={"raised": pin})
    assert quantized.output_of("first").dtype == quantized.input_of("raised").dtype == dtype
    assert quantized.input_of("other").dtype == np.int8 and len(conversions(quantized)) == 1
    assert quantized.error() < 0.02


def test_an_output_that_is_also_convolved_is_not_rounded_to_int8():
    b = models.Builder()
    features = b.conv(b.input("x", IMAGE), 4, 8, name="first")
    quantized = quantize(b.model(features, b.conv(features, 8, 8)))
    assert quantized.weight_types() == ["int8", "int8"]
    assert quantized.output_of("first").dtype == np.float16


def test_values_away_from_convolutions_keep_the_models_type():
    b = models.Builder()
    x = b.input("x", IMAGE)
    huge = b.op("Mul", b.op("Mul", x, x), 1e6)
    quantized = quantize(b.model(b.op("Div", huge, b.op("GlobalAveragePool", huge))), default="fp16")
    assert {tensor.dtype.name for tensor in quantized.program.tensors.values()} == {"float32"}


def test_weights_beyond_fp16_keep_their_layer_in_the_models_type():
    b = models.Builder()
    proto = b.model(b.op("MatMul", b.input("x", ("batch", 4)), b.weight(4, 4, scale=1e6)))
    assert quantize(proto, default="fp16").weight_types() == ["float32"]


@pytest.mark.parametrize(("scheme", "spare"), [(GPU, "float16"), (CPU, "float32")])
def test_squeeze_and_excitation_stays_in_float_unless_pinned(scheme, spare):
    b = models.Builder()
    x = b.op("Relu", b.conv(b.input("x", IMAGE), 4, 16, 3))
    squeezed = b.op("Relu", b.conv(b.op("GlobalAveragePool", x), 16, 4, name="squeeze"))
    proto = b.model(b.conv(b.op("Mul", x, b.op("Sigmoid", b.conv(squeezed, 4, 16))), 16, 8))
    quantized = quantize(proto, scheme)
    assert quantized.weight_types() == ["int8", spare, spare, "int8"]
    assert quantized.error() < 0.03
    assert quantize(proto, scheme, overrides={"squeeze": "int8"}).weight_types()[1] == "int8"


def test_a_tensor_that_was_not_finite_in_calibration_stays_in_float():
    b = models.Builder()
    x = b.op("Log", b.op("Relu", b.input("x", IMAGE)))
    assert quantize(b.model(b.conv(x, 4, 4))).weight_types() == ["float16"]


def test_a_channels_last_model_is_int8_throughout():
    b = models.Builder()
    x = b.op("Mul", b.input("x", ("batch", 8, 8, 4)), 0.5)
    for _ in range(2):
        x = b.conv(b.op("Transpose", x, perm=[0, 3, 1, 2]), 4, 4, 3)
        x = b.op("Tanh", b.op("Transpose", x, perm=[0, 2, 3, 1]))
    quantized = quantize(b.model(b.op("MatMul", x, b.weight(4, 6))))
    assert quantized.weight_types() == ["int8"] * 3
    assert quantized.error() < 0.03


def test_tokens_that_become_an_image_are_written_in_int8():
    b = models.Builder()
    tokens = b.op("MatMul", b.input("x", ("batch", 16, 8)), b.weight(8, 12, scale=0.3))
    image = b.op("Reshape", b.op("Transpose", tokens, perm=[0, 2, 1]), [0, 12, 4, 4])
    quantized = quantize(b.model(b.conv(image, 12, 4)))
    product = next(layer for layer in quantized.program.layers if isinstance(layer, Conv))
    assert quantized.program.tensors[product.output].dtype == np.int8
    assert quantized.error() < 0.03
