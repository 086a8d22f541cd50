"""Every flavour of ONNX computes what the layer reference does."""

import numpy as np
import pytest

from tensorgraft.backends.onnxruntime.integer import IntegerWriter
from tensorgraft.backends.onnxruntime.qdq import QdqWriter
from tensorgraft.backends.onnxruntime.writer import Writer
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.ir.layer import Copy, Window
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.onnxruntime.programs import Builder, assert_matches_reference

pytestmark = pytest.mark.parametrize("flavour", [Writer, QdqWriter, IntegerWriter])
KINDS = pytest.mark.parametrize("kind", ["nothing", "scale", "both", FLOAT32], ids=str)

SAME = Window((3, 3), before=(1, 1), after=(1, 1))
CONVS = {
    "product": ((1, 5, 6, 8), 16, Window(), 1),
    "matrix": ((1, 7), 5, Window(), 1),
    "tokens": ((2, 5, 7), 6, Window(), 1),
    "padded": ((1, 6, 7, 8), 16, SAME, 1),
    "unpadded": ((1, 6, 7, 6), 4, Window((2, 3)), 2),
    "strided": ((1, 7, 8, 8), 8, Window(stride=(2, 2)), 1),
    "dilated": ((1, 9, 9, 5), 3, Window((3, 2), (1, 2), (2, 3), (2, 0), (1, 3)), 1),
    "depthwise": ((1, 6, 6, 16), 16, SAME, 16),
    "odd depthwise": ((1, 6, 6, 5), 5, SAME, 5),
    "one-dimensional": ((1, 11, 4), 8, Window((1, 3), (1, 2), before=(0, 1), after=(0, 1)), 1),
    "stem": ((1, 16, 12, 3), 8, Window((7, 7), (2, 2), before=(3, 3), after=(3, 3)), 1),
    "stem of patches": ((1, 8, 16, 3), 8, Window((4, 4), (4, 4)), 1),
    "stem of stride 1": ((1, 6, 8, 2), 8, Window((3, 5), before=(1, 2), after=(1, 2)), 1),
    "stem of odd size": ((1, 15, 13, 3), 8, Window((7, 7), (2, 2), before=(3, 3), after=(3, 3)), 1),
    "small stem": ((1, 8, 8, 3), 8, Window((3, 3), (2, 2), after=(1, 1)), 1),
    "grey stem": ((1, 8, 8, 1), 8, SAME, 1),
    "patches": ((1, 8, 12, 3), 8, Window((4, 4), (4, 4)), 1),
}


@KINDS
@pytest.mark.parametrize("case", CONVS)
def test_convolutions(flavour, kind, case):
    shape, filters, window, groups = CONVS[case]
    b = Builder()
    y = b.conv(b.input(shape, kind), filters, kind, window, groups, apply("Max", RESULT, 0), zero=-100)
    assert_matches_reference(b.program(y), flavour)


@pytest.mark.parametrize("window", [Window(), SAME])
@pytest.mark.parametrize("output", ["scale", FLOAT32], ids=str)
def test_any_epilogue_follows_a_convolution(flavour, window, output):
    b = Builder()
    x, side = b.input((1, 4, 5, 8), "scale"), b.input((1, 1, 1, 8), "both")
    epilogue = apply("Add", apply("Mul", RESULT, apply("Sigmoid", RESULT)), Load(side))
    assert_matches_reference(b.program(b.conv(x, 8, output, window, epilogue=epilogue)), flavour)


@pytest.mark.parametrize("bounds", [(0, 1.5), (2, 1), (-np.inf, 1), (np.linspace(-1, 1, 8), 9)], ids=str)
def test_clamps_inside_the_range_are_applied(flavour, bounds):
    b = Builder()
    epilogue = apply("Min", constant(bounds[1]), apply("Max", RESULT, constant(bounds[0])))
    assert_matches_reference(
        b.program(b.conv(b.input((1, 4, 4, 8), "scale"), 8, "scale", epilogue=epilogue)), flavour
    )


def test_a_bias_too_large_for_int32_is_kept(flavour):
    if flavour is QdqWriter:
        pytest.skip("ONNX Runtime makes the bias int32 itself; the quantizer leaves room for that")
    b = Builder()
    y = b.conv(b.input((1, 4, 4, 8), "nothing"), 8, "nothing", SAME)
    b.layers[-1].scale[0] = 1e-12
    b.layers[-1].bias[0] = 1
    assert_matches_reference(b.program(y), flavour)


POOLS = {
    "padded": (Window((3, 3), (2, 2), before=(1, 1), after=(1, 1)), False),
    "overhanging": (Window((3, 3), (2, 2), before=(1, 0), after=(1, 0)), True),
    "dilated": (Window((2, 2), dilation=(3, 2), before=(2, 0), after=(2, 1)), False),
    "global": (Window((6, 8)), False),
}


