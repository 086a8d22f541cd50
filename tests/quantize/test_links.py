"""Tensors that are joined or cut get types and encodings that let a backend leave them where they are."""

import numpy as np
import pytest

from tensorgraft.ir.tensor import FLOAT16, INT8
from tensorgraft.quantize.scheme import GPU, ONNXRUNTIME, TENSORRT
from tests import models
from tests.ir.checks import started
from tests.quantize.programs import quantize

IMAGE = ("batch", 8, 6, 6)
every_scheme = pytest.mark.parametrize(
    "scheme", [GPU, ONNXRUNTIME, TENSORRT], ids=["gpu", "onnxruntime", "tensorrt"]
)


def table(*tensors):
    return np.concatenate([np.stack([t.encoding.scale, t.encoding.zero]) for t in tensors], axis=1)


def partial_stage():
    b, x = started(IMAGE)
    halves = b.op("Split", b.op("Relu", b.conv(x, 8, 8, name="first")), [4, 4], axis=1, outputs=["a", "b"])
    total = b.op("Add", halves[1], b.conv(halves[1], 4, 4, 3, name="padded"))
    pooled = b.op("MaxPool", total, kernel_shape=[3, 3], pads=[1] * 4)
    return b.model(b.conv(b.op("Concat", *halves, total, pooled, axis=1, name="concat"), 16, 8))


@every_scheme
def test_joined_and_cut_tensors_agree_on_each_channel(scheme):
    quantized = quantize(partial_stage(), scheme)
    parts = [quantized.program.tensors[name] for name in quantized.layer("concat").inputs]
    np.testing.assert_array_equal(table(*parts), table(quantized.output_of("concat")))
    np.testing.assert_array_equal(table(*parts[:2]), table(quantized.output_of("first")))
    assert quantized.error() < 0.06


def test_only_the_channels_that_a_transposed_convolution_reads_lose_their_zero_points():
    b, x = started(IMAGE)
    halves = b.op("Split", b.op("Relu", b.conv(x, 8, 8, name="first")), [4, 4], axis=1, outputs=["a", "b"])
    larger = b.op("ConvTranspose", halves[1], b.weight(4, 4, 2, 2), strides=[2, 2])
    quantized = quantize(b.model(b.conv(halves[0], 4, 4, 3), larger))
    assert quantized.output_of("first").encoding.zero.tolist() == [-128] * 4 + [0] * 4


def test_raising_one_reader_raises_all_that_shares_its_buffer():
    quantized = quantize(partial_stage(), overrides={"padded": "fp16"})
    assert quantized.output_of("first").dtype == quantized.output_of("concat").dtype == FLOAT16


@every_scheme
def test_a_dense_block_is_int8_though_no_convolution_reads_its_joins(scheme):
    b, x = started(IMAGE)
    parts = [b.op("AveragePool", b.conv(x, 8, 8), kernel_shape=[2, 2])]
    for index in range(3):
        joined, channels = b.op("Concat", *parts, axis=1, name=f"join{index}"), 8 * len(parts)
        parts.append(b.conv(b.op("Relu", b.batchnorm(joined, channels)), channels, 8, 3))
    quantized = quantize(b.model(parts[-1]), scheme)
    tensors = [quantized.program.tensors[name] for name in quantized.layer("join2").inputs]
    np.testing.assert_array_equal(table(*tensors), table(quantized.output_of("join2")))


@every_scheme
def test_a_fill_beyond_the_values_is_not_clipped(scheme):
    b, x = started(IMAGE)
    joined = b.op("Concat", b.op("Sigmoid", b.conv(x, 8, 4)), b.op("Tanh", b.conv(x, 8, 4)), axis=1)
    quantized = quantize(b.model(b.conv(b.op("Pad", joined, [1, 1], 3.0, [2], name="pad"), 8, 4)), scheme)
    assert quantized.output_of("pad").dtype == INT8
    assert quantized.error() < 0.05


def test_the_bias_of_a_transposed_convolution_makes_up_for_rounding():
    b, x = started(IMAGE)
    y = b.op("ConvTranspose", b.op("Add", x, 20.0), b.weight(8, 16, 2, 2), strides=[2, 2])
    quantized, data = quantize(b.model(y)), {"x": np.zeros((1, *IMAGE[1:]), np.float32)}
    drift = quantized.run(data)[0] - models.run(quantized.proto, data)[y]
    assert np.abs(drift.mean(axis=(0, 2, 3))).mean() < np.abs(drift).mean() / 3


def test_attention_multiplies_in_one_float_type():
    b, x = started(("batch", 6, 8))
    queries, keys = (b.op("MatMul", x, b.weight(8, 8, scale=0.3)) for _ in range(2))
    scores = b.op("MatMul", queries, b.op("Transpose", keys, perm=[0, 2, 1]), name="scores")
    quantized = quantize(b.model(b.op("MatMul", b.op("Softmax", scores), x, name="mix")))
    tensors = quantized.program.tensors
    layer = quantized.layer("scores")
    assert {tensors[name].dtype for name in (layer.query, layer.key, layer.value)} == {FLOAT16}
    assert quantized.error() < 0.05
