import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from onnx import shape_inference

from tensorgraft.graph.shapes import to_shape
from tensorgraft.ir import reference
from tensorgraft.ir.lowering import lower, refusal
from tensorgraft.ir.passes.fusion import fuse
from tests import models
from tests.ir.checks import checked, kinds, real_copies
from tests.sizes import free_batch

IMAGE = ("batch", 4, 6, 6)


def inferred(b, *outputs):
    graph, batch = ir.from_proto(shape_inference.infer_shapes(b.model(*outputs))).graph, free_batch()
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = to_shape(batch if dim == "batch" else dim for dim in value.shape)
    return graph


@pytest.mark.parametrize(
    ("shape", "build", "reason"),
    [
        (IMAGE, lambda b, x: b.op("Unique", x), "unsupported operator"),
        (IMAGE, lambda b, x: b.op("Relu", x, domain="vendor"), "unsupported operator"),
        (("batch", 4, "height", 6), lambda b, x: b.op("Relu", x), "shape of 'x' is not known"),
        ((2, 0, 3), lambda b, x: b.op("Relu", x), "is empty"),
        ((2, 2**15, 2**15), lambda b, x: b.op("Relu", x), "too large"),
        (("batch", 4, 3, 3, 3, 2), lambda b, x: b.conv(x, 4, 4, (1, 1, 1, 1)), "4-D window"),
        (IMAGE, lambda b, x: b.conv(x, 4, 4, 3, auto_pad="SAME_UPPER"), "automatic padding"),
        (IMAGE, lambda b, x: b.conv(x, 5, 4), "do not match"),
        (IMAGE, lambda b, x: b.op("Conv", x, b.weight(3, 4, 1, 1), b.weight(2)), "do not match"),
        ((2, 4), lambda b, x: b.op("Gemm", x, b.weight(4, 4), b.weight(3)), "does not broadcast"),
        (IMAGE, lambda b, x: b.op("AveragePool", x, kernel_shape=[2, 2], pads=[2] * 4), "nothing but"),
        (IMAGE, lambda b, x: b.op("Dropout", x, 0.5, True), "training mode"),
        (IMAGE, lambda b, x: b.op("Gather", x, [4], axis=1), "out of range"),
        (
            (1, 1, 99),
            lambda b, x: b.op("Resize", x, "", "", [1, 1, 2], mode="linear", antialias=1),
            "over 100",
        ),
    ],
)
def test_a_refusal_gives_its_reason(shape, build, reason):
    b = models.Builder()
    graph = inferred(b, build(b, b.input("x", shape)))
    assert reason in refusal(graph[-1])


def test_an_unused_extra_output_is_no_reason_to_refuse():
    b = models.Builder()
    checked(b.model(b.op("MaxPool", b.input("x", IMAGE), kernel_shape=[2, 2], outputs=2)[0]))


def test_a_bfloat16_product_is_rounded_once():
    b = models.Builder()
    x, weight = b.random.normal(size=(2, 8, 8)).astype(ml_dtypes.bfloat16)
    y = b.op("Gemm", b.input("x", ("batch", 8), x.dtype), weight, alpha=2.0)
    graph = inferred(b, b.op("Relu", y))
    (actual,) = reference.run(fuse(lower(list(graph), graph.inputs, graph.outputs)), [x])
    expected = np.maximum(2 * x.astype(np.float64) @ weight.astype(np.float64), 0).astype(x.dtype)
    assert actual.tobytes() == expected.tobytes()


def test_a_channels_last_model_needs_no_copy():
    b = models.Builder()
    x = b.input("x", ("batch", 5, 6, 3))
    for _ in range(2):
        x = b.op("Transpose", b.conv(b.op("Transpose", x, perm=[0, 3, 1, 2]), 3, 3, 3), perm=[0, 2, 3, 1])
        x = b.op("Relu", b.op("Add", x, b.weight(3)))
    assert kinds(checked(b.model(x))) == ["Conv", "Conv"]


def test_two_readers_share_one_copy():
    b = models.Builder()
    x = b.input("x", IMAGE)
    y = b.op("Sum", b.conv(x, 4, 4), b.conv(b.op("Identity", x), 4, 4), x)
    assert kinds(checked(b.model(y))) == ["Copy", "Conv", "Conv", "Copy"]


def test_flattening_pixels_into_tokens_moves_nothing():
    b = models.Builder()
    tokens = b.op("Reshape", b.conv(b.input("x", IMAGE), 4, 5), [0, 5, 36])
    y = b.op("MatMul", b.op("Transpose", tokens, perm=[0, 2, 1]), b.weight(5, 3))
    assert len(real_copies(checked(b.model(y)))) == 1


def test_a_gate_that_passes_through_rank_two_moves_nothing():
    b = models.Builder()
    x = b.conv(b.input("x", IMAGE), 4, 3)
    gate = b.op("Sigmoid", b.gemm(b.op("Flatten", b.op("GlobalAveragePool", x)), 3, 3))
    y = b.op("Mul", x, b.op("Reshape", gate, [-1, 3, 1, 1]))
    assert kinds(checked(b.model(y))) == ["Copy", "Conv", "Pool", "Conv", "Pointwise", "Copy"]


def test_a_value_named_like_a_reordered_tensor_keeps_its_name():
    b = models.Builder()
    x = b.input("x", IMAGE)
    checked(b.model(b.conv(x, 4, 4), b.op("Neg", x, outputs=["x@0231"])))


def test_outputs_that_are_the_same_tensor_are_each_written():
    b = models.Builder()
    x = b.input("x", ("batch", 4))
    y = b.op("Neg", x)
    checked(b.model(b.op("Identity", x), b.op("Identity", y), b.op("Identity", y)))
