import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorgraft.errors import InputError
from tensorgraft.transfer import TransferManager


def hold(manager, stream=None):
    """Stall a stream until the event is set."""
    release = threading.Event()
    manager.to_device_async((), stream=stream, done=lambda _: release.wait(30))
    return release


def test_a_copy_returns_before_it_runs_and_keeps_both_sides_alive(manager):
    release, source = hold(manager), np.arange(1000.0)
    alive, buffer = weakref.ref(source), manager.allocate(source)
    manager.to_device_async(source, buffer)
    future = manager.from_device_async(buffer)
    del source, buffer
    gc.collect()
    assert alive() is not None
    assert not future.done()
    release.set()
    assert_array_equal(future.result(), np.arange(1000.0))
    assert alive() is None


def test_a_stalled_stream_does_not_hold_up_another(manager):
    release = hold(manager, manager.stream())
    manager.to_device_async(np.ones(3), stream=manager.stream()).result(timeout=10)
    release.set()


def test_a_blocking_copy_comes_after_those_on_its_stream(manager):
    buffer, release = manager.to_device(np.zeros(3)), hold(manager)
    manager.to_device_async(np.ones(3), buffer)
    threading.Timer(0.05, release.set).start()
    assert_array_equal(manager.from_device(buffer), np.ones(3))


def test_two_streams_make_many_round_trips_each_in_order(manager, request):
    count = 5000 if request.node.get_closest_marker("gpu") else 500

    def rounds(start):
        stream, buffer, futures = manager.stream(), manager.empty((2,), np.int64), []
        for number in range(start, start + count):
            manager.to_device_async(np.full(2, number), buffer, stream=stream)
            futures.append(manager.from_device_async(buffer, stream=stream))
        return [future.result()[1] for future in futures]

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(rounds, (0, count))
    assert first + second == list(range(2 * count))


def test_done_is_told_of_success_and_of_errors(manager):
    errors, buffer = [], manager.to_device(np.ones(3))
    manager.from_device_async(buffer, done=errors.append).result()
    with pytest.raises(InputError) as caught:
        manager.from_device_async(buffer, np.empty(4), done=errors.append).result()
    assert errors == [None, caught.value]


def test_a_callback_may_copy_and_may_fail(manager):
    buffer, seen = manager.empty((3,), np.float64), []

    def done(error):
        seen.append(manager.from_device(buffer))
        raise ZeroDivisionError

    assert manager.to_device_async(np.ones(3), buffer, done=done).result(timeout=10) is buffer
    assert_array_equal(seen, [np.ones(3)])


def test_a_copy_can_be_awaited(manager):
    async def round_trip():
        return await manager.from_device_async(await manager.to_device_async(np.arange(3)))

    assert_array_equal(asyncio.run(round_trip()), [0, 1, 2])


def test_another_managers_stream_is_refused(manager):
    with pytest.raises(InputError, match="not one of this manager's streams"):
        manager.to_device(np.ones(3), stream=TransferManager("cpu").stream())
