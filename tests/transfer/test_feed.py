from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from tensorgraft.errors import InputError
from tensorgraft.transfer import FeedClosedError, TransferManager


def test_items_pass_through_both_feeds_in_order_until_they_close(manager):
    items = [(np.full(3, number), {"n": np.array(number)}) for number in range(50)]

    def relay():
        for _ in items:
            manager.to_outfeed(manager.from_infeed(timeout=10), timeout=10)
        manager.close_feeds()

    with ThreadPoolExecutor(2) as threads:
        threads.submit(lambda: [manager.to_infeed(item, timeout=10) for item in items])
        threads.submit(relay)
        assert_equal([manager.from_outfeed(timeout=10) for _ in items], items)
    with pytest.raises(FeedClosedError):
        manager.from_outfeed()


def test_a_full_or_empty_feed_times_out(manager):
    with pytest.raises(TimeoutError, match="outfeed was still empty"):
        manager.from_outfeed(timeout=0.01)
    manager.to_infeed(np.ones(1))
    manager.to_infeed(np.ones(1))
    with pytest.raises(TimeoutError, match="infeed was still full"):
        manager.to_infeed(np.ones(1), timeout=0.01)
    manager.from_infeed()
    manager.to_infeed(np.ones(1), timeout=0)


def test_a_refused_item_takes_no_room(manager):
    for _ in range(3):
        with pytest.raises(InputError):
            manager.to_infeed(np.array(["text"]), timeout=0)


def test_an_item_stays_queued_if_the_destination_does_not_fit(manager):
    manager.to_outfeed(manager.to_device(np.ones(3)))
    with pytest.raises(InputError):
        manager.from_outfeed(np.empty(4))
    assert_array_equal(manager.from_outfeed(np.empty(3), timeout=0), np.ones(3))


def test_closed_feeds_give_what_they_hold_and_take_no_more(manager):
    manager.to_infeed(np.ones(3))
    manager.close_feeds()
    with pytest.raises(FeedClosedError):
        manager.to_infeed(np.ones(3))
    assert manager.from_infeed().shape == (3,)


def test_reset_wakes_waiters_and_empties_only_its_own_feeds(manager):
    other, buffer = TransferManager(manager.device), manager.to_device(np.ones(3))
    other.to_infeed(np.ones(2))
    manager.to_infeed(np.ones(1))
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(manager.from_outfeed, timeout=10)
        while wait([waiter], 0.01).not_done:
            manager.reset()
    assert isinstance(waiter.exception(), FeedClosedError)
    with pytest.raises(TimeoutError):
        manager.from_infeed(timeout=0)
    assert other.from_infeed(timeout=0).shape == (2,)
    assert_array_equal(manager.from_device(buffer), np.ones(3))
