"""Futures that can also be awaited."""

import concurrent.futures
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from tensorgraft.errors import DeviceError

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """The result of work that has begun, and so cannot be cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._process = os.getpid()

    def result(self, timeout: float | None = None) -> T:
        self._require_progress()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._require_progress()
        return super().exception(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # slow to import, and already loaded by whoever awaits

        self._require_progress()
        return asyncio.wrap_future(self).__await__()

    def _require_progress(self) -> None:
        if self._process != os.getpid() and not self.done():
            raise DeviceError(
                "This work was submitted before a fork, and stays with the parent. Resubmit it."
            )


def start(threads: concurrent.futures.Executor, work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def resolve() -> None:
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threads.submit(resolve)
    return future


def in_order(futures: Iterator[concurrent.futures.Future[T]], depth: int) -> Iterator[T]:
    """Yield results in order, with up to `depth` futures in flight. The iterator's own error comes last."""
    pending: deque[concurrent.futures.Future[T]] = deque()
    while True:
        try:
            pending.append(next(futures))
        except Exception as error:
            while pending:
                yield pending.popleft().result()
            if isinstance(error, StopIteration):
                return
            raise
        while pending and (len(pending) >= depth or pending[0].done()):
            yield pending.popleft().result()
