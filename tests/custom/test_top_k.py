"""TopK's kernel against ONNX Runtime."""

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.graph import long_top_k
from tensorgraft.runtime.cpu import isa
from tests import models
from tests.custom.running import DEVICES, assert_same, compiled

CASES = {
    "one chunk": ((3, 37), -1, 5, 1, np.float32),
    "an inner axis, smallest first": ((2, 9, 3), 1, 9, 0, np.float32),
    "bisection, as in RT-DETR": ((1, 8400), 1, 300, 1, np.float32),
    "several chunks": ((1, 1500), 1, 1100, 1, np.float16),
    "integers with many ties": ((2, 700), 1, 20, 0, np.int32),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_values_and_indices_are_onnx_runtimes(case, device):
    shape, axis, k, largest, dtype = CASES[case]
    b = models.Builder()
    model = b.model(*b.op("TopK", b.input("x", shape, dtype), [k], axis=axis, largest=largest, outputs=2))
    feeds = {"x": b.random.normal(0, 3, shape).astype(dtype)}
    feeds["x"].flat[:2] = 0, -0.0
    assert_same(compiled(model, device).run(feeds), models.run(model, feeds), 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("wanted", [slice(0, 2), slice(0, 1), slice(1, 2)])
def test_a_long_row_takes_two_stages_and_keeps_the_order_of_ties(wanted, device, monkeypatch):
    monkeypatch.setattr(long_top_k, "_SHORTEST", 1000)
    b = models.Builder()
    model = b.model(*b.op("TopK", b.input("x", ("batch", 1031)), [40], outputs=2)[wanted])
    feeds = {"x": b.random.normal(size=(2, 1031)).round(1).astype(np.float32)}
    feeds["x"][1, 5:-5] = -np.inf  # as the padding is
    engine = compiled(model, device, fallback=False, build_at_runtime=False)
    assert [layer.kind for layer in engine.summary().layers].count("Opaque") == 2
    assert_same(engine.run(feeds), models.run(model, feeds), 0)


@pytest.mark.parametrize("device", DEVICES)
def test_one_build_serves_free_sizes_and_nan_is_the_largest(device):
    b = models.Builder()
    _, indices = b.op("TopK", b.input("x", ("batch", "length")), [3], outputs=2)
    engine = compiled(
        b.model(indices), device, np.zeros((2, 40), np.float32), build_at_runtime=False, fallback=False
    )
    for shape in [(1, 7), (3, 300)]:
        x = b.random.normal(size=shape).astype(np.float32)
        x[:, 4:7] = -np.inf, np.nan, np.inf
        expected = np.argsort(-np.nan_to_num(x.astype(np.float64), nan=1e300, posinf=1e200), axis=1)[:, :3]
        np.testing.assert_array_equal(engine(x), expected)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_it_sits_between_int8_layers(device):
    b = models.Builder()
    features = b.op("Relu", b.conv(b.input("x", ("batch", 8, 1, 3)), 8, 18))
    values, _ = b.op("TopK", features, [6], axis=1, outputs=2)
    model = b.model(b.conv(values, 6, 4))
    data = b.random.normal(size=(32, 8, 1, 3)).astype(np.float32)
    pytest.importorskip("triton")
    engine = tg.compile(
        model, device=device, precision="int8", calibration=data, check=False, min_segment_size=1
    )
    summary = engine.summary()
    assert [each.op for each in summary.fallbacks] == ["TopK"] * bool(device == "cpu" and isa.chosen())
    assert summary.mac_fraction == {"int8": 1.0}
    assert_same(engine.run({"x": data[:2]}), models.run(model, {"x": data[:2]}), 0.15)
