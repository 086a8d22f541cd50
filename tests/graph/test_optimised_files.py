"""Files that ONNX Runtime has optimised compile whole, and answer as the originals do."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tensorgraft.ir import reference
from tests import models
from tests.ir.checks import assert_close, outlined, whole


def convolutional(b, x):
    x = b.op("Relu", b.conv(x, 3, 20, 3))
    x = b.op("Clip", b.conv(x, 20, 32, 3), 0.0, 1.5)
    x = b.op("LeakyRelu", b.op("Add", b.conv(x, 32, 32, 3, group=32), x), alpha=0.3)
    gate = b.op("HardSigmoid", b.conv(b.op("GlobalAveragePool", x), 32, 32), alpha=0.3)
    x = b.op("Add", b.op("Mul", x, gate), gate)
    small = b.op("Tanh", b.conv(b.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), 32, 32, 3, group=2))
    large = b.op("Resize", b.batchnorm(small, 32), "", [1.0, 1.0, 2.0, 2.0], mode="linear")
    x = b.op("HardSwish", b.conv(b.op("Concat", x, large, axis=1), 64, 12))
    x = b.op("AveragePool", b.conv(b.op("Erf", x), 12, 5, 3), kernel_shape=[3, 3], pads=[1] * 4)
    return b.op("Transpose", x, perm=[0, 2, 3, 1])


def dense(b, x):
    x = b.op("Selu", b.gemm(b.op("Flatten", x), 192, 24), gamma=1.5)
    x = b.op("Reshape", b.op("LeakyRelu", b.gemm(x, 24, 24), alpha=0.2), [0, 4, 6])
    x = b.op("Div", b.op("MatMul", x, b.op("Transpose", x, perm=[0, 2, 1])), 3.0)
    return b.op("Mul", x, b.op("Sigmoid", x))


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize("build", [convolutional, dense])
def test_an_optimised_file_compiles_whole(build, level, tmp_path):
    b = models.Builder()
    model = b.model(build(b, b.input("x", ("batch", 3, 8, 8))))
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    optimised, feeds = onnx.load(options.optimized_model_filepath), models.feeds(model)
    assert any(node.domain for node in optimised.graph.node)
    (result,) = reference.run(whole(optimised, feeds), [feeds["x"]])
    assert_close(result, *models.run(model, feeds).values(), 2e-5)


@pytest.mark.parametrize("flags", [["transA"], ["transB", "transBatchB"], ["transBatchA", "transBatchB"]])
def test_every_transposition_of_a_fused_product(flags):
    b = models.Builder()
    x, y = (b.input(name, (3, 3, 3, 3)) for name in "xy")
    model = b.model(b.op("FusedMatMul", x, y, domain="com.microsoft", alpha=0.5, **dict.fromkeys(flags, 1)))
    whole(model, models.feeds(model))


@pytest.mark.parametrize(("block", "filters"), [(8, 5), (16, 5)])
def test_the_block_size_of_another_cpu_is_read_from_the_shapes(block, filters):
    b, blocked = models.Builder(), {"domain": "com.microsoft.nchwc"}
    weight = b.random.normal(size=(block, 3, 1, 1)).astype(np.float32)
    y = b.op("Conv", b.input("x", (1, 3, 2, 2)), weight.swapaxes(0, 1).reshape(weight.shape), **blocked)
    model = b.model(b.op("Abs", b.op("Relu", b.op("ReorderOutput", y, channels=filters, **blocked))))
    x = models.feeds(model)["x"]
    ((_, program),) = outlined(model, {"x": x}).segments
    expected = np.einsum("nchw,oc->nohw", x, weight[:filters, :, 0, 0]).clip(min=0)
    assert_close(reference.run(program, [x])[0], expected, 1e-5)
