"""Exported models in the real tritonserver, through its own clients. `make triton-server` provides both."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorgraft as tg
from benchmarks import triton_server
from tests import models
from tests.integrations.serving.cases import WORDS, encoder, text

pytestmark = [
    pytest.mark.skipif(not triton_server.STUB.exists(), reason="needs `make triton-server`"),
    pytest.mark.xdist_group("triton-server"),
]

CLASSIFIER = models.resnet(size=16)
IMAGES = models.feeds(CLASSIFIER, batch=64)["x"]


def detector():
    """Outputs whose size depends on the data, a scalar and a bool, under a name that needs quoting."""
    b = models.Builder()
    found = b.op("Greater", b.input('x "é"', (1, 6)), b.input("floor", ()), outputs=["found"])
    return b.model(found, b.op("NonZero", found, outputs=["places"]), b.op("ReduceMax", 'x "é"', keepdims=0))


@pytest.fixture(scope="module")
def engines():
    b = models.Builder()
    labels = b.model(b.op("ArgMax", b.input("x", ("batch", 5)), axis=1, keepdims=0, outputs=["label"]))
    return {
        "classifier": tg.compile(CLASSIFIER, calibration=IMAGES, precision="int8", device="cpu", check=False),
        "encoder": tg.compile(encoder(), text(8), device="cpu"),
        "detector": tg.compile(detector(), device="cpu"),
        "labels": tg.compile(labels, device="cpu"),
    }


@pytest.fixture(scope="module")
def ports(engines, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name, engine in engines.items():
        tg.export(engine, repository, format="triton", name=name)
    for name in ("classifier", "encoder"):  # waiting makes sure that concurrent requests meet in a batch
        config = repository / name / "config.pbtxt"
        config.write_text(config.read_text().replace("{ }", "{ max_queue_delay_microseconds: 20000 }"))
    with triton_server.serving(repository) as found, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(triton_server.HOME)])
        yield dict(zip(("http", "grpc"), found, strict=True))


@pytest.fixture(params=["http", "grpc"])
def infer(request, ports):
    protocol = importlib.import_module(f"tritonclient.{request.param}")
    utils = importlib.import_module("tritonclient.utils")

    def call(model, arrays):
        inputs = [
            protocol.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array
            )
            for name, array in arrays.items()
        ]
        with protocol.InferenceServerClient(f"{triton_server.HOST}:{ports[request.param]}") as client:
            try:
                return client.infer(model, inputs).as_numpy
            except utils.InferenceServerException as error:
                return str(error)

    return call


def test_sixteen_clients_get_the_engines_answers_and_bad_requests_fail_alone(engines, infer, ports):
    good = [("classifier", {"x": IMAGES[n : n + 1 + n % 3]}) for n in range(32)]
    good += [("encoder", text(3 + n, 1 + n % 2)) for n in range(32)]
    bad = [
        ("classifier", {"x": IMAGES[:1, :, :8]}),
        ("encoder", text(5) | {"ids": np.full((1, 5), WORDS)}),
        ("encoder", text(5) | {"mask": np.ones((1, 7), np.int64)}),
    ] * 4
    requests = good + bad
    order = np.random.default_rng(0).permutation(len(requests))
    with ThreadPoolExecutor(16) as clients:
        answers = dict(zip(order, clients.map(lambda n: infer(*requests[n]), order), strict=True))
    for n, (model, arrays) in enumerate(good):
        assert not isinstance(answers[n], str), answers[n]
        for name, expected in engines[model].run(arrays).items():
            np.testing.assert_allclose(answers[n](name), expected, atol=1e-4, strict=True)
    assert all(isinstance(answers[n], str) for n in range(len(good), len(requests)))

    http = importlib.import_module("tritonclient.http")
    with http.InferenceServerClient(f"{triton_server.HOST}:{ports['http']}") as client:
        for model in ("classifier", "encoder"):
            (stats,) = client.get_inference_statistics(model)["model_stats"]
            assert stats["execution_count"] < stats["inference_stats"]["success"]["count"]


def test_outputs_may_be_empty_scalar_or_without_an_axis_but_the_batch(engines, infer):
    for x in (np.float32([[1, -1, 2, 0, 3, -2]]), -np.ones((1, 6), "f")):
        answer = infer("detector", {'x "é"': x, "floor": np.zeros(1, "f")})
        assert not isinstance(answer, str), answer
        for name, expected in engines["detector"].run((x, np.float32(0))).items():
            np.testing.assert_array_equal(answer(name), np.atleast_1d(expected), strict=True)
    x = np.eye(5, dtype="f")[[3, 1]]
    assert infer("labels", {"x": x})("label").tolist() == [[3], [1]]
