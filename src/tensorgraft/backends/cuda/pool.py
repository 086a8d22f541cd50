"""Keeps Triton's workers warm between the rounds of a build. Starting one takes as long as two kernels."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

from tensorgraft.backends.cuda.worker import Worker

IDLE_SECONDS = 10.0

_warm: list[Worker] = []
_timers: list[threading.Timer] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_warm.clear)  # their pipes are the parent's


@contextmanager
def borrowed(count: int) -> Iterator[SimpleQueue[Worker]]:
    """So many workers. After an error they are closed, as they may still be busy."""
    workers, idle = list[Worker](), SimpleQueue[Worker]()
    with ExitStack() as stack:
        for _ in range(count):
            try:
                worker = _warm.pop()
            except IndexError:
                worker = Worker()
            stack.callback(worker.close)
            workers.append(worker)
            idle.put(worker)
        yield idle
        stack.pop_all()
    _warm.extend(workers)
    timer = threading.Timer(IDLE_SECONDS, close_idle)
    timer.daemon = True
    earlier, _timers[:] = _timers[:], [timer]
    for each in earlier:
        each.cancel()
    timer.start()


def close_idle() -> None:
    with suppress(IndexError):
        while True:
            _warm.pop().close()
