import math

import numpy as np
import pytest

import tensorgraft as tg
from tests.frontends.mxnet.files import Net, noise, run

X = noise(2, 4, 6, 7)
GAMMA, BETA, MEAN = (noise(4, seed=seed) for seed in range(3))
VARIANCE = np.float32([0.001, 0.01, 1, 2])


@pytest.fixture
def apply(tmp_path):
    def apply(op, *others, x=X, key="attrs", **attributes):
        net = Net(key)
        net.op(op, net.variable(), *others, name="node", **attributes)
        return run(net.save(tmp_path), data=x)[0]

    return apply


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def channels(vector):
    return vector[:, None, None]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def pool(x, kind, k, s=1, p=0, full=False, count_padding=True):
    counts = [1 + (math.ceil if full else math.floor)((n + 2 * p - k) / s) for n in x.shape[2:]]
    y = np.zeros((*x.shape[:2], *counts))
    for i, j in np.ndindex(*counts):
        top, left = i * s - p, j * s - p
        window = x[:, :, max(top, 0) : top + k, max(left, 0) : left + k]
        area = (min(top + k, x.shape[2] + p) - top) * (min(left + k, x.shape[3] + p) - left)
        if kind == "max":
            y[:, :, i, j] = window.max((2, 3), initial=np.finfo(np.float32).min)
        elif window.size:
            divisor = 1 if kind == "sum" else area if count_padding else window[0, 0].size
            y[:, :, i, j] = window.sum((2, 3)) / divisor
    return y


@pytest.mark.parametrize(("k", "s", "p"), [(3, 2, 1), (3, 2, 0), (2, 2, 1), (1, 2, 0), (3, 3, 1)])
@pytest.mark.parametrize(("kind", "counts"), [("max", True), ("sum", True), ("avg", True), ("avg", False)])
@pytest.mark.parametrize("convention", ["valid", "full"])
def test_pools_round_and_count_padding_as_mxnet_does(apply, k, s, p, kind, counts, convention):
    options = {"kernel": (k, k), "stride": (s, s), "pad": (p, p), "count_include_pad": counts}
    y = apply("Pooling", pool_type=kind, pooling_convention=convention, **options)
    assert_close(y, pool(X, kind, k, s, p, convention == "full", counts))


def test_a_pool_from_before_the_convention_attribute_rounds_up(apply):
    assert_close(
        apply("Pooling", key="param", kernel="(3,3)", stride="(2,2)"), pool(X, "max", 3, 2, full=True)
    )
    assert_close(apply("Pooling", key="attr", kernel="(3L, 3L)", stride="[2, 2]"), pool(X, "max", 3, 2))


