"""Everything that needs Ray running, in one module, since starting it takes seconds."""

import http.client
import io
import os
import runpy
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorgraft as tg
from tests import models, networks
from tests.integrations.serving.cases import encoder, text
from tests.manual import pages

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]

MODEL = models.resnet(size=16)
X = networks.data(MODEL, 150)


@pytest.fixture(scope="module")
def engine():
    return tg.compile(MODEL, calibration=X, precision="int8", device="cpu", check=False)


def numbered(blocks):
    return ray.data.from_numpy(np.array_split(X, blocks))


def column(dataset, name):
    return np.stack([row[name] for row in dataset.take_all()])


def test_ray_listens_on_loopback_only():
    import psutil  # Ray brings its own

    listening = [
        connection.laddr.ip
        for process in (psutil.Process(), *psutil.Process().children(recursive=True))
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening and all(address.endswith(("127.0.0.1", "::1")) for address in listening)


def test_a_killed_worker_loses_and_repeats_no_row(engine, tmp_path):
    victim = tmp_path / "victim"

    def load(batch):
        # Ray runs this in the engine's own worker, by then part of the way through a task.
        if 100 in batch["id"] and not victim.exists():
            victim.write_bytes(Path("/proc/self/cmdline").read_bytes())
            os.kill(os.getpid(), signal.SIGKILL)
        return {"id": batch["id"], "x": X[batch["id"]]}

    rows = ray.data.from_items([{"id": n} for n in range(len(X))], override_num_blocks=4)
    rows.context.target_max_block_size = 512  # so that the task has already given some of its rows
    results = tg.ray.predict(
        engine, rows.map_batches(load, batch_size=4), batch_size=4, device="cpu", workers=2
    )
    results = results.materialize()
    assert b"Predictor" in victim.read_bytes()
    assert results.columns() == ["id", "logits"]
    assert column(results, "id").tolist() == list(range(len(X)))
    np.testing.assert_allclose(column(results, "logits"), engine(X), atol=1e-5)


def test_each_worker_gets_a_gpu_of_its_own(engine, monkeypatch):
    from tensorgraft.integrations.ray import inference

    class Placed:
        def __init__(self, file, device):
            self.place = f"{device} {os.environ['CUDA_VISIBLE_DEVICES']} {os.environ['OMP_NUM_THREADS']}"

        def __call__(self, columns):
            return {"place": [self.place], "free": [ray.available_resources().get("GPU", 0)]}

    monkeypatch.setattr(inference, "Predictor", Placed)
    rows = tg.ray.predict(engine, numbered(12), batch_size=1, workers=2).take_all()
    assert {row["place"] for row in rows} <= {"auto 0 1", "auto 1 1"}
    assert min(row["free"] for row in rows) == 0


def test_rows_of_different_shapes_are_answered_in_their_order(tmp_path):
    b = models.Builder()
    model = b.model(b.op("Add", b.input("a", (2, "n")), b.input("b", (2, "n")), outputs=["sum"]))
    tg.compile(model, device="cpu").save(tmp_path / "add.tge")
    lengths = [1, 3, 1, 2, 1, 3, 3, 1, 1]
    rows = [{"a": [1.0 * n] * size, "b": [0.5] * size, "name": f"row {n}"} for n, size in enumerate(lengths)]
    dataset = ray.data.from_items(rows, override_num_blocks=1)
    found = tg.ray.predict(tmp_path / "add.tge", dataset, num_gpus=0, workers=1).take_all()
    assert [(row["name"], list(row["sum"])) for row in found] == [
        (f"row {n}", [n + 0.5] * size) for n, size in enumerate(lengths)
    ]


def predictor(model, tmp_path):
    from tensorgraft.integrations.ray.inference import Predictor

    tg.compile(model, device="cpu").save(tmp_path / "model.tge")
    return Predictor(ray.put((tmp_path / "model.tge").read_bytes()), "cpu")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": X[:2], "id": np.arange(2)}, "no column for input 'x'; it has 'image', 'id'"),
        ({"x": X[:2], "logits": np.arange(2)}, "Output 'logits' would replace"),
        ({"x": np.fromiter([X[0], None], object)}, "no value for input 'x'"),
        ({"x": X[:2, :2]}, "the model expects"),
    ],
)
def test_columns_that_do_not_fit_are_refused(columns, message, tmp_path):
    with pytest.raises(tg.InputError, match=message):
        predictor(MODEL, tmp_path)(columns)


def test_an_output_without_a_row_for_each_sample_is_refused(tmp_path):
    b = models.Builder()
    model = b.model(b.op("ReduceSum", b.input("x", ("batch", 4)), [0], outputs=["total"]))
    with pytest.raises(tg.InputError, match=r"'total' has shape \(1, 4\) for 3 rows"):
        predictor(model, tmp_path)({"x": np.ones((3, 4), np.float32)})


