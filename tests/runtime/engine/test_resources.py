import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorgraft.errors import DeviceError, OutOfMemoryError
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.transfer import TransferManager
from tests.runtime.engine import toy


def test_threads_get_the_single_threaded_answers_while_variants_come_and_go(device):
    engine = toy.engine(device, fallback=False, cache_size=2)

    def work(seed):
        random = np.random.default_rng(seed)
        for call in range(100):
            x = toy.batch(random.integers(40), random.integers(2, 7), seed)
            assert_array_equal(engine(x) if call % 2 else engine.submit(x).result(), 6 * x)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_memory_does_not_grow_with_calls(device, allocations):
    engine = toy.engine(device, fallback=False, cache_size=2)

    def footprint():
        for size in range(1, 50):
            engine(toy.batch(size, 1 + size % 7))
        return sum(allocations.values())

    assert footprint() == footprint() == footprint()


@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_dropping_an_engine_frees_all_but_its_results(device, allocations, closed):
    transfers, x = TransferManager(device), toy.batch()
    buffer = transfers.to_device(x)
    before = dict(allocations)
    engine = toy.engine(device, fallback=False)
    list(engine.stream([x, toy.batch(4, 9)]))
    y = engine(buffer)
    if closed:
        engine.close()
    else:
        del engine
        gc.collect()
    assert allocations.keys() - before.keys() == {y.address}
    assert_array_equal(transfers.from_device(y), 6 * x)
    del y
    assert allocations == before


def test_close_finishes_submitted_work_and_refuses_more(device):
    with toy.engine(device) as engine:
        futures = [engine.submit(toy.batch()) for _ in range(20)]
    for future in futures:
        assert_array_equal(future.result(timeout=0), 6 * toy.batch())
    engine.close()
    with pytest.raises(DeviceError, match="closed"):
        engine(toy.batch())


def test_the_engine_works_after_running_out_of_memory(device, monkeypatch):
    engine, allocate = toy.engine(device), device.platform.allocate

    def scarce(size, pinned):
        if size > 1 << 16 and not pinned:
            raise OutOfMemoryError("The GPU is out of memory.")
        return allocate(size, pinned)

    monkeypatch.setattr(device.platform, "allocate", scarce)
    engine(toy.batch())
    with pytest.raises(OutOfMemoryError):
        engine(toy.batch(10_000))
    assert_array_equal(engine(toy.batch()), 6 * toy.batch())


@pytest.mark.parametrize("device", ["standin", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_shapes_share_their_weights_and_arena(device, allocations):
    engine = toy.engine(device, fallback=False)
    engine(toy.batch(3, 5))
    before = dict(allocations)
    engine(toy.batch(3, 4))
    assert allocations == before


def test_graphs_are_recorded_again_once_they_have_been_dropped(cuda, monkeypatch):
    monkeypatch.setattr("tensorgraft.runtime.cuda.executor.SHAPES_PER_STREAM", 2)
    engine = toy.engine(cuda)
    for size in (4, 3, 2, 4, 2, 3):
        assert_array_equal(engine(toy.batch(size)), 6 * toy.batch(size))


def test_a_call_leaves_the_threads_context_as_it_was(cuda):
    from tensorgraft.runtime.cuda.driver import check, cu

    def context_after_a_call():
        with toy.engine(cuda) as engine:
            engine(toy.batch())
        return int(check(cu.cuCtxGetCurrent()))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(context_after_a_call).result() == 0


def test_more_addresses_than_graphs_are_all_served(cuda):
    engine, inputs = toy.engine(cuda), [toy.batch(seed=seed) for seed in range(7)]
    with TransferManager("cuda") as manager:
        resident = manager.to_device(tuple(inputs))
        for x, y in zip(inputs * 2, [engine(x) for x in resident * 2], strict=True):
            assert_array_equal(manager.from_device(y), 6 * x)


def test_a_plan_is_launched_kernel_by_kernel_with_no_graph(cuda):
    resources = Resources(cuda)
    transfers, executor = resources.transfers, resources.executor(toy.plan(cuda.target, 5), direct=True)
    for size in (3, 40):
        x, y = transfers.to_device(toy.batch(size)), transfers.empty((size, 5), np.float32)
        with transfers.copier.streams.borrow() as stream:
            executor.run([x.address, y.address], (size,), resources.workspace(stream))
        assert_array_equal(transfers.from_device(y), 6 * toy.batch(size))
