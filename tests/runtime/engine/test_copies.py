import copy
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import tensorgraft as tg
from tests import networks
from tests.runtime.engine import toy


def test_a_deep_copy_outlives_the_original(device):
    engine = toy.engine(device)
    twin = copy.deepcopy({"engine": engine})["engine"]
    expected = engine(toy.batch())
    engine.close()
    assert_array_equal(twin(toy.batch()), expected)


def test_an_engine_can_be_handed_to_a_spawned_worker():
    model = networks.chain(depth=2)
    x = networks.data(model)
    engine = tg.compile(model, calibration=x, precision="int8", device="cpu", check=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert_array_equal(worker.submit(engine, x).result(), engine(x))


def test_closing_from_a_callback_finishes_the_other_calls(device, monkeypatch):
    engine, go = toy.engine(device), threading.Event()
    expected, dispatcher = engine(toy.batch()), engine._dispatcher
    finish = dispatcher._finish
    monkeypatch.setattr(dispatcher, "_finish", lambda *arguments: go.wait() and finish(*arguments))
    futures, closed = [engine.submit(toy.batch()) for _ in range(6)], threading.Event()
    futures[0].add_done_callback(lambda _: (engine.close(), closed.set()))
    go.set()
    assert closed.wait(30)
    for future in futures:
        assert_array_equal(future.result(), expected)
    with pytest.raises(tg.DeviceError, match="closed"):
        engine(toy.batch())
