"""Chains of moves and pointwise steps are computed where they are read, and never stored."""

import numpy as np
import pytest

from tests import models
from tests.backends.cuda.whole_models import DEVICES, launches
from tests.ir import checks


def linear(b, x, channels, filters):
    return b.op("MatMul", x, b.weight(channels, filters, scale=channels**-0.5))


def rotated(b, x, depth, tokens):
    first, second = (b.op("Slice", x, [start], [start + depth // 2], [-1]) for start in (0, depth // 2))
    swapped = b.op("Concat", b.op("Neg", second), first, axis=-1)
    angles = b.random.uniform(0, 6, (1, tokens, 1, depth)).astype(np.float32)
    return b.op("Add", b.op("Mul", x, np.cos(angles)), b.op("Mul", swapped, np.sin(angles)))


def normalised_heads(kind, depth):
    b, x = checks.started(("batch", 5, 16), opset=23)
    heads = b.op("Reshape", linear(b, x, 16, 3 * depth), [0, 0, 3, depth])
    heads = rotated(b, b.op(kind, heads, b.weight(depth)), depth, 5)
    return b.model(linear(b, b.op("Reshape", heads, [0, 0, -1]), 3 * depth, 8))


def kinds(found):
    return [text.split()[0] for text in found]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "depth", "precision"),
    [("RMSNormalization", 32, "fp16"), ("LayerNormalization", 24, "fp16"), ("RMSNormalization", 16, "int8")],
)
def test_heads_are_normalised_and_rotated_in_one_pass(kind, depth, precision, device):
    found = launches(normalised_heads(kind, depth), device, precision)
    assert kinds(found).count("resample") == 1
    assert not any("norm" in text for text in found)
    assert precision == "int8" or "copy" not in kinds(found)


@pytest.mark.parametrize("device", DEVICES)
def test_a_bias_for_lines_and_one_for_columns_are_added_within_attention(device):
    b, x = checks.started(("batch", 2, 12, 16), opset=23)
    by_line, by_column = (linear(b, x, 16, size) for size in (3, 4))
    bias = b.op("Add", b.op("Unsqueeze", by_line, [4]), b.op("Unsqueeze", by_column, [3]))
    model = b.model(b.op("Attention", x, x, x, b.op("Reshape", bias, [0, 2, 12, 12])))
    found = launches(model, device)
    assert not any("3, 4)" in text or "12, 12)" in text for text in found)


@pytest.mark.parametrize("device", DEVICES)
def test_sampling_reads_heads_where_they_lie(device):
    b, x = checks.started((2, 14, 16))
    level = b.op("Slice", linear(b, x, 16, 16), [2], [14], [1])
    image = b.op("Reshape", b.op("Transpose", level, perm=[0, 2, 1]), [4, 8, 3, 4])
    sampled = b.op("GridSample", image, b.input("grid", (4, 5, 2, 2)))
    found = kinds(launches(b.model(b.op("ReduceSum", sampled, [3], keepdims=0)), device))
    assert found[found.index("conv") + 1] == "indexed"


@pytest.mark.parametrize("device", DEVICES)
def test_padding_and_joining_hold_at_any_size(device):
    """The pad's fill must not pass through the layer before it, nor one part's elements into the other."""
    b, x = checks.started(("batch", "tokens", 8))
    y = linear(b, x, 8, 8)
    padded = b.op("Pad", b.op("Add", y, b.weight(8)), [0, 2, 0, 0, 1, 0], 0.5)
    joined = b.op("Concat", padded, b.op("Mul", y, 2.0), axis=1)
    model = b.model(b.op("LayerNormalization", joined, b.weight(8)))
    feeds = [models.feeds(model, free=tokens) for tokens in (6, 3, 11)]
    found = launches(model, device, all_feeds=feeds)
    assert kinds(found) == ["pointwise", "conv", "layer"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "classes"), [("Softmax", 21), ("LogSoftmax", 1000)])
def test_a_softmax_is_one_kernel(kind, classes, device):
    b, x = checks.started(("batch", 5, 8))
    model = b.model(b.op(kind, b.op("Mul", linear(b, x, 8, classes), 3.0)))
    found = launches(model, device)
    assert kinds(found) == ["pointwise", "conv", "pointwise"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_small_products_of_one_tensor_are_one_launch(precision, device):
    b, x = checks.started(("batch", 8, 16))
    y = b.input("y", ("batch", 6, 8))
    for filters in 16, 8, 24, 8:
        y = b.op("Tanh", b.op("MatMul", y, linear(b, x, 16, filters)))
        y = b.op("Mul", b.op("Slice", y, [0], [8], [2]), 0.25)
    found = launches(b.model(y), device, precision)
    assert sum("1x8x16 >" in text for text in found) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_the_best_tokens_are_taken_with_no_transposition_of_all(device):
    b, x = checks.started((2, 40, 8))
    _, best = b.op("TopK", b.input("scores", (2, 40)), [3], outputs=2)
    places = b.op("Expand", b.op("Unsqueeze", best, [2]), [2, 3, 16])
    taken = b.op("GatherElements", linear(b, x, 8, 16), places, axis=1)
    found = launches(b.model(linear(b, taken, 16, 8)), device)
    assert not any("(16, 40) by" in text for text in found)
