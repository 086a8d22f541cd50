"""A lock on the GPU, for benchmark processes that compile in parallel and must time alone."""

import faulthandler
import fcntl
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LONGEST_TURN = 40  # seconds; a process that overstays is ended, and its log says where it was


class GpuLock:
    """Pins the process to `cores`, except while it holds the lock: one core is kept free for that."""

    def __init__(self, folder: Path, cores: Collection[int]) -> None:
        self.waited = 0.0  # seconds
        self._lock = (folder / "gpu.lock").open("w")
        self._building = (folder / "building.lock").open("w")
        fcntl.flock(self._building, fcntl.LOCK_SH)
        self._held = False
        self._all_cores, self._cores = os.sched_getaffinity(0), cores
        _move_to(cores)

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Take the lock for the final timing, once every process has finished building."""
        fcntl.flock(self._building, fcntl.LOCK_UN)
        fcntl.flock(self._building, fcntl.LOCK_EX)  # until the process has ended, and freed its memory
        with self.take():
            yield

    @contextmanager
    def take(self, *, shared: bool = False) -> Iterator[None]:
        if self._held:
            yield
            return
        start = time.perf_counter()
        fcntl.flock(self._lock, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        self.waited += time.perf_counter() - start
        self._held = True
        _move_to(self._cores if shared else self._all_cores)
        faulthandler.dump_traceback_later(_LONGEST_TURN * (4 if shared else 1), exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            _move_to(self._cores)
            self._held = False
            fcntl.flock(self._lock, fcntl.LOCK_UN)


def _move_to(cores: Collection[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
