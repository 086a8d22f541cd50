"""Attention and its masks, normalisation and GELU: what is recognised, and what only looks alike."""

import numpy as np
import pytest

from tensorgraft.ir.expression import Apply, Constant, walk
from tensorgraft.ir.layer import Attention
from tests import models
from tests.encoders import LOWEST
from tests.ir.checks import kinds, outlined, whole

SEEN = np.tri(5, dtype=bool)


def started(opset=18, shape=("batch", 2, 5, 4)):
    b = models.Builder(opset=opset)
    return b, *(b.input(name, shape) for name in "qkv")


def in_pieces(masking, shape=("batch", 2, 5, 4), axis=-1, weights_too=False):
    b, q, k, v = started(shape=shape)
    scores = b.op(
        "MatMul", q, b.op("Transpose", k, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
    )
    weights = b.op("Softmax", masking(b, scores), axis=axis)
    return b.model(b.op("MatMul", weights, v), *[weights] * weights_too)


def fed(model):
    """Padding on the left, which leaves a causal query with no key."""
    feeds = models.feeds(model, 3)
    if "real" in feeds:
        feeds["real"] = np.arange(5).reshape(1, 1, 1, 5) >= np.array([0, 2, 5]).reshape(3, 1, 1, 1)
    return feeds


def found(model):
    return next((layer for layer in whole(model, fed(model)).layers if isinstance(layer, Attention)), None)


def real(b):
    return b.input("real", ("batch", 1, 1, 5), bool)


def constant_mask(fill):
    return np.where(SEEN, 0, fill).astype(np.float32)


@pytest.mark.parametrize("shape", [(5, 4), ("batch", 5, 4), ("batch", 2, 5, 4), ("batch", 3, 2, 5, 4)])
def test_a_mask_of_zeros_is_dropped_at_any_rank(shape):
    assert found(in_pieces(lambda b, x: b.op("Add", x, constant_mask(0)), shape)).mask is None


@pytest.mark.parametrize(
    "masking",
    [
        lambda b, x: b.op("Add", x, constant_mask(-np.inf)),
        lambda b, x: b.op("Add", constant_mask(LOWEST), x),
        lambda b, x: b.op("Where", SEEN, x, -1e4),
    ],
)
def test_a_constant_triangle_makes_it_causal(masking):
    layer = found(in_pieces(masking))
    assert (layer.causal, layer.mask) == (True, None)


def test_a_triangle_of_small_numbers_is_a_bias():
    layer = found(in_pieces(lambda b, x: b.op("Add", x, constant_mask(-3))))
    assert not layer.causal
    assert isinstance(layer.mask, Constant)


@pytest.mark.parametrize(("fill", "causal"), [(-np.inf, True), (LOWEST, False)])
def test_a_padded_triangle_is_causal_only_if_empty_rows_stay_the_same(fill, causal):
    model = in_pieces(lambda b, x: b.op("Add", x, b.op("Where", b.op("And", SEEN, real(b)), 0.0, fill)))
    assert found(model).causal == causal


@pytest.mark.parametrize(
    "masking",
    [
        lambda b, x: b.op("Add", b.op("Add", x, b.weight(1, 2, 5, 5)), b.op("Where", real(b), 0.0, LOWEST)),
        lambda b, x: b.op("Mul", b.op("Add", x, b.weight(5, 5)), 0.3),
        lambda b, x: b.op("Sub", x, b.op("Mul", b.op("Cast", b.op("Not", real(b)), to=1), 30.0)),
        lambda b, x: b.op("Where", real(b), b.op("Add", x, b.weight(2, 1, 5)), -1e9),
        lambda b, x: b.op("Add", b.op("Where", SEEN, x, LOWEST), b.op("Where", real(b), 0.0, -1e4)),
        lambda b, x: b.op("Add", b.input("bias", ("batch", 2, 5, 5)), x),
        lambda b, x: b.op("Add", x, b.op("Expand", b.weight(1, 2, 5, 5), b.op("Shape", x))),
    ],
)
def test_biases_and_masks_combine(masking):
    assert found(in_pieces(masking))


def test_a_mask_for_each_window_repeats_over_the_batch():
    b = models.Builder()
    x = b.op("Reshape", b.input("x", ("batch", 3, 2, 5, 4)), [-1, 2, 5, 4])
    scores = b.op("Reshape", b.op("MatMul", x, b.op("Transpose", x, perm=[0, 1, 3, 2])), [-1, 3, 2, 5, 5])
    scores = b.op("Reshape", b.op("Add", scores, b.weight(1, 3, 1, 5, 5)), [-1, 2, 5, 5])
    assert found(b.model(b.op("MatMul", b.op("Softmax", scores), x))).mask.value.shape == (3, 1, 5, 5)


@pytest.mark.parametrize(
    "model",
    [
        in_pieces(lambda b, x: x, axis=-2),
        in_pieces(lambda b, x: x, weights_too=True),
        in_pieces(lambda b, x: b.op("Tanh", x)),
        in_pieces(lambda b, x: b.op("Mul", x, -1.0)),
        in_pieces(lambda b, x: b.op("Where", real(b), x, -2.0)),
        in_pieces(lambda b, x: b.op("Sub", b.weight(5, 5), x)),
        in_pieces(lambda b, x: x, shape=("batch", 1, 2, 257)),
    ],
)
def test_what_only_looks_like_attention_stays_in_pieces(model):
    assert found(model) is None


def test_scores_too_large_to_store_are_no_reason_to_refuse():
    model = in_pieces(lambda b, x: b.op("Mul", x, 0.5), shape=("batch", 8, 4096, 4))
    ((_, program),) = outlined(model, models.feeds(model, 1)).segments
    assert "Attention" in kinds(program)


@pytest.mark.parametrize(("causal", "mask"), [(0, None), (1, None), (0, np.float32), (1, bool)])
def test_the_node_shares_keys_between_heads_and_takes_other_lengths(causal, mask):
    b = models.Builder(opset=23)
    given = [b.input("q", ("batch", 3, 16)), b.input("k", ("batch", 5, 8)), b.input("v", ("batch", 5, 12))]
    given += [b.input("mask", ("batch", 1, 3, 5), mask)] if mask else []
    assert found(b.model(b.op("Attention", *given, q_num_heads=4, kv_num_heads=2, is_causal=causal)))


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize(("axis", "group"), [(2, 2), (1, 1)])
def test_adjacent_heads_that_repeat_keys_and_values_share_them(as_node, axis, group):
    b = models.Builder(opset=23)
    q, *shared = (b.input(name, ("batch", heads, 5, 4)) for name, heads in zip("qkv", (4, 2, 2), strict=True))
    wide = (b.op("Expand", b.op("Unsqueeze", x, [axis]), [1, 2, 2, 1, 1]) for x in shared)
    k, v = (b.op("Reshape", x, [0, 4, 5, 4]) for x in wide)
    if as_node:
        result = b.op("Attention", q, k, v)
    else:
        result = b.op(
            "MatMul", b.op("Softmax", b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2]))), v
        )
    assert found(b.model(result)).group == group


