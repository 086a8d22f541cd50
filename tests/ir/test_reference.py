"""The int8 half of the reference. The other tests compare its floating-point half with ONNX Runtime."""

import numpy as np

from tensorgraft.ir import reference
from tensorgraft.ir.layer import Conv, Window
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, FLOAT32, INT8, Encoding, Origin, Tensor
from tests import models
from tests.sizes import batched

ORIGIN = Origin("x", 1)


def int8(shape, scale, zero):
    return Tensor(shape, INT8, ORIGIN, Encoding(np.array(scale, np.float32), np.array(zero, np.int32)))


def test_encoding_rounds_half_to_even_after_the_zero_point_and_saturates():
    tensor = int8((4, 2), [1, 0.5], [0, 1])
    real = np.array([[0.5, 0.25], [1.5, 0.75], [-200, -np.inf], [200, np.inf]], np.float32)
    stored = reference.encode(real, tensor)
    assert stored.tolist() == [[0, 2], [2, 2], [-128, -128], [127, 127]]
    assert reference.decode(stored, tensor)[2].tolist() == [-128, -64.5]


def test_an_int8_convolution_sums_exactly_and_pads_with_the_zero_point():
    b = models.Builder()
    stored = b.random.integers(64, 128, (2, 5, 4, 512), dtype=np.int8)  # sums pass 2**24
    weight = b.random.integers(32, 64, (3, 3, 3, 512), dtype=np.int8)
    x = b.input("x", (2, 512, 5, 4), np.uint8)
    model = b.model(b.op("ConvInteger", x, weight.transpose(0, 3, 1, 2), np.uint8(3), pads=[1] * 4))
    (sums,) = models.run(model, {"x": (stored.view(np.uint8) + 128).transpose(0, 3, 1, 2).copy()}).values()

    conv = Conv(
        nodes=(),
        input="x",
        output="y",
        weight=weight,
        bias=np.zeros(3, np.float32),
        scale=np.full(3, 0.5, np.float32),
        window=Window(size=(3, 3), before=(1, 1), after=(1, 1)),
    )
    tensors = {"x": int8((1, 5, 4, 512), [7] * 512, [-125] * 512), "y": Tensor((1, 5, 4, 3), FLOAT32, ORIGIN)}
    (actual,) = reference.run(batched(Program(tensors, (conv,), ("x",), ("y",))), [stored])
    np.testing.assert_array_equal(actual, sums.transpose(0, 2, 3, 1).astype(np.float32) / 2)


def test_fp8_rounds_ties_to_even_and_saturates():
    tensor = Tensor((6,), FLOAT8, None, Encoding(np.full(6, 2, np.float32), np.zeros(6, np.int32)))
    stored = reference.encode(np.array([34, 38, 0.7, 1000, -np.inf, 2**-10]), tensor)
    assert reference.decode(stored, tensor).tolist() == [32, 40, 0.6875, 896, -896, 0]
