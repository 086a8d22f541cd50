from typing import get_args

import numpy as np
import pytest

from tensorgraft.quantize.scaling.ranges import Method
from tensorgraft.quantize.scheme import GPU, ONNXRUNTIME, TENSORRT
from tests import models
from tests.quantize.programs import calibrate, quantize

RESNET = models.resnet(size=16)
IMAGE = ("batch", 8, 6, 6)
both_backends = pytest.mark.parametrize("scheme", [GPU, ONNXRUNTIME], ids=["gpu", "onnxruntime"])


@pytest.fixture(scope="module")
def calibration():
    return calibrate(RESNET)


def encodings(quantized):
    return [tensor.encoding for tensor in quantized.program.tensors.values() if tensor.encoding]


def per_channel(values):
    return np.float32(values).reshape(-1, 1, 1)


@pytest.mark.parametrize("method", get_args(Method))
@both_backends
def test_a_resnet_keeps_its_answers(calibration, scheme, method):
    quantized = quantize(RESNET, scheme, scales=calibration, method=method)
    assert set(quantized.weight_types()[:-1]) == {"int8"}
    assert quantized.error() < 0.03


def test_each_scheme_keeps_to_its_limits(calibration):
    gpu, onnxruntime, tensorrt = (
        quantize(RESNET, scheme, scales=calibration) for scheme in (GPU, ONNXRUNTIME, TENSORRT)
    )
    assert any(np.ptp(encoding.zero) for encoding in encodings(gpu))
    assert all(np.ptp(encoding.zero) == 0 for encoding in encodings(onnxruntime))
    assert all(np.ptp(e.scale) == 0 and not e.zero.any() for e in encodings(tensorrt))


@both_backends
def test_the_tensors_of_a_residual_sum_share_a_profile(scheme):
    b = models.Builder()
    x = b.op("Relu", b.conv(b.input("x", IMAGE), 8, 8), name="stream")
    quantized = quantize(b.model(b.conv(b.op("Add", x, b.conv(x, 8, 8), name="sum"), 8, 8)), scheme)
    ratio = quantized.output_of("stream").encoding.scale / quantized.output_of("sum").encoding.scale
    np.testing.assert_allclose(ratio, ratio[0], rtol=1e-6)


def test_channels_that_are_much_alike_get_one_scale_on_the_cpu():
    b = models.Builder()
    proto = b.model(b.conv(b.input("x", IMAGE), 8, 8, name="conv"))
    data = {"x": models.feeds(proto, 64)["x"].clip(-1, 1) * per_channel(np.linspace(1, 1.1, 8))}
    assert np.ptp(quantize(proto, ONNXRUNTIME, data=data).input_of("conv").encoding.scale) == 0


def test_a_max_pool_keeps_an_encoding_that_suits_the_reader_behind_it():
    b = models.Builder()
    x = b.op("MaxPool", b.op("Relu", b.conv(b.input("x", IMAGE), 8, 8)), kernel_shape=[2, 2], name="pool")
    quantized = quantize(b.model(b.op("ConvTranspose", x, b.weight(8, 8, 2, 2), strides=[2, 2])))
    assert quantized.input_of("pool").encoding is quantized.output_of("pool").encoding
    assert not quantized.input_of("pool").encoding.zero.any()


@both_backends
def test_flattening_gives_the_new_channels_their_own_encoding(scheme):
    b = models.Builder()
    x = b.op("Flatten", b.op("Relu", b.conv(b.input("x", IMAGE), 8, 4)))
    quantized = quantize(b.model(b.gemm(x, 144, 32)), scheme)
    assert quantized.weight_types() == ["int8", "int8"]
    assert quantized.error() < 0.035


