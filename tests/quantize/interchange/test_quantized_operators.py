"""A quantized file that runs as it stands is exact, even where ONNX Runtime's u8s8 products saturate."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorgraft as tg
from tensorgraft.compiler.build_cache import float_answers
from tests import models

STEP = np.float32(0.5)


def quantized(form, dtype):
    b = models.Builder()
    b.opsets[""] = 21
    scale, zero = np.float32(1 / 64), dtype(128 + np.iinfo(dtype).min)
    weight = b.random.integers(-127, 128, (16, 32, 3, 3)).astype(np.int8)
    x = b.op("QuantizeLinear", b.input("x", ("batch", 32, 5, 5)), scale, zero)
    if form == "QOperator":
        y = b.op("QLinearConv", x, scale, zero, weight, np.float32(0.01), np.int8(0), STEP, zero)
    else:
        real = b.op("DequantizeLinear", weight, np.float32(0.01), np.int8(0))
        y = b.op("QuantizeLinear", b.op("Conv", b.op("DequantizeLinear", x, scale, zero), real), STEP, zero)
    return b.model(b.op("DequantizeLinear", y, STEP, zero))


@pytest.mark.parametrize("isa", ["", "none"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_the_engine_and_the_float_reference_do_not_saturate(form, dtype, isa, monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_ISA", isa)
    model = quantized(form, dtype)
    feeds = models.feeds(model, batch=8)
    (expected,) = ReferenceEvaluator(model).run(None, feeds)
    engine = tg.compile(model, feeds, precision="fp32", device="cpu")
    for answers in (engine.run(feeds), *float_answers(engine.recipe, [feeds])):
        (found,) = answers.values()
        assert np.abs(found - expected).max() <= STEP and np.mean(found != expected) < 0.005  # ties