def normalised(b, x, axis=1, squared=None):
    x = b.op("Sub", x, b.op("ReduceMean", x, [axis]))
    variance = b.op("ReduceMean", b.op("Mul", squared or x, squared or x), [axis])
    return b.op("Mul", b.op("Pow", b.op("Add", 1e-3, variance), -0.5), x)


def test_normalisation_in_pieces_may_run_along_the_channels_of_an_image():
    b = models.Builder()
    model = b.model(b.conv(normalised(b, b.conv(b.input("x", ("batch", 3, 4, 4)), 3, 8)), 8, 8))
    assert kinds(whole(model, models.feeds(model))) == ["Copy", "Conv", "Normalise", "Conv", "Copy"]


def test_a_variance_of_something_else_is_not_a_normalisation():
    b = models.Builder()
    model = b.model(normalised(b, b.input("x", ("batch", 8)), squared=b.input("y", ("batch", 8))))
    assert "Normalise" not in kinds(whole(model, models.feeds(model)))


@pytest.mark.parametrize(("inner", "one"), [(0.7, 1.0), (0.5**0.5, 1.001)])
def test_a_formula_near_gelu_is_left_as_it_is(inner, one):
    b = models.Builder()
    x = b.input("x", ("batch", 64))
    model = b.model(b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", b.op("Erf", b.op("Mul", x, inner)), one)))
    (layer,) = whole(model, models.feeds(model)).layers
    assert "Erf" in [node.operator for node in walk(layer.epilogue) if isinstance(node, Apply)]


def test_a_rotary_embedding_is_one_layer():
    b = models.Builder()
    x = b.op("Reshape", b.op("MatMul", b.input("x", ("batch", 5, 8)), b.weight(8, 24)), [-1, 5, 3, 2, 4])
    parts = (b.op("Squeeze", part, [2]) for part in b.op("Split", x, [1, 1, 1], axis=2, outputs=3))
    q, k, v = (b.op("Transpose", part, perm=[0, 2, 1, 3]) for part in parts)

    def rotated(x):
        turned = b.op(
            "Concat", b.op("Neg", b.op("Slice", x, [2], [4], [3])), b.op("Slice", x, [0], [2], [3]), axis=3
        )
        return b.op("Add", b.op("Mul", x, b.weight(5, 4)), b.op("Mul", turned, b.weight(5, 4)))

    scores = b.op("MatMul", rotated(q), b.op("Transpose", rotated(k), perm=[0, 1, 3, 2]))
    mixed = b.op("Transpose", b.op("MatMul", b.op("Softmax", b.op("Mul", scores, 0.1)), v), perm=[0, 2, 1, 3])
    model = b.model(b.op("Reshape", mixed, [-1, 5, 8]))
    assert kinds(whole(model, fed(model))) == ["Conv", *["Resample"] * 5, "Attention"]


def test_a_scale_on_a_slice_of_queries_moves_into_the_attention():
    b = models.Builder()
    q, k, v = b.op("Split", b.op("Relu", b.input("x", ("batch", 5, 12))), [4, 4, 4], axis=2, outputs=3)
    q = b.op("Reshape", b.op("Mul", q, 0.3), [-1, 1, 5, 4])
    k, v = (b.op("Reshape", each, [-1, 1, 5, 4]) for each in (k, v))
    model = b.model(
        b.op("MatMul", b.op("Softmax", b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2]))), v)
    )
    assert found(model).scale == pytest.approx(0.3)