def test_bad_arguments_are_refused_before_any_work(engine, tmp_path):
    (tmp_path / "model.tge").write_bytes(b"text")
    dataset = numbered(1)
    with pytest.raises(tg.FileError, match="not an engine file"):
        tg.ray.predict(tmp_path / "model.tge", dataset)
    for wrong in ({"device": "cuda:1"}, {"batch_size": 0}, {"workers": 0}, {"dataset": X}, {"engine": MODEL}):
        with pytest.raises(tg.InputError, match=next(iter(wrong))):
            tg.ray.predict(**{"engine": engine, "dataset": dataset} | wrong)


def test_sharded_statistics_are_those_of_one_process_though_a_worker_is_killed(tmp_path, monkeypatch):
    from tensorgraft.integrations.ray import calibration

    victim, batches = tmp_path / "victim", np.array_split(X, 15)

    def measure(file, shard):
        from tensorgraft.integrations.ray.calibration import measure

        measured = measure(file, shard)
        if np.array_equal(shard[0]["x"], batches[2]) and not victim.exists():
            victim.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return measured

    monkeypatch.setattr(calibration, "measure", measure)
    # In a shard this small, the last layers see too few values for a file to keep their statistics.
    found, expected = (tg.calibrate(MODEL, data) for data in (tg.ray.sharded(batches, shard_size=8), X))
    assert victim.exists()
    assert (found.model, found.samples) == (expected.model, len(X))
    assert found.statistics.keys() == expected.statistics.keys()
    for origin, statistics in expected.statistics.items():
        for field, array in vars(statistics).items():
            ours = getattr(found.statistics[origin], field)
            assert (ours is None) == (array is None)
            if array is not None:
                np.testing.assert_allclose(ours, array, rtol=1e-6, atol=1e-6)


def test_a_dataset_gives_the_engine_and_the_check_of_one_process():
    dataset = numbered(5)
    found, expected = (
        tg.compile(MODEL, calibration=data, precision="int8", device="cpu")
        for data in (tg.ray.sharded(dataset), X)
    )
    assert "held out from calibration" in str(found.summary())
    assert found.summary().check.detail == expected.summary().check.detail
    np.testing.assert_allclose(found(X), expected(X), atol=1e-4)


def test_samples_that_are_all_alike_are_refused_across_shards():
    with pytest.raises(tg.CalibrationError, match="16 calibration samples are all alike"):
        tg.calibrate(MODEL, tg.ray.sharded([X[[0] * 8]] * 2, shard_size=8))


@pytest.mark.parametrize("page", pages.WITH_RAY, ids=str)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: None)  # ours is running
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 2})  # and its GPUs are not real
    pages.run(page, tmp_path)


def test_the_serve_example_batches_requests_and_fails_a_bad_one_alone(engine, tmp_path, pytestconfig):
    from ray import serve

    def post(body):
        if isinstance(body, np.ndarray):
            np.save(file := io.BytesIO(), body)
            body = file.getvalue()
        elif isinstance(body, dict):
            np.savez(file := io.BytesIO(), **body)
            body = file.getvalue()
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, response.getheader("x-batch-size"), response.read()

    engine.save(tmp_path / "model.tge")
    example = runpy.run_path(pytestconfig.rootpath / "examples" / "ray_serve.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(example["application"]({"engine": str(tmp_path / "model.tge")}))
        too_large = [X[0].astype(np.float64), np.full(X[0].shape, 1e300)]
        with ThreadPoolExecutor(32) as threads:
            *good, overflowing, misshapen, junk = threads.map(post, [*X[:64], *too_large, X[0, :2], b"junk"])
        tg.compile(encoder(), text(8), device="cpu").save(tmp_path / "encoder.tge")
        serve.run(example["application"]({"engine": str(tmp_path / "encoder.tge")}))
        texts = [text(length) for length in range(2, 10)]
        with ThreadPoolExecutor(9) as threads:
            *encoded, incomplete = threads.map(post, [*texts, {"ids": texts[0]["ids"]}])
    finally:
        serve.shutdown()
    logits = [np.load(io.BytesIO(body))["logits"] for _, _, body in good]
    np.testing.assert_allclose(logits, engine(X[[*range(64), 0]]), atol=1e-5)
    assert max(int(size) for _, size, _ in good) > 1
    assert overflowing[0] == misshapen[0] == junk[0] == 400 and b"the model expects" in misshapen[2]
    for request, (_, _, body) in zip(texts, encoded, strict=True):
        expected = models.run(encoder(), request)["tokens"]
        np.testing.assert_allclose(np.load(io.BytesIO(body))["tokens"], expected, atol=1e-4, strict=True)
    assert incomplete[0] == 400 and b"mask" in incomplete[2]
