from dataclasses import replace

import numpy as np
import pytest

from tensorgraft.ir.layer import Conv, Window
from tensorgraft.quantize.interchange.fixed import FixedScales, Scale
from tensorgraft.quantize.scaling.weights import round_weights
from tensorgraft.quantize.scheme import GPU, ONNXRUNTIME, TENSORRT
from tests import models
from tests.quantize.measuring import measure
from tests.quantize.programs import quantize

WEIGHT = np.random.default_rng(0).normal(size=(6, 3, 3, 4)).astype(np.float32)
STEPS = np.float32([0.1, 0.2, 0.05, 0.1])


def conv(weight=WEIGHT, bias=0.0):
    bias = np.full(len(weight), bias, np.float32)
    return Conv(
        nodes=("conv",), input="x", output="y", weight=weight, bias=bias, window=Window(weight.shape[1:3])
    )


def real_weight(layer):
    return layer.weight * layer.scale[:, None, None, None].astype(np.float64) / STEPS


def seen(rows):
    return measure(np.float32(rows), 1, factor=True)


def test_the_bias_makes_the_mean_input_come_out_right():
    mean = np.float32([5, -3, 2, 9])
    measured = measure(mean[None], 1)
    layer = round_weights(conv(), STEPS, replace(measured, signs=0 * measured.signs))  # as if it were exact
    found = (real_weight(layer) * mean).sum((1, 2, 3)) + layer.bias
    np.testing.assert_allclose(found, (WEIGHT * mean).sum((1, 2, 3)), atol=1e-4)


def test_the_bias_makes_up_for_small_inputs_that_round_to_zero():
    rows = -np.random.default_rng(0).uniform(0, 0.4, (1000, 4)) * STEPS
    layer = round_weights(conv(), STEPS, seen(rows))
    np.testing.assert_allclose(layer.bias, (WEIGHT * rows.mean(0)).sum((1, 2, 3)), atol=2e-3)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 5)])
def test_errors_cancel_between_channels_that_vary_together(size):
    random = np.random.default_rng(0)
    weight, steps = np.float32(random.normal(size=(32, *size, 24))), np.full(24, 0.1, np.float32)
    rows = random.normal(size=(2000, 3)) @ random.normal(size=(3, 24)) + random.normal(0, 0.1, (2000, 24))

    def error(statistics):
        layer = round_weights(conv(weight), steps, statistics)
        lost = layer.weight * layer.scale[:, None, None, None] / steps - weight
        return np.linalg.norm(lost.sum((1, 2)) @ rows.T)

    assert error(seen(rows)) < error(None) * 0.7


def test_errors_cancel_between_the_many_channels_of_tokens():
    random = np.random.default_rng(0)
    weight, steps = np.float32(random.normal(size=(16, 1, 1, 300))), np.full(300, 0.1, np.float32)
    tokens = random.normal(size=(40, 30, 8)) @ random.normal(size=(8, 300))

    def error(statistics):
        layer = round_weights(conv(weight), steps, statistics)
        lost = layer.weight * layer.scale[:, None, None, None] / steps - weight
        return np.linalg.norm(tokens @ lost[:, 0, 0].T)

    assert error(measure(tokens, 2, factor=True)) < error(None) * 0.6


def test_errors_cancel_over_each_window():
    layer = round_weights(conv(), STEPS)
    errors = (real_weight(layer) - WEIGHT) * STEPS / layer.scale[:, None, None, None]
    assert abs(errors).max() < 1 and abs(errors.sum((1, 2))).max() < 0.501


@pytest.mark.parametrize("size", [0, 1e-12, 1e-38])
def test_near_zero_weights_keep_their_bias_within_int32(size):
    layer = round_weights(conv(WEIGHT * np.float32(size), bias=7), STEPS, seen(np.ones((1, 4))))
    assert (abs(layer.bias / layer.scale) < 2**30).all()
    np.testing.assert_allclose(np.rint(layer.bias / layer.scale) * layer.scale, 7, rtol=1e-6)


def test_given_weight_scales_are_kept_only_where_the_weights_lie_on_them():
    whole = np.rint(WEIGHT * 10)
    weight = whole * np.float32(0.25)
    weight[0] *= 1.37  # as a folded normalisation does
    layer = round_weights(conv(weight), np.full(4, 0.5, np.float32), given=np.float32(0.25))
    np.testing.assert_array_equal(layer.weight[1:], whole[1:])
    assert abs(layer.weight[0]).max() == 127


def test_fixed_scales_are_kept_and_what_has_none_stays_in_float():
    b = models.Builder()
    hidden = b.op("Relu", b.conv(b.input("x", ("batch", 4, 6, 6)), 4, 4))
    proto = b.model(b.conv(hidden, 4, 4, 3, name="padded"))
    scales = FixedScales({hidden: Scale(0.03125, -128)})
    onnxruntime, gpu = (quantize(proto, scheme, scales=scales) for scheme in (ONNXRUNTIME, GPU))
    assert onnxruntime.weight_types() == ["float32", "int8"]
    for quantized in (onnxruntime, gpu):
        assert set(quantized.input_of("padded").encoding.scale) == {0.03125}
        assert set(quantized.input_of("padded").encoding.zero) == {-128}
    symmetric = quantize(proto, TENSORRT, scales=scales).input_of("padded").encoding
    np.testing.assert_allclose(symmetric.scale * 127, 0.03125 * 255, rtol=1e-6)
    assert max(onnxruntime.error(), gpu.error()) < 0.03