def test_a_constant_tiled_over_windows_stays_a_constant():
    b = models.Builder()
    given = b.input("x", ("batch", 3, 5, 4))
    counts = b.op("Concat", b.op("Shape", given, end=1), [1, 1], axis=0)
    x = b.op("Reshape", given, [-1, 5, 4])
    scores = b.op(
        "Add",
        b.op("MatMul", x, b.op("Transpose", x, perm=[0, 2, 1])),
        b.op("Tile", b.weight(3, 5, 5), counts),
    )
    assert isinstance(found(b.model(b.op("MatMul", b.op("Softmax", scores), x))).mask, Constant)


def test_a_float16_variance_in_float64_is_a_normalisation():
    b = models.Builder(opset=14)
    x = b.input("x", ("batch", 8), np.float16)
    x = b.op("Cast", b.op("Sub", x, b.op("ReduceMean", x, axes=[-1])), to=11)
    variance = b.op("ReduceMean", b.op("Pow", x, np.float64(2)), axes=[-1])
    model = b.model(
        b.op("Cast", b.op("Div", x, b.op("Sqrt", b.op("Add", variance, np.float64(1e-12)))), to=10)
    )
    (layer,) = whole(model, models.feeds(model), tolerance=2e-3).layers
    assert layer.centred


def test_values_times_transposed_weights_are_attention():
    b = models.Builder()
    query, key, value = (
        b.input(name, ("batch", 2, depth, 9)) for name, depth in (("q", 4), ("k", 4), ("v", 6))
    )
    scores = b.op("MatMul", b.op("Transpose", query, perm=[0, 1, 3, 2]), key)
    model = b.model(b.op("MatMul", value, b.op("Transpose", b.op("Softmax", scores), perm=[0, 1, 3, 2])))
    assert "Attention" in kinds(whole(model, models.feeds(model)))
