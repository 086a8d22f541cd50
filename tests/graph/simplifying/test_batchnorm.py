import numpy as np
import pytest

from tests import models
from tests.graph.checks import ops, prepared


@pytest.mark.parametrize("opset", [11, 18])
def test_a_resnet_loses_every_batchnorm(opset):
    assert "BatchNormalization" not in ops(prepared(models.resnet(opset=opset)))


def test_convolutions_that_share_a_weight_fold_apart():
    b = models.Builder()
    x, weight, bias = b.input("x", ("N", 4, 5)), b.weight(6, 2, 3), b.weight(6)
    a, c, plain = (b.op("Conv", x, weight, bias, group=2) for _ in range(3))
    assert ops(prepared(b.model(b.batchnorm(a, 6), b.batchnorm(c, 6, epsilon=0.3), plain))) == ["Conv"] * 3


@pytest.mark.parametrize("reader", ["caller", "node"])
def test_batchnorm_is_not_folded_when_the_conv_output_has_another_reader(reader):
    b = models.Builder()
    y = b.conv(b.input("x", ("N", 2, 3, 3)), 2, 2)
    assert "BatchNormalization" in ops(
        prepared(b.model(b.batchnorm(y, 2), y if reader == "caller" else b.op("Neg", y)))
    )


@pytest.mark.parametrize("bias", [None, (3,), (1, 1)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_batchnorm_folds_into_gemm(transposed, bias):
    b = models.Builder()
    operands = [b.input("x", ("N", 3)), b.weight(3, 3), *([b.weight(*bias)] if bias else [])]
    y = b.op("Gemm", *operands, transB=transposed, alpha=0.5, beta=2.0)
    assert ops(prepared(b.model(b.batchnorm(b.batchnorm(y, 3), 3)))) == ["Gemm"]


@pytest.mark.parametrize(("shape", "folded"), [(("N", 3), True), (("N", 3, 3), False)])
def test_batchnorm_folds_into_matmul_and_add_only_along_the_last_axis(shape, folded):
    b = models.Builder()
    y = b.op("Add", b.weight(3), b.op("MatMul", b.input("x", shape), b.weight(3, 3)))
    assert ("BatchNormalization" not in ops(prepared(b.model(b.batchnorm(y, 3))))) == folded


def test_batchnorm_in_training_mode_stays():
    b = models.Builder()
    y, *_ = b.batchnorm(b.conv(b.input("x", ("N", 2, 3, 3)), 2, 2), 2, training_mode=1, outputs=3)
    assert "BatchNormalization" in ops(prepared(b.model(y)))


def test_batchnorm_stays_when_float16_weights_would_overflow():
    b = models.Builder()
    y = b.op("Mul", b.input("x", (1, 1, 2, 2), np.float16), np.float16(1e-3))
    y = b.op("Conv", y, np.full((1, 1, 1, 1), 300, np.float16))
    assert "BatchNormalization" in ops(
        prepared(b.model(b.op("BatchNormalization", y, *np.float16([[300], [0], [0], [1]]))))
    )
