"""The process's one thread pool. Its workers are native threads, which never take the GIL."""

import ctypes
import functools
import threading

import numpy as np

from tensorgraft.runtime import fork
from tensorgraft.runtime.cpu import isa, jit, scheduler
from tensorgraft.runtime.cpu.scheduler import Shared
from tensorgraft.runtime.platform import aligned_bytes


class Pool:
    def __init__(self) -> None:
        baseline = isa.supported()[-1]
        sources = scheduler.functions(baseline)
        library = jit.Library(
            {name: jit.compiled(text, baseline) for name, text in sources.values()}, baseline
        )
        addresses = {role: library.address(name) for role, (name, _) in sources.items()}
        self.slices, self._worker = addresses["slices"], addresses["worker"]
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(addresses["run"])
        self._shared = aligned_bytes(8 * Shared.SIZE).view(np.int64)
        self._address = self._shared.ctypes.data
        # Leaked, even at exit: the workers are never joined.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, self._shared)))
        self._reset()
        fork.reset_in_child(self, Pool._reset)

    def run(self, job: int, threads: int) -> None:
        """Run the job at this address, once fewer than `threads` callers are running theirs."""
        if self._workers < threads - 1:
            with self._starting:
                while self._workers < threads - 1 and self._start_worker():
                    self._workers += 1
        self._run(self._address, job, threads)

    def _start_worker(self) -> bool:
        """If the system refuses another thread, the others steal its share."""
        handle, start, argument = ctypes.c_ulong(), *map(ctypes.c_void_p, (self._worker, self._address))
        return not ctypes.CDLL(None).pthread_create(ctypes.byref(handle), None, start, argument)

    def _reset(self) -> None:
        self._shared[:] = 0
        self._starting, self._workers = threading.Lock(), 0


_creating = fork.safe(threading.Lock())
_created = functools.cache(Pool)


def pool() -> Pool:
    with fork.postponed(), _creating:
        return _created()