@KINDS
@pytest.mark.parametrize("case", POOLS)
@pytest.mark.parametrize(
    ("pooling", "count_padding"), [("max", False), ("average", False), ("average", True)]
)
def test_pools(flavour, kind, case, pooling, count_padding):
    b = Builder()
    y = b.pool(b.input((1, 6, 8, 5), kind), pooling, kind, *POOLS[case], count_padding)
    assert_matches_reference(b.program(y), flavour)


@KINDS
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("other", [(1, 4, 5, 6), (1, 1, 1, 6), (1, 4, 5, 1)], ids=str)
def test_two_tensors_combine_and_broadcast(flavour, kind, op, other):
    b = Builder()
    x, y = b.input((1, 4, 5, 6), kind), b.input(other, kind, scale=0.021, zero=7)
    z = b.pointwise(apply("Max", apply(op, Load(y), Load(x)), 0), (1, 4, 5, 6), kind, scale=0.043)
    assert_matches_reference(b.program(z), flavour)


@KINDS
def test_an_int8_tensor_is_gated_by_a_float_one(flavour, kind):
    b = Builder()
    x, gate = b.input((1, 4, 5, 6), kind), b.input((1, 1, 1, 6), FLOAT32)
    z = b.pointwise(apply("Mul", Load(x), Load(gate)), (1, 4, 5, 6), kind, scale=0.043)
    assert_matches_reference(b.program(z), flavour)


@KINDS
@pytest.mark.parametrize("shape", [(), (6,), (1, 4, 1, 6), (2, 1, 5, 1)], ids=str)
def test_constants_broadcast_and_repeat_for_the_batch(flavour, kind, shape):
    b = Builder()
    x = Load(b.input((2, 4, 5, 6), kind))
    shifted = apply("Add", x, constant(b.random.normal(size=shape)))
    hard = apply("Min", apply("Max", shifted, -1), 1)
    assert_matches_reference(b.program(b.pointwise(apply("Mul", x, hard), (2, 4, 5, 6), kind)), flavour)


@KINDS
@pytest.mark.parametrize("bounds", [(0, 1), (0, 6), (1, 0)], ids=str)
def test_ramps(flavour, kind, bounds):
    b = Builder()
    x = Load(b.input((1, 4, 5, 6), kind))
    ramp = apply("Min", apply("Max", apply("Add", apply("Mul", x, 0.7), 0.5), bounds[0]), bounds[1])
    assert_matches_reference(b.program(b.pointwise(apply("Mul", x, ramp), (1, 4, 5, 6), kind)), flavour)


@KINDS
def test_an_epilogue_smaller_than_the_output_fills_it(flavour, kind):
    b = Builder()
    y = b.pointwise(apply("Tanh", Load(b.input((1, 1, 5, 6), kind))), (1, 4, 5, 6), kind)
    assert_matches_reference(b.program(y), flavour)


@KINDS
@pytest.mark.parametrize(
    ("order", "shape"),
    [
        ((0, 2, 3, 1), (1, 4, 4, 4)),
        ((0, 3, 1, 2), (1, 64)),
        ((0, 2, 1, 3), (1, 16, 4)),
        ((0, 1, 2, 3), (4, 8, 2)),
    ],
    ids=str,
)
def test_copies(flavour, kind, order, shape):
    b = Builder()
    x = b.pool(b.input((1, 5, 5, 4), kind), "max", kind, Window((2, 2)))
    assert_matches_reference(b.program(b.layer(Copy, shape, kind, {"input": x, "order": order})), flavour)


@pytest.mark.parametrize("window", [Window(), SAME])
def test_a_float_layer_among_int8_ones_keeps_its_weights(flavour, window):
    b = Builder()
    x = b.pointwise(Load(b.input((1, 6, 6, 16), "nothing")), (1, 6, 6, 16), FLOAT32)
    y = b.conv(x, 16, "nothing", window)
    b.layers[-1].weight[0] *= 1000  # one scale for all the weights would erase the other filters
    assert_matches_reference(b.program(y), flavour)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_sixteen_bit_tensors_are_rounded(flavour, dtype):
    b = Builder()
    x = b.input((1, 64), FLOAT32)
    large = b.pointwise(apply("Add", Load(x), 1000), (1, 64), dtype)
    assert_matches_reference(
        b.program(b.pointwise(apply("Sub", Load(large), 1000), (1, 64), FLOAT32)), flavour
    )


def test_float16_overflows(flavour):
    b = Builder()
    large = b.pointwise(apply("Mul", Load(b.input((1, 64), FLOAT32)), 1e5), (1, 64), FLOAT16)
    assert_matches_reference(b.program(large), flavour)
