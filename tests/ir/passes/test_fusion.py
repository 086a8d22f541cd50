import numpy as np
import pytest
from onnx import TensorProto

from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, loads, walk
from tensorgraft.ir.layer import Conv
from tensorgraft.ir.passes.fusion import MAX_EPILOGUE_NODES, MAX_LOADS, fuse
from tests import models
from tests.ir.checks import checked, kinds, lowered


@pytest.fixture
def b():
    return models.Builder()


@pytest.fixture
def x(b):
    return b.input("x", ("batch", 4, 5, 6))


def convs(program):
    return [layer for layer in program.layers if isinstance(layer, Conv)]


def silu(b, x):
    return b.op("Mul", x, b.op("Sigmoid", x))


def test_a_resnet_is_convolutions_and_pools_after_one_copy():
    assert kinds(checked(models.resnet())) == ["Copy", "Conv", "Pool", *["Conv"] * 11, "Pool", "Conv"]


def test_a_diamond_closes_inside_the_epilogue(b, x):
    y = b.conv(x, 4, 4)
    y = b.op("Mul", y, b.op("Tanh", b.op("Softplus", y)))
    assert kinds(checked(b.model(b.op("Add", silu(b, y), x)))) == ["Copy", "Conv", "Copy"]


def test_scales_and_shifts_fold_into_the_weights(b, x):
    y = b.batchnorm(b.conv(x, 4, 4, 3, group=2), 4)
    y = b.op("Div", b.op("Sub", b.weight(4, 1, 1), b.op("Mul", 3.0, y)), b.weight(4, 1, 1))
    (conv,) = convs(checked(b.model(b.op("Sub", y, 1.0))))
    assert conv.epilogue is RESULT


def test_folding_leaves_shared_weights_alone(b, x):
    weight = b.weight(4, 4, 1, 1)
    checked(b.model(b.batchnorm(b.op("Conv", x, weight), 4), b.op("Conv", x, weight)))


def test_a_scale_is_not_folded_when_the_unscaled_result_is_also_read(b, x):
    y = b.conv(x, 4, 4)
    checked(b.model(b.op("Max", b.op("Mul", y, 0.1), y)))


@pytest.mark.parametrize(("weight", "scale"), [(1e3, 1e3), (1e-3, 1e-4)])
def test_a_scale_is_not_folded_when_float16_weights_cannot_hold_it(b, weight, scale):
    y = b.op("MatMul", b.input("x", (2, 4), np.float16), np.full((4, 4), weight, np.float16))
    (conv,) = convs(fuse(lowered(b.model(b.op("Mul", y, np.float16(scale))))))
    assert conv.weight.max() == np.float16(weight)


def test_nothing_fuses_across_an_output(b, x):
    y = b.op("MatMul", x, b.weight(6, 3))
    assert kinds(checked(b.model(y, b.op("Relu", y)))) == ["Conv", "Pointwise"]


def test_a_tensor_with_two_readers_is_computed_once(b, x):
    y = b.op("Exp", x)
    assert kinds(checked(b.model(b.op("Neg", y), b.op("Sqrt", y)))) == ["Pointwise"] * 3


def test_work_on_a_small_tensor_is_not_repeated_across_a_broadcast(b, x):
    gate = b.op("Sigmoid", b.input("gate", ("batch", 4, 1, 1)))
    assert kinds(checked(b.model(b.op("Mul", x, gate)))) == ["Pointwise"] * 2


def test_normalising_the_input_happens_in_its_copy(b, x):
    y = b.op("Div", b.op("Sub", x, b.weight(4, 1, 1)), b.weight(5, 6))
    assert kinds(checked(b.model(b.conv(y, 4, 4, 3)))) == ["Copy", "Conv", "Copy"]


def test_work_after_the_last_convolution_happens_in_the_output_copy(b, x):
    y = b.conv(x, 4, 4)
    program = checked(b.model(b.op("Add", b.op("Exp", y), b.weight(4, 1, 1)), b.op("GlobalMaxPool", y)))
    assert "Pointwise" not in kinds(program)


def test_a_layer_with_other_readers_writes_an_output_itself(b, x):
    y = b.op("MatMul", x, b.weight(6, 3))
    assert kinds(checked(b.model(b.op("Identity", y), b.op("Relu", y)))) == ["Conv", "Pointwise"]


def test_dead_layers_go_and_do_not_block_fusion(b, x):
    y = b.op("MatMul", x, b.weight(6, 3))
    b.op("Neg", y)
    assert kinds(checked(b.model(b.op("Relu", y)))) == ["Conv"]


def test_a_round_trip_through_float16_still_rounds(b, x):
    y = b.op("Cast", b.op("Cast", x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    values = models.feeds(b.model(y))["x"]
    (actual,) = reference.run(fuse(lowered(b.model(y))), [values])
    np.testing.assert_array_equal(actual, values.astype(np.float16))


def test_epilogues_stay_small(b, x):
    for index in range(2 * MAX_LOADS):
        x = b.op("Add", x, b.input(f"y{index}", ("batch", 4, 5, 6)))
    for _ in range(2 * MAX_EPILOGUE_NODES):
        x = b.op("Tanh", x)
    for layer in checked(b.model(x)).layers:
        assert len(list(walk(layer.epilogue))) <= MAX_EPILOGUE_NODES
        assert len(loads(layer.epilogue)) <= MAX_LOADS


@pytest.mark.parametrize("shortcut_first", [False, True])
def test_a_residual_joins_the_main_branch_and_the_shortcut_runs_before_its_last_two(b, x, shortcut_first):
    for block in "ab":
        shortcut = b.conv(x, 4, 4, name=f"{block}-shortcut") if shortcut_first else None
        y = x
        for index in "123":
            y = b.conv(b.op("Relu", y) if y != x else y, 4, 4, name=block + index)
        operands = (shortcut, y) if shortcut_first else (y, b.conv(x, 4, 4, name=f"{block}-shortcut"))
        x = b.op("Relu", b.op("Add", *operands))
    layers = convs(checked(b.model(x)))
    assert " ".join(conv.nodes[0] for conv in layers) == "a1 a-shortcut a2 a3 b1 b-shortcut b2 b3"
    assert [conv.nodes[0] for conv in layers if loads(conv.epilogue)] == ["a3", "b3"]


def test_without_side_inputs_each_layer_is_one_library_operator(b, x):
    y = b.op("Clip", b.batchnorm(b.conv(x, 4, 4), 4), 0.0, 6.0)
    y = b.op("Relu", b.op("Add", silu(b, b.conv(y, 4, 4, 3)), y))
    program = checked(b.model(silu(b, b.conv(y, 4, 4))), side_inputs=False)
    operators = [[name.rstrip("0123456789") for name in layer.nodes] for layer in program.layers[1:-1]]
    assert operators == [
        ["conv", "batchnormalization", "clip"],
        ["conv"],
        ["sigmoid", "mul"],
        ["add", "relu"],
        ["conv", "sigmoid", "mul"],
    ]
