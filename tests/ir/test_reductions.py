"""Operators that become Reduce layers."""

import numpy as np
import pytest

from tensorgraft.ir import reference
from tensorgraft.ir.passes.fusion import fuse
from tests.ir.checks import checked, kinds, lowered, real_copies, started

IMAGE = ("batch", 4, 5, 3)


@pytest.mark.parametrize(
    "op", ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
)
@pytest.mark.parametrize("keepdims", [0, 1])
def test_reductions(op, keepdims):
    b, x = started((2, 4, 5, 3))
    y = b.op("Sigmoid", b.conv(x, 4, 4))
    every = [[1], [2], [-1, -2], [1, 3], [0, 3], [1, 2, 3]]
    checked(b.model(*(b.op(f"Reduce{op}", y, axes, keepdims=keepdims) for axes in every)))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_places_of_extremes_among_ties(op, last, keepdims):
    b, x = started(IMAGE)
    y = b.op("Round", x)
    checked(b.model(*(b.op(op, y, axis=axis, keepdims=keepdims, select_last_index=last) for axis in (1, 3))))


def test_the_steps_around_a_reduction_join_it():
    b, x = started(("batch", 5, 3))
    y = b.op("Sqrt", b.op("ReduceMean", b.op("Mul", b.op("Exp", x), b.weight(3)), [-1]))
    assert kinds(checked(b.model(y))) == ["Reduce"]


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LpNormalization"])
@pytest.mark.parametrize("axis", [1, 2, -1])
def test_normalising_an_axis_moves_nothing(op, axis):
    b, x = started(IMAGE)
    assert len(real_copies(checked(b.model(b.conv(b.op(op, b.conv(x, 4, 4), axis=axis), 4, 2))))) == 2


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_layer_and_rms_normalization(axis):
    b, x = started(IMAGE, opset=23)
    y, gain, bias = b.conv(x, 4, 4), b.weight(*IMAGE[axis:]), b.weight(*IMAGE[axis:])
    checked(
        b.model(
            b.op("LayerNormalization", y, gain, bias, axis=axis), b.op("RMSNormalization", y, gain, axis=axis)
        )
    )


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_normalization(groups):
    b, x = started(("batch", 6, 5, 3))
    checked(b.model(b.op("GroupNormalization", x, b.weight(6), b.weight(6), num_groups=groups)))


@pytest.mark.parametrize("side_inputs", [True, False])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_normalization_as_pytorch_exports_it_moves_nothing(groups, side_inputs):
    b, x = started(IMAGE)
    grouped = b.op("Reshape", b.conv(x, 4, 6), [0, groups, -1])
    normal = b.op("InstanceNormalization", grouped, b.weight(groups), b.weight(groups))
    y = b.op("Mul", b.op("Reshape", normal, [0, 6, 5, 3]), b.weight(6, 1, 1))
    assert len(real_copies(checked(b.model(b.conv(y, 6, 2)), side_inputs=side_inputs))) == 2


@pytest.mark.parametrize("op", ["Softmax", "LayerNormalization"])
def test_a_large_offset_neither_overflows_nor_cancels(op):
    b, x = started((1, 4))
    y = b.op(op, x) if op == "Softmax" else b.op(op, x, [1.0] * 4)
    program, values = fuse(lowered(b.model(y))), np.array([[0, 1, 2, 5]], np.float32)
    np.testing.assert_allclose(
        reference.run(program, [values + 2**16]), reference.run(program, [values]), atol=1e-6
    )


def test_the_logarithm_of_a_sum_of_nothing_but_zeros():
    b, x = started((1, 4))
    program = lowered(b.model(b.op("ReduceLogSumExp", x, [1])))
    assert reference.run(program, [np.full((1, 4), -np.inf, np.float32)]) == [-np.inf]
