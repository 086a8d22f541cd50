"""Blocking copies of one array. Pageable memory is staged through pinned chunks, on several threads."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.runtime import cpus, dlpack
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.memory import Pool
from tensorgraft.runtime.platform import Platform
from tensorgraft.runtime.streams import StreamPool
from tensorgraft.runtime.threads import Threads

Array = NDArray[Any] | DeviceArray

# One core's memcpy reaches a fraction of PCIe bandwidth, and less still when it faults in new pages.
THREADS = min(8, cpus.thread_count())
CHUNK_BYTES = 4 << 20  # smaller chunks lose more to handing the GIL between threads
_LEAST_SHARE_BYTES = 1 << 20  # worth waking a thread for


@functools.cache
def _helpers() -> Threads:
    return Threads(THREADS, "copy")


class Copier:
    def __init__(self, platform: Platform, staging: Pool) -> None:
        self._platform = platform
        self._staging = staging
        self.streams = StreamPool(platform)

    def copy(self, destination: Array, source: Array, stream: int) -> None:
        """Copy between arrays of one shape and type, after the work now on `stream`."""
        if not source.nbytes:
            return
        if isinstance(source, DeviceArray):
            if isinstance(destination, DeviceArray):
                self._direct(destination.address, source.address, source.nbytes, stream)
            else:
                self._download(destination, source, stream)
        elif isinstance(destination, DeviceArray):
            self._upload(destination, np.asarray(source, order="C"), stream)
        else:
            np.copyto(destination, source)

    def staged(self, source: NDArray[Any]) -> NDArray[Any]:
        """A copy in pinned memory, which uploads with no further work by the host."""
        dense, lease = np.asarray(source, order="C"), self._staging.lease(source.nbytes)
        start, target = dense.ctypes.data, lease.memory.address
        share = max(-(-dense.nbytes // THREADS), _LEAST_SHARE_BYTES)
        offsets = iter(range(0, dense.nbytes, share))

        def work() -> None:
            for offset in offsets:
                ctypes.memmove(target + offset, start + offset, min(share, dense.nbytes - offset))

        _with_helpers(work, work, -(-dense.nbytes // share) - 1)
        return dlpack.view(target, dense.shape, dense.dtype, lease)

    def _direct(self, destination: int, source: int, size: int, stream: int) -> None:
        with self._platform.current():
            self._platform.copy(destination, source, size, stream)
        self._platform.wait(stream)

    def _upload(self, destination: DeviceArray, source: NDArray[Any], stream: int) -> None:
        host = source.ctypes.data

        def chunk(offset: int, size: int, staging: int, stream: int) -> None:
            ctypes.memmove(staging, host + offset, size)
            self._direct(destination.address + offset, staging, size, stream)

        if self._is_pinned(host, source.nbytes):
            self._direct(destination.address, host, source.nbytes, stream)
        else:
            self._in_chunks(chunk, source.nbytes, stream)

    def _download(self, destination: NDArray[Any], source: DeviceArray, stream: int) -> None:
        dense = destination if destination.flags.c_contiguous else np.empty(source.shape, source.dtype)
        host = dense.ctypes.data

        def chunk(offset: int, size: int, staging: int, stream: int) -> None:
            self._direct(staging, source.address + offset, size, stream)
            ctypes.memmove(host + offset, staging, size)

        if self._is_pinned(host, source.nbytes):
            self._direct(host, source.address, source.nbytes, stream)
        else:
            self._in_chunks(chunk, source.nbytes, stream)
        if dense is not destination:
            np.copyto(destination, dense)

    def _is_pinned(self, address: int, size: int) -> bool:
        return self._platform.is_pinned(address) and self._platform.is_pinned(address + size - 1)

    def _in_chunks(self, chunk: Callable[[int, int, int, int], None], total: int, stream: int) -> None:
        """Share chunks among threads, each with its own staging and stream, to saturate PCIe."""
        offsets = range(0, total, CHUNK_BYTES)
        remaining = iter(offsets)

        def work(stream: int) -> None:
            staging = self._staging.lease(CHUNK_BYTES)
            for offset in remaining:
                chunk(offset, min(CHUNK_BYTES, total - offset), staging.memory.address, stream)

        def help_out() -> None:
            with self.streams.borrow() as own:
                work(own)

        if len(offsets) == 1:
            work(stream)
            return
        self._platform.wait(stream)
        _with_helpers(lambda: work(stream), help_out, min(THREADS, len(offsets)) - 1)


def _with_helpers(work: Callable[[], None], help_out: Callable[[], None], count: int) -> None:
    """Run `work` here and `help_out` on `count` pool threads, cancelling those that have not started."""
    helpers = []
    try:
        for _ in range(count):
            helpers.append(_helpers().submit(help_out))
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
