"""Models past protobuf's 2 GiB. The threshold is lowered, so that a small one takes the same path."""

import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorgraft as tg
from tensorgraft.graph import serialise
from tensorgraft.runtime import host
from tests import models

WIDTH = 128
WEIGHT_BYTES = WIDTH * WIDTH * 4


@pytest.fixture(autouse=True)
def small_messages(monkeypatch):
    monkeypatch.setattr(serialise, "MOST_INLINE", 1000)
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 3 * WIDTH * WIDTH)  # too few even for int8


@pytest.fixture(scope="module")
def proto():
    b = models.Builder()
    x = b.input("x", ("batch", WIDTH))
    for index in range(3):
        x = b.op("Relu", b.gemm(x, WIDTH, WIDTH, name=f"layer{index}"))
    return b.model(b.op("Identity", x, outputs=["y"]))


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_it_builds_saves_loads_and_rebuilds(proto, tmp_path, device):
    feeds = models.feeds(proto)
    engine = tg.compile(proto, device=device, exclude_nodes=["layer1"], min_segment_size=1)
    engine.save(path := tmp_path / "large.tge")
    for each in (engine, tg.load(path, device), tg.load(path, "cpu")):
        assert_allclose(each.run(feeds)["y"], models.run(proto, feeds)["y"], atol=1e-4)
    tg.load(path, device).save(tmp_path / "again.tge")
    assert (tmp_path / "again.tge").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("excluded", "packed"), [(["Gemm"], 0), ([], 3)])
def test_the_file_holds_float_weights_once_beside_what_kernels_read(excluded, packed, proto, tmp_path):
    tg.compile(proto, device="cpu", exclude_ops=excluded).save(tmp_path / "large.tge")
    with zipfile.ZipFile(tmp_path / "large.tge") as file:
        assert sum(member.file_size for member in file.infolist()) < (3.5 + packed) * WEIGHT_BYTES


def test_it_is_calibrated_compared_and_exported_with_a_data_file(proto, tmp_path):
    feeds = models.feeds(proto, batch=256)
    engine = tg.compile(proto, calibration=feeds["x"], precision="int8", device="cpu", tolerance=0.2)
    assert engine.summary().mac_fraction == {"int8": 1}
    assert tg.compare(engine, feeds["x"]) and engine.profile(feeds, seconds=0).kernels
    tg.export(engine, tmp_path / "qdq.onnx")
    assert len(list(tmp_path.glob("qdq.onnx.*.data"))) == 1
    expected = models.run(proto, feeds)["y"]
    for found in (engine(feeds["x"]), models.run(onnx.load(tmp_path / "qdq.onnx"), feeds)["y"]):
        assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [ir.DataType.BFLOAT16, ir.DataType.INT4, ir.DataType.BOOL])
def test_weights_of_any_type_and_order_stay_apart(dtype):
    array = np.random.default_rng(0).integers(0, 2, (300, 200)).astype(dtype.numpy()).T
    weight = ir.val("w", dtype, array.shape, const_value=ir.Tensor(array, dtype, name="w"))
    cast = ir.node("Cast", [weight], {"to": ir.DataType.FLOAT}, outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph([], cast.outputs, nodes=[cast], initializers=[weight], opset_imports={"": 23})
    stored = serialise.whole(ir.Model(graph, ir_version=10))
    restored = serialise.from_bytes(stored.onnx, stored.weights).graph.initializers["w"].const_value
    assert_array_equal(restored.numpy(), array)
    assert_array_equal(host.run(host.session(stored), {})[0], array.astype(np.float32))
