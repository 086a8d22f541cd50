"""The infeed and outfeed: bounded producer-consumer queues of device buffers."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorgraft.errors import TensorgraftError
from tensorgraft.runtime import fork


class FeedTimeoutError(TensorgraftError, TimeoutError):
    """A feed stayed full or empty for as long as the caller would wait."""


class FeedClosedError(TensorgraftError):
    """A feed was closed or reset."""


class Feed:
    """A FIFO queue. An item is allocated only once there is room, which bounds device memory too."""

    def __init__(self, name: str, capacity: int) -> None:
        self._name = name
        self._capacity = capacity
        self._changed = fork.safe(threading.Condition())
        self._items: deque[Any] = deque()
        self._filling = 0
        self._closed = False
        fork.reset_in_child(self, lambda feed: setattr(feed, "_filling", 0))

    def put(self, make: Callable[[], Any], timeout: float | None) -> None:
        with self._changed:
            self._wait(lambda: len(self._items) + self._filling < self._capacity, timeout, "full")
            self._require_open()
            self._filling += 1
        try:
            item = make()
            with self._changed:
                self._require_open()
                self._items.append(item)
        finally:
            with self._changed:
                self._filling -= 1
                self._changed.notify_all()

    def get(self, timeout: float | None, check: Callable[[Any], object] | None = None) -> Any:
        """The oldest item, which stays if `check` raises. A closed feed still gives what it has."""
        with self._changed:
            self._wait(lambda: bool(self._items), timeout, "empty")
            if not self._items:
                self._require_open()
            if check:
                check(self._items[0])
            self._changed.notify_all()
            return self._items.popleft()

    def close(self, *, discard: bool = False) -> None:
        with self._changed:
            self._closed = True
            if discard:
                self._items.clear()
            self._changed.notify_all()

    def _wait(self, ready: Callable[[], bool], timeout: float | None, state: str) -> None:
        if not self._changed.wait_for(lambda: self._closed or ready(), timeout):
            raise FeedTimeoutError(f"The {self._name} was still {state} after {timeout} s.")

    def _require_open(self) -> None:
        if self._closed:
            raise FeedClosedError(f"The {self._name} has been closed or reset.")
