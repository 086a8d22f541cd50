"""How much of a model's weights an engine file holds, and what depends on the file once it is loaded."""

import tracemalloc

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.runtime.engine.engine import Engine
from tests import models

WIDTH = 512


def network():
    b = models.Builder()
    gains = np.exp(b.random.normal(size=(WIDTH, 1)))  # which the next layer's small weights undo
    first, second = (b.random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for _ in range(2))
    x = b.op("Relu", b.op("Gemm", b.input("x", ("batch", WIDTH)), np.float32(first * gains), transB=1))
    x = b.op("Relu", b.op("MatMul", x, np.float32(second / gains)))
    return b.model(b.op("MatMul", x, b.weight(WIDTH, WIDTH, scale=WIDTH**-0.5), name="last", outputs=["y"]))


MODEL = network()
SIZE = MODEL.ByteSize()
X = models.feeds(MODEL, batch=64)["x"]
Y = models.run(MODEL, {"x": X})["y"]


def error(y):
    return np.linalg.norm(y - Y) / np.linalg.norm(Y)


def float_answer(path):
    return models.run(tg.load(path, "cpu").recipe.host().steps[0].onnx, {"x": X})["y"]


@pytest.fixture(scope="module")
def int8():
    return tg.compile(MODEL, calibration=X, precision="int8", device="cpu", check=False)


def test_a_default_file_holds_the_float_weights_exactly(int8, tmp_path):
    int8.save(path := tmp_path / "model.tge")
    assert path.stat().st_size < 1.2 * SIZE
    np.testing.assert_array_equal(float_answer(path), Y)
    tg.load(path, "cpu").save(again := tmp_path / "again.tge")
    assert again.read_bytes() == path.read_bytes()


def test_a_calibration_that_would_outweigh_the_model_is_small_and_rebuilds_the_same_engine(tmp_path):
    b = models.Builder()
    x = b.input("x", ("batch", 256, 8, 8))
    for _ in range(4):
        x = b.op("Relu", b.conv(x, 256, 256, 1))
    proto = b.model(x)
    x = models.feeds(proto, batch=64)["x"]
    engine = tg.compile(proto, calibration=x, precision="int8", device="cpu", check=False)
    engine.save(path := tmp_path / "model.tge")
    recipe = tg.load(path, "cpu").recipe
    assert len(recipe.to_files()["calibration"]) < 0.2 * proto.ByteSize()
    np.testing.assert_array_equal(Engine(recipe, engine.device, engine.inputs, engine.outputs)(x), engine(x))


def test_weights_that_the_host_and_the_recipe_share_are_stored_once(tmp_path):
    tg.compile(MODEL, device="cpu", exclude_ops=["Gemm", "MatMul"]).save(path := tmp_path / "model.tge")
    assert path.stat().st_size < 1.01 * SIZE


def test_a_lean_file_answers_alike_and_rebuilds_nearly_as_exactly(int8, tmp_path):
    int8.save(full := tmp_path / "full.tge")
    int8.save(lean := tmp_path / "lean.tge", lean=True)
    assert lean.stat().st_size < 0.6 * SIZE
    np.testing.assert_array_equal(tg.load(lean, "cpu")(X), int8(X))
    assert error(float_answer(lean)) < 0.6 * error(int8(X))

    loaded = tg.load(full, "cpu")
    with pytest.raises(tg.FileError, match="also an input"):
        loaded.save(full, lean=True)
    loaded.save(again := tmp_path / "again.tge", lean=True)
    assert again.read_bytes() == lean.read_bytes()

    rebuilt = Engine(tg.load(lean, "cpu").recipe, int8.device, int8.inputs, int8.outputs)
    assert error(rebuilt(X)) < 1.2 * error(int8(X))
    assert rebuilt.summary().precision == "int8" and "lean file" in rebuilt.summary().notes[-1]


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.42), ("fp16", 0.75)])
def test_a_lean_file_for_a_gpu_stores_only_what_its_plan_lacks_of_the_weights(precision, most, tmp_path):
    engine = tg.compile(MODEL, calibration=X, precision=precision, device="interpreter", check=False)
    engine.save(path := tmp_path / "model.tge", lean=True)
    assert path.stat().st_size < most * SIZE
    assert error(float_answer(path)) < (0.02 if precision == "int8" else 4e-4)
    loaded = tg.load(path, "interpreter")
    assert loaded.builds == engine.builds
    loaded.save(again := tmp_path / "again.tge", lean=True)
    assert again.read_bytes() == path.read_bytes()


def test_a_float_rebuild_from_rounded_weights_does_not_claim_to_be_exact(tmp_path, without_kernels):
    engine = tg.compile(MODEL, calibration=X, precision="int8", device="cpu", tolerance=0.2)
    engine.save(path := tmp_path / "model.tge", lean=True)
    rebuilt = tg.load(path, "interpreter")
    np.testing.assert_allclose(rebuilt(X[:2]), Y[:2], atol=0.1)
    assert rebuilt.summary().check.status == "unchecked"


def test_a_lean_file_does_not_round_what_runs_in_float32(tmp_path):
    tg.compile(MODEL, precision="fp32", device="cpu").save(path := tmp_path / "model.tge", lean=True)
    np.testing.assert_array_equal(float_answer(path), Y)


@pytest.mark.parametrize(("excluded", "copies"), [(["Gemm", "MatMul"], 0), ([], 1)])
def test_loading_maps_the_file_and_copies_only_what_kernels_read(excluded, copies, tmp_path):
    tg.compile(MODEL, precision="fp32", device="cpu", exclude_ops=excluded).save(
        path := tmp_path / "model.tge"
    )
    tracemalloc.start()
    try:
        engine = tg.load(path, "cpu")
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < (copies + 0.1) * SIZE and error(engine(X)) < 1e-5


def test_a_mapped_file_may_be_replaced_and_overwriting_it_stops_only_rebuilds(int8, tmp_path):
    int8.save(path := tmp_path / "model.tge")
    renamed_over = tg.load(path, "cpu")
    int8.save(path)
    overwritten = tg.load(path, "cpu")
    path.write_bytes(b"in place")
    for engine in (renamed_over, overwritten):
        np.testing.assert_array_equal(engine(X), int8(X))
    renamed_over.save(tmp_path / "copy.tge")
    with pytest.raises(tg.FileError, match="written over"):
        overwritten.save(tmp_path / "copy.tge")


@pytest.mark.parametrize("device", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("scale", "most"), [(1, 0.8), (1e5, 1.3)])
def test_an_embedding_table_is_narrowed_if_float16_holds_it(device, scale, most, tmp_path):
    b = models.Builder()
    rows = b.op("Gather", b.weight(8192, 32, scale=scale), b.input("ids", ("batch", 4), np.int64))
    model = b.model(b.op("Relu", b.op("MatMul", b.op("Mul", rows, 1 / scale), b.weight(32, 32))))
    ids = {"ids": b.random.integers(0, 8192, (64, 4))}
    engine = tg.compile(model, calibration=ids, precision="int8", device=device)
    (expected,) = models.run(model, ids).values()
    assert np.linalg.norm(engine(**ids) - expected) < 0.05 * np.linalg.norm(expected)
    engine.save(tmp_path / "model.tge", lean=True)
    assert device == "cuda" or (tmp_path / "model.tge").stat().st_size < most * model.ByteSize()
