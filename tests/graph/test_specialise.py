import numpy as np
import pytest
from onnx import TensorProto

from tensorgraft.errors import InputError
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.specialise import specialise
from tests import models
from tests.graph.checks import ops, output_shape, prepared
from tests.models import to_bytes


def size(b, x, axis):
    return b.op("Unsqueeze", b.op("Gather", b.op("Shape", x), axis), [0])


def tensorflow_target(b, x):
    shape = b.op("Cast", b.op("Cast", b.op("Shape", x), to=TensorProto.INT32), to=TensorProto.FLOAT)
    batch = b.op("Cast", b.op("Squeeze", b.op("Slice", shape, [0], [1], [0]), [0]), to=TensorProto.INT32)
    return b.op(
        "Cast", b.op("Concat", b.op("Unsqueeze", batch, [0]), np.int32([96]), axis=0), to=TensorProto.INT64
    )


TARGETS = {
    "torchscript": (lambda b, x: b.op("Concat", size(b, x, 0), [-1], axis=0), ("batch", 96)),
    "dynamo": (lambda b, x: b.op("Concat", b.op("Shape", x, end=1), [96], axis=0), ("batch", 96)),
    "tensorflow": (tensorflow_target, ("batch", 96)),
    "minus one": (lambda b, x: [-1, 96], ("batch", 96)),
    "zero": (lambda b, x: [0, -1], ("batch", 96)),
    "rows": (lambda b, x: [-1, 4], ("24*batch", 4)),
    "product": (
        lambda b, x: b.op("Concat", b.op("Mul", size(b, x, 0), size(b, x, 1)), [-1], axis=0),
        ("6*batch", 16),
    ),
    "quotient": (
        lambda b, x: b.op("Concat", b.op("Div", b.op("ReduceProd", b.op("Shape", x)), 8), [8], axis=0),
        ("12*batch", 8),
    ),
}


@pytest.mark.parametrize("idiom", TARGETS)
def test_reshapes_keep_the_batch_and_get_a_constant_target(idiom):
    target, dims = TARGETS[idiom]
    b = models.Builder()
    x = b.input("x", ("N", 6, "H", "W"))
    model = prepared(b.model(b.op("Reshape", x, target(b, x))), free=4)
    assert ops(model) == ["Reshape"]
    assert output_shape(model) == dims
    assert models.run(to_bytes(model), {"x": np.zeros((0, 6, 4, 4), np.float32)}).popitem()[1].size == 0


def expand_like_torch(b, x):
    target = b.op("Concat", size(b, x, 0), [-1, 2], axis=0)
    ones = b.op("Add", b.op("ConstantOfShape", b.op("Shape", target)), 1.0)
    return b.op(
        "Expand",
        b.weight(1, 5, 1),
        b.op("Where", b.op("Equal", target, -1), b.op("Cast", ones, to=TensorProto.INT64), target),
    )


SHAPES = {
    "flatten": (lambda b, x: b.op("Flatten", x, axis=2), ("2*batch", 16)),
    "concat": (lambda b, x: b.op("Concat", x, x, axis=0), ("2*batch", 2, 4, 4)),
    "tile": (lambda b, x: b.op("Tile", x, [3, 1, 2, 1]), ("3*batch", 2, 8, 4)),
    "scales": (lambda b, x: b.op("Resize", x, "", [1.0, 1.0, 1.5, 2.0]), ("batch", 2, 6, 8)),
    "sizes": (
        lambda b, x: b.op("Resize", x, "", "", b.op("Concat", b.op("Shape", x, end=2), [3, 5], axis=0)),
        ("batch", 2, 3, 5),
    ),
    "whole slice": (lambda b, x: b.op("Slice", x, [0, 1], [2**31 - 1, 2]), ("batch", 1, 4, 4)),
    "expand": (expand_like_torch, ("batch", 5, 2)),
    "fill": (lambda b, x: b.op("ConstantOfShape", b.op("Shape", x)), ("batch", 2, 4, 4)),
    "there and back": (lambda b, x: b.op("Reshape", b.op("Reshape", x, [2, -1]), [-1, 8]), ("4*batch", 8)),
    "first hundred": (lambda b, x: b.op("Slice", x, [0], [100]), ("min(batch, 100)", 2, 4, 4)),
    "one more row": (lambda b, x: b.op("Concat", x, b.weight(1, 2, 4, 4), axis=0), ("batch + 1", 2, 4, 4)),
    "batch second": (lambda b, x: b.op("Transpose", x, perm=[1, 0, 2, 3]), (2, "batch", 4, 4)),
    "data dependent": (lambda b, x: b.op("NonZero", x), None),
}


