"""NaN and infinity in an input, against what ONNX Runtime gives for the float model."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorgraft as tg
from tensorgraft.backends.registry import backend_for
from tensorgraft.runtime.device import resolve

DEVICES = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
IMAGE = "float[N, 3, 4, 4] x"
WEIGHTS = {"w": (16, 3, 3, 3), "v": (16, 16, 1, 1), "m": (16, 16)}
FEATURES = "a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> ({}, w)  b = Relu (a)  c = Conv (b, v)"
POOLED = FEATURES + "  d = GlobalAveragePool (c)  e = Flatten (d)"


def model(inputs, outputs, body):
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    random, used = np.random.default_rng(0), {name for node in proto.graph.node for name in node.input}
    for name in sorted(used & WEIGHTS.keys()):
        weight = random.normal(0, 0.2, WEIGHTS[name]).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def noise(proto, batch):
    random = np.random.default_rng(batch)
    shapes = {v.name: [d.dim_value or batch for d in v.type.tensor_type.shape.dim] for v in proto.graph.input}
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def compiled(proto, device, precision="int8", **options):
    data = [noise(proto, batch) for batch in range(8, 24)]
    options |= {"precision": precision, "device": device, "check": False, "min_segment_size": 1}
    engine = tg.compile(proto, calibration=data, **options)
    assert precision in engine.summary().mac_fraction
    return engine


def assert_fails_as_float(engine, proto, values=(np.nan, np.inf, -np.inf), name="x"):
    """One value goes into the middle sample. The last call shows that no flag outlives its own."""
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    clean = engine.run(noise(proto, 3))
    for value in (*values, None):
        feed = noise(proto, 3)
        if value is not None:
            feed[name][1].flat[5] = value
        for (key, actual), expected in zip(engine.run(feed).items(), session.run(None, feed), strict=True):
            faulty = [(~np.isfinite(array)).reshape(3, -1).any(1).tolist() for array in (actual, expected)]
            assert faulty[0] == faulty[1], (key, value)
            np.testing.assert_array_equal(actual[::2], clean[key][::2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", ["N", "3"])
def test_only_the_faulty_sample_is_nan(batch, device):
    proto = model(IMAGE.replace("N", batch), f"float[{batch}, 16, 2, 2] c", FEATURES.format("x"))
    assert_fails_as_float(compiled(proto, device), proto)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize(("precision", "pins"), [("fp8", {}), ("fp16", {}), ("int8", {"a": "fp16"})])
def test_it_shows_in_other_precisions_and_through_a_max_pool(precision, pins, device):
    pool = "  d = MaxPool <kernel_shape = [2, 2]> (c)"
    proto = model(IMAGE, "float[N, 16, 1, 1] d", FEATURES.format("x") + pool)
    if precision == "fp8" and not backend_for(resolve(device).target).scheme.float8:
        pytest.skip("needs fp8")
    engine, feed = compiled(proto, device, precision, layer_precisions=pins), noise(proto, 3)
    for value in np.nan, np.inf:
        feed["x"][1, 0, 1, 1] = value
        assert np.isfinite(engine.run(feed)["d"]).all((1, 2, 3)).tolist() == [True, False, True]


@pytest.mark.parametrize("device", DEVICES)
def test_a_clip_makes_an_infinity_harmless_but_not_a_nan(device):
    clip = "l = Constant <value_float = -2.0> ()  h = Constant <value_float = 2.0> ()  k = Clip (x, l, h) "
    proto = model(IMAGE, "float[N, 16] e", clip + POOLED.format("k"))
    assert_fails_as_float(compiled(proto, device), proto)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_replaces_nan_itself_is_left_to_do_so(device):
    replace = " z = Constant <value_float = 0.0> ()  n = IsNaN ({0})  k = Where (n, z, {0}) "
    first = model(IMAGE, "float[N, 16] e", replace.format("x") + POOLED.format("k"))
    assert_fails_as_float(compiled(first, device), first, [np.nan])
    last = model(IMAGE, "float[N, 16] k, bool[N, 16] n", POOLED.format("x") + replace.format("e"))
    feed = noise(last, 2)
    feed["x"][0, 0, 0, 0] = np.nan
    answer = compiled(last, device).run(feed)
    assert answer["n"].all(1).tolist() == (answer["k"] == 0).all(1).tolist() == [True, False]


@pytest.mark.parametrize("device", DEVICES)
def test_it_crosses_the_host_and_spares_outputs_of_other_inputs(device):
    body = (
        FEATURES.format("x")
        + "  s = Sin (c)  t = Conv (s, v)  u = Conv (y, v)  r = Conv (u, v)  q = Add (c, r)"
    )
    outputs = ", ".join(f"float[N, 16, 2, 2] {name}" for name in "trq")
    proto = model(f"{IMAGE}, float[N, 16, 2, 2] y", outputs, body)
    engine = compiled(proto, device, exclude_ops=["Sin"])
    assert len(engine.summary().segments) == 2
    for name in "xy":
        assert_fails_as_float(engine, proto, [np.nan], name)


@pytest.mark.parametrize("device", DEVICES)
def test_minus_infinity_is_a_valid_attention_mask_and_nan_is_not(device):
    body = """q = MatMul (x, m)  k = Transpose <perm = [0, 2, 1]> (q)  s = MatMul (q, k)  t = Add (s, mask)
        p = Softmax (t)  a = MatMul (p, q)  b = MatMul (a, m)  c = Relu (b)  y = MatMul (c, m)"""
    proto = model("float[N, 8, 16] x, float[N, 1, 8] mask", "float[N, 8, 16] y", body)
    assert_fails_as_float(compiled(proto, device), proto, [-np.inf, np.nan], "mask")
