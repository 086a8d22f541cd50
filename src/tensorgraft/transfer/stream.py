"""Ordered queues of asynchronous copies."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from tensorgraft.runtime.device import Device
from tensorgraft.runtime.platform import on_collection
from tensorgraft.runtime.threads import Threads
from tensorgraft.transfer.future import Future, start

logger = logging.getLogger(__name__)

Done = Callable[[BaseException | None], object]


class Stream:
    """Runs its copies in submission order, on a thread of its own."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.handle = device.platform.create_stream()
        on_collection(self, device.platform.destroy_stream, self.handle)
        self._thread = Threads(1, "stream")
        self._local = threading.local()
        self._pending: set[object] = set()

    def enqueue(self, work: Callable[[], Any], done: Done | None = None) -> Future[Any]:
        """Run `work` in its turn, then `done` with its error or None, then resolve the future."""
        ticket = object()

        def run() -> Any:
            self._local.is_own_thread = True
            try:
                result = work()
            except BaseException as error:
                _notify(done, error)
                raise
            else:
                _notify(done, None)
                return result
            finally:
                self._pending.discard(ticket)

        self._pending.add(ticket)
        return start(self._thread, run)

    def synchronize(self) -> None:
        """Wait for the copies submitted so far. Inside a callback it returns at once, to avoid deadlock."""
        if self._pending and not getattr(self._local, "is_own_thread", False):
            self._thread.submit(lambda: None).result()


def _notify(done: Done | None, error: BaseException | None) -> None:
    try:
        if done:
            done(error)
    except Exception:
        logger.exception("A transfer's callback failed")