@pytest.mark.parametrize("case", SHAPES)
def test_a_shape_is_claimed_only_when_it_is_proven(case):
    build, dims = SHAPES[case]
    b = models.Builder()
    assert output_shape(prepared(b.model(build(b, b.input("x", ("N", 2, 4, 4)))))) == (dims)


def test_the_batch_size_as_a_number_is_still_computed_at_run_time():
    b = models.Builder()
    x = b.input("x", ("N", 4))
    halves = b.op("Div", b.op("Sub", b.op("Shape", x), 6), 2)
    prepared(
        b.model(
            halves,
            b.op("Equal", size(b, x, 0), 1),
            b.op("Div", x, b.op("Cast", size(b, x, 0), to=TensorProto.FLOAT)),
        )
    )


def test_the_copy_shares_weights_and_leaves_the_model_alone():
    model = clean(read(models.resnet()))
    before = to_bytes(model)
    copy = specialise(model, {"x": (5, 3, 32, 32)})
    assert output_shape(copy) == (5, 10)
    assert to_bytes(model) == before
    for name, value in copy.graph.initializers.items():
        assert np.shares_memory(value.const_value.numpy(), model.graph.initializers[name].const_value.numpy())


def test_shapes_that_the_model_cannot_take_name_the_node():
    b = models.Builder()
    model = clean(read(b.model(b.op("MatMul", b.input("x", ("N", "K")), b.weight(4, 2), name="head"))))
    with pytest.raises(InputError, match=r"cannot take input shapes .* MatMul node 'head'"):
        specialise(model, {"x": (2, 5)})


def test_a_range_whose_bound_turns_out_to_be_a_vector_of_one_still_runs():
    b = models.Builder()
    x = b.input("x", ("N", "length"))
    bound = b.op("Slice", b.op("Shape", x), b.op("Abs", [1]), [2])
    proto = b.model(b.op("Add", x, b.op("Cast", b.op("Range", 0, bound, 1), to=TensorProto.FLOAT)))
    twin = models.Builder()
    like = twin.model(
        twin.op(
            "Add",
            twin.input("x", ("N", 8)),
            np.arange(8, dtype=np.float32),
            outputs=proto.graph.node[-1].output,
        )
    )
    assert ops(prepared(proto, like=like)) == ["Add"]


@pytest.mark.parametrize(("mode", "sides"), [("nearest", [12, 9]), ("linear", [7, 13]), ("cubic", [5, 11])])
def test_sizes_that_hold_the_batch_become_scales(mode, sides):
    b = models.Builder()
    x = b.input("x", ("N", 2, 6, 6))
    sizes = b.op("Concat", b.op("Shape", x, end=2), sides, axis=0)
    assert ops(prepared(b.model(b.op("Resize", x, "", "", sizes, mode=mode)))) == ["Resize"]


def test_an_expansion_to_another_value_s_shape_needs_no_shape():
    b = models.Builder()
    x = b.input("x", ("N", 2, 6, 6))
    assert "Shape" not in ops(prepared(b.model(b.op("Expand", b.op("GlobalMaxPool", x), b.op("Shape", x)))))


def test_padding_other_axes_keeps_the_batch():
    b = models.Builder()
    model = prepared(b.model(b.op("Pad", b.input("x", ("N", 2, 6)), [1, 2], "", [-1])))
    assert output_shape(model) == ("batch", 2, 9)