def test_a_grouped_strided_dilated_convolution_in_both_layouts(apply):
    weight, bias = noise(6, 2, 3, 2), noise(6)
    padded, expected = np.pad(X, [(0, 0), (0, 0), (1, 1), (0, 0)]), np.zeros((2, 6, 3, 5))
    for f, i, j in np.ndindex(6, 3, 5):
        window = padded[:, f // 3 * 2 :][:, :2, 2 * i : 2 * i + 3, j : j + 3 : 2]
        expected[:, f, i, j] = (window * weight[f]).sum((1, 2, 3)) + bias[f]
    options = {"kernel": (3, 2), "stride": (2, 1), "dilate": (1, 2), "pad": (1, 0), "num_group": 2}
    assert_close(apply("Convolution", weight, bias, num_filter=6, **options), expected)
    x, weight, expected = (np.moveaxis(array, 1, -1) for array in (X, weight, expected))
    assert_close(apply("Convolution", weight, bias, x=x, num_filter=6, layout="NHWC", **options), expected)


def test_a_deconvolution_has_no_bias_by_default(apply):
    weight = noise(4, 3, 2, 2)
    expected = np.einsum("nchw,cfij->nfhiwj", X, weight).reshape(2, 3, 12, 14)
    assert_close(apply("Deconvolution", weight, kernel=(2, 2), stride=(2, 2), num_filter=3), expected)


def test_batchnorm_ignores_gamma_by_default_and_has_a_large_epsilon(apply):
    plain = (X - channels(MEAN)) / np.sqrt(channels(VARIANCE) + 1e-3)
    assert_close(apply("BatchNorm", GAMMA, BETA, MEAN, VARIANCE), plain + channels(BETA))
    scaled = plain * channels(GAMMA) + channels(BETA)
    for axis in (1, 2, -1):
        y = apply("BatchNorm", GAMMA, BETA, MEAN, VARIANCE, x=np.moveaxis(X, 1, axis), fix_gamma=0, axis=axis)
        assert_close(y, np.moveaxis(scaled, 1, axis))


@pytest.mark.parametrize(
    ("before", "codes", "reverse", "after"),
    [
        ((2, 3, 4), (4, 0, 2), False, (4, 3, 2)),
        ((2, 3, 4), (6, 1, -1), False, (6, 1, 4)),
        ((2, 3, 4), (2, -2), False, (2, 3, 4)),
        ((2, 3, 4), (-2, 1, 1), False, (2, 3, 4, 1, 1)),
        ((2, 3, 4, 5), (-3, -3), False, (6, 20)),
        ((2, 3, 4), (-3, -2), False, (6, 4)),
        ((2, 3, 4), (-4, 1, 2, -2), False, (1, 2, 3, 4)),
        ((2, 3, 4), (2, -4, -1, 3, -2), False, (2, 1, 3, 4)),
        ((10, 5, 4), (-1, 0), False, (40, 5)),
        ((10, 5, 4), (-1, 0), True, (50, 4)),
        ((2, 3, 4, 5), (-2, -3), True, (2, 3, 20)),
        ((2, 3, 8), (-2, 2, -1, -4), True, (2, 3, 2, 4)),
    ],
)
def test_reshape_codes(apply, before, codes, reverse, after):
    x = noise(*before)
    assert_close(apply("Reshape", x=x, shape=codes, reverse=reverse), x.reshape(after))


W = noise(3, 168)
CASES = [
    ("Pooling", (), {"kernel": (2, 2)}, pool(X, "max", 2)),
    ("Pooling", (), {"kernel": (3, 3), "pad": (1, 1), "pool_type": "avg"}, pool(X, "avg", 3, p=1)),
    ("Pooling", (), {"kernel": (2, 2), "global_pool": True}, X.max((2, 3), keepdims=True)),
    ("Pooling", (), {"pool_type": "sum", "global_pool": True}, X.sum((2, 3), keepdims=True)),
    ("FullyConnected", (W, BETA[:3]), {"num_hidden": 3}, X.reshape(2, -1) @ W.T + BETA[:3]),
    ("FullyConnected", (W[:, :7],), {"num_hidden": 3, "flatten": False, "no_bias": True}, X @ W[:, :7].T),
    ("Embedding", (W[:2],), {"input_dim": 2, "output_dim": 168}, W[X.astype(int).clip(0, 1)]),
    ("SoftmaxOutput", (), {}, softmax(X, (1, 2, 3))),
    ("Softmax", (), {"multi_output": True}, softmax(X, 1)),
    ("SoftmaxOutput", (), {"preserve_shape": True}, softmax(X, -1)),
    ("SoftmaxActivation", (), {"mode": "channel"}, softmax(X, 1)),
    ("SoftmaxActivation", (), {}, softmax(X, -1)),
    ("softmax", (), {"temperature": 2}, softmax(X / 2, -1)),
    ("log_softmax", (), {"axis": 1}, np.log(softmax(X, 1))),
    ("LeakyReLU", (), {}, np.where(X > 0, X, X / 4)),
    ("LeakyReLU", (GAMMA,), {"act_type": "prelu"}, np.where(X > 0, X, X * channels(GAMMA))),
    ("LeakyReLU", (), {"act_type": "elu"}, np.where(X > 0, X, np.expm1(X) / 4)),
    ("LeakyReLU", (), {"act_type": "rrelu"}, np.where(X > 0, X, X * 0.2295)),
    ("Activation", (), {"act_type": "softrelu"}, np.log1p(np.exp(X))),
    ("L2Normalization", (), {}, X / np.sqrt((X**2).sum((1, 2, 3), keepdims=True))),
    ("LayerNorm", (GAMMA, BETA), {"axis": 1},
     (X - X.mean(1)[:, None]) / np.sqrt(X.var(1)[:, None] + 1e-5) * channels(GAMMA) + channels(BETA)),
    ("mean", (), {"axis": (2, 3)}, X.mean((2, 3))),
    ("mean", (), {}, X.mean().reshape(1)),
    ("sum", (), {"axis": (0, -1), "exclude": True, "keepdims": True}, X.sum((1, 2), keepdims=True)),
    ("clip", (), {"a_min": 0, "a_max": "0.5"}, X.clip(0, 0.5)),
    ("_rminus_scalar", (), {"scalar": 2}, 2 - X),
    ("broadcast_sub", (channels(MEAN),), {}, X - channels(MEAN)),
    ("Dropout", (), {"p": 0.5, "lr_mult": 2, "ctx_group": "a", "__profiler_scope__": "b"}, X),
    ("Cast", (), {"dtype": "int32"}, np.trunc(X)),
    ("Concat", (X + 1,), {"num_args": 2}, np.concatenate([X, X + 1], 1)),
    ("SliceChannel", (), {"num_outputs": 4, "squeeze_axis": 1}, X[:, 0]),
    ("slice", (), {"begin": (None, 1, None), "end": (None, 3, None), "step": (1, 1, -2)}, X[:, 1:3, ::-2]),
    ("slice_axis", (), {"axis": -1, "begin": -3, "end": None}, X[..., -3:]),
    ("slice_like", (noise(1, 1, 2, 3),), {"axes": (2, 3)}, X[..., :2, :3]),
    ("Crop", (), {"h_w": (3, 4), "center_crop": True, "num_args": 1}, X[..., 1:4, 1:5]),
    ("transpose", (), {}, X.T),
    ("SwapAxis", (), {"dim1": -1, "dim2": -3}, X.swapaxes(1, 3)),
    ("Pad", (), {"mode": "reflect", "pad_width": (0, 0, 0, 0, 1, 2, 3, 0)},
     np.pad(X, [(0, 0), (0, 0), (1, 2), (3, 0)], "reflect")),
    ("UpSampling", (), {"scale": 3, "sample_type": "nearest"}, X.repeat(3, 2).repeat(3, 3)),
]  # fmt: skip


@pytest.mark.parametrize(("op", "others", "attributes", "expected"), CASES, ids=[case[0] for case in CASES])
def test_an_operator_matches_numpy(apply, op, others, attributes, expected):
    assert_close(apply(op, *others, **attributes), expected)


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("relu", {"leak": 0.1}, "has the attribute 'leak'"),
        ("Dropout", {"mode": "always"}, "has mode='always'"),
        ("softmax", {"use_length": True}, "has use_length='True'"),
        ("Pooling", {"kernel": (2, 2), "pool_type": "lp"}, "has pool_type='lp'"),
        ("Pooling", {"kernel": (2, 2), "stride": (0, 0)}, "has stride="),
        ("Pooling", {"kernel": "__import__('os')"}, "has kernel="),
        ("Activation", {}, "has no act_type"),
        ("Reshape", {"shape": (-4, -1, -1)}, "has shape="),
        ("SliceChannel", {"num_outputs": 10**9}, "has num_outputs="),
        ("elemwise_add", {}, "has 1 inputs where it takes 2"),
    ],
)
def test_what_is_not_handled_is_refused_with_the_nodes_name(apply, op, attributes, message):
    with pytest.raises(tg.ModelError, match=f"{op} node 'node' {message}"):
        apply(op, **attributes)
