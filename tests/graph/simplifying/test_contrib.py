"""ONNX Runtime's fused operators become standard ones that answer as its own kernels do."""

import numpy as np
import pytest

from tests import models
from tests.ir.checks import kinds, outlined, whole

MASK = np.array([[1, 1, 1, 0, 0], [1] * 5, [0] * 5], np.int32)


def fused(b, op, *inputs, **attributes):
    return b.op(op, *inputs, domain="com.microsoft", **attributes)


def attention(b, x, *more, **attributes):
    return fused(
        b, "Attention", x, b.weight(8, 24, scale=0.3), b.weight(24), *more, num_heads=2, **attributes
    )


def mask(b):
    return b.input("mask", ("batch", 5), np.int32)


def fed(model):
    given = {"mask": MASK, "ids": MASK * 3, "types": MASK[::-1].copy()}
    return {name: given.get(name, noise) for name, noise in models.feeds(model, 3).items()}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda b, x: fused(b, "BiasGelu", x, b.weight(8)), "Pointwise"),
        (lambda b, x: fused(b, "FastGelu", x), "Pointwise"),
        (lambda b, x: fused(b, "QuickGelu", x), "Pointwise"),
        (lambda b, x: b.op("LayerNormalization", x, b.weight(8), b.weight(8)), "Normalise"),
        (lambda b, x: b.op("SimplifiedLayerNormalization", x, b.weight(8)), "Normalise"),
        (
            lambda b, x: fused(b, "SkipLayerNormalization", x, b.op("Abs", x), *map(b.weight, [8] * 3)),
            "Normalise",
        ),
        (
            lambda b, x: fused(b, "SkipSimplifiedLayerNormalization", x, x, b.weight(8), b.weight(8)),
            "Normalise",
        ),
        (lambda b, x: attention(b, x, scale=0.3), "Attention"),
        (lambda b, x: attention(b, x, mask(b), mask_filter_value=-20.0), "Attention"),
        (
            lambda b, x: attention(b, x, "", "", b.weight(1, 2, 5, 5), qkv_hidden_sizes=[6, 6, 12]),
            "Attention",
        ),
        (
            lambda b, x: fused(
                b, "MultiHeadAttention", x, x, x, b.weight(24), mask(b), num_heads=2, mask_filter_value=-20.0
            ),
            "Attention",
        ),
    ],
)
def test_a_fused_operator_is_compiled(build, kind, opset):
    b = models.Builder(opset=opset)
    model = b.model(build(b, b.input("x", ("batch", 5, 8))))
    assert kind in kinds(whole(model, fed(model)))


def test_the_embedding_tells_attention_how_many_keys_are_real():
    b = models.Builder(opset=11)
    ids, types = (b.input(name, ("batch", 5), np.int32) for name in ("ids", "types"))
    tables = b.weight(9, 8), b.weight(7, 8), b.weight(2, 8)
    x, count = fused(
        b, "EmbedLayerNormalization", ids, types, *tables, b.weight(8), b.weight(8), mask(b), outputs=2
    )
    model = b.model(attention(b, x, count, mask_filter_value=-20.0))
    assert {"Lookup", "Attention"} <= set(kinds(whole(model, fed(model))))


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: attention(b, x, unidirectional=1),
        lambda b, x: attention(b, x, b.input("lengths", ("batch",), np.int32)),
        lambda b, x: attention(b, x, outputs=2)[1],
    ],
)
def test_another_form_stays_with_the_host_as_it_is(build):
    b = models.Builder()
    model = b.model(build(b, b.input("x", ("batch", 5, 8))))
    assert [node.op_type for node in outlined(model, fed(model)).model.graph] == ["Attention"]