@pytest.mark.parametrize("group", [1, 2, 8])
@both_backends
def test_channels_ten_thousand_times_apart_are_all_kept(scheme, group):
    sizes = np.logspace(-2, 2, 8)
    b = models.Builder()
    x = b.op("Mul", b.input("x", IMAGE), per_channel(sizes))
    weight = b.random.normal(size=(group, 8 // group, 8 // group, 9)) / sizes.reshape(group, 1, -1, 1)
    proto = b.model(b.op("Conv", x, np.float32(weight).reshape(8, -1, 3, 3), group=group, pads=[1] * 4))
    assert quantize(proto, scheme).error() < 0.025
    assert quantize(proto, TENSORRT).error() > 0.2


@pytest.mark.parametrize(
    ("gain", "offset"),
    [([0, 0, 1, 1] * 2, 0), ([0, 1] * 4, [3, 0, -2, 0] * 2), (0.1, 5), (0.1, -5), (1e-12, 0), (1e12, 0)],
    ids=["dead", "constant", "above zero", "below zero", "minute", "vast"],
)
@both_backends
def test_awkward_channels_are_stored_well(scheme, gain, offset):
    b = models.Builder()
    proto = b.model(b.conv(b.input("x", IMAGE), 8, 8, outputs=["y"]))
    seen, new = (
        {"x": models.feeds(proto, 64, seed)["x"] * per_channel(gain) + per_channel(offset)} for seed in (0, 1)
    )
    quantized = quantize(proto, scheme, data=seen)
    assert all((e.scale > 0).all() and np.isfinite(e.scale).all() for e in encodings(quantized))
    assert quantized.error(new) < 0.02


@both_backends
def test_a_channel_that_was_silent_in_calibration_can_fire(scheme):
    b = models.Builder()
    proto = b.model(b.conv(b.input("x", IMAGE), 8, 8))
    seen = {"x": models.feeds(proto, 64)["x"] * per_channel([0] + [1] * 7)}
    assert quantize(proto, scheme, data=seen).error() < 0.02


@both_backends
def test_a_dead_channel_with_huge_weights_does_not_drown_the_others(scheme):
    b = models.Builder()
    x = b.op("Mul", b.input("x", IMAGE), per_channel([0] + [1] * 7))
    weight = b.random.normal(size=(8, 8, 1, 1)) * per_channel([1000] + [1] * 7)
    assert quantize(b.model(b.op("Conv", x, np.float32(weight))), scheme).error() < 0.02


def test_no_levels_are_spent_where_the_activation_is_flat():
    b = models.Builder()
    weight = np.float32(b.random.normal(0, 3, (8, 8, 3, 3)))
    x = b.op("Conv", b.input("x", IMAGE), weight, name="conv")
    encoding = quantize(b.model(b.conv(b.op("HardSwish", x), 8, 8)), ONNXRUNTIME).output_of("conv").encoding
    assert ((-128 - encoding.zero) * encoding.scale > -15).all()
    assert ((127 - encoding.zero) * encoding.scale > 60).all()


@both_backends
def test_a_tensor_that_is_always_zero_is_harmless(scheme):
    b = models.Builder()
    x = b.op("Relu", b.op("Sub", b.conv(b.input("x", IMAGE), 8, 8), 100.0))
    assert quantize(b.model(b.conv(x, 8, 8)), scheme).error() < 1e-3


def test_no_levels_are_spent_on_a_branch_that_its_shortcut_cannot_lift_above_zero():
    b = models.Builder()
    x = b.op("Relu", b.conv(b.input("x", IMAGE), 8, 8))
    branch = b.op("Conv", x, b.weight(8, 8, 1, 1), np.float32([-500] + [0] * 7), name="branch")
    quantized = quantize(b.model(b.conv(b.op("Relu", b.op("Add", branch, x)), 8, 8)), ONNXRUNTIME)
    assert quantized.output_of("branch").encoding.scale.max() < 0.5
    assert quantized.error() < 0.03


@both_backends
def test_a_tensor_keeps_its_own_profile_where_the_common_one_would_ruin_it(scheme):
    sizes = np.float32([0.001] * 4 + [1] * 4)
    b = models.Builder()
    x = b.op("Mul", b.input("x", IMAGE), per_channel(sizes))
    branch = b.op("Conv", x, np.float32(b.random.normal(size=(8, 8, 1, 1))) / per_channel(sizes))
    assert quantize(b.model(b.conv(b.op("Add", branch, x), 8, 8)), scheme).error() < 0.03
