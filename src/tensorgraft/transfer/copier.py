"""Blocking copies of one array. Pageable memory passes through pinned chunks, several threads at a time."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.memory import Pool
from tensorgraft.runtime.platform import Platform
from tensorgraft.runtime.streams import StreamPool

Array = NDArray[Any] | DeviceArray
Chunks = Iterable[tuple[int, int]]  # offsets and sizes

# One core copies at a fraction of the bus's rate, and fresh pages fault more slowly still.
THREADS = min(8, os.cpu_count() or 1)
CHUNK_BYTES = 4 << 20
UPLOAD_STAGING_BYTES = 64 << 20


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "tensorgraft-copy")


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

    def _direct(self, destination: int, source: int, size: int, stream: int) -> None:
        with self._platform.current():
            self._platform.copy(destination, source, size, stream)
        self._platform.wait(stream)

    def _upload(self, destination: DeviceArray, source: NDArray[Any], stream: int) -> None:
        host = source.ctypes.data
        if self._is_pinned(host, source.nbytes):
            self._direct(destination.address, host, source.nbytes, stream)
            return
        staging = self._staging.lease(min(source.nbytes, UPLOAD_STAGING_BYTES))

        def send(start: int, chunks: Chunks) -> None:
            # Every driver call hands the interpreter lock around, so no chunk waits for its own copy.
            with self._platform.current():
                for offset, size in chunks:
                    staged = staging.memory.address + offset
                    ctypes.memmove(staged, host + start + offset, size)
                    self._platform.copy(destination.address + start + offset, staged, size, stream)

        for start in range(0, source.nbytes, UPLOAD_STAGING_BYTES):
            try:
                _share(functools.partial(send, start), min(source.nbytes - start, UPLOAD_STAGING_BYTES))
            finally:
                self._platform.wait(stream)

    def _download(self, destination: NDArray[Any], source: DeviceArray, stream: int) -> None:
        dense = destination if destination.flags.c_contiguous else np.empty(source.shape, source.dtype)
        host = dense.ctypes.data

        def receive(chunks: Chunks, stream: int) -> None:
            staging = self._staging.lease(min(source.nbytes, CHUNK_BYTES))
            for offset, size in chunks:
                self._direct(staging.memory.address, source.address + offset, size, stream)
                ctypes.memmove(host + offset, staging.memory.address, size)

        def receive_beside_others(chunks: Chunks) -> None:
            with self.streams.borrow() as own:
                receive(chunks, own)

        if self._is_pinned(host, source.nbytes):
            self._direct(host, source.address, source.nbytes, stream)
        elif source.nbytes <= CHUNK_BYTES:
            receive([(0, source.nbytes)], stream)
        else:
            self._platform.wait(stream)
            _share(receive_beside_others, source.nbytes)
        if dense is not destination:
            np.copyto(destination, dense)

    def _is_pinned(self, address: int, size: int) -> bool:
        return self._platform.is_pinned(address) and self._platform.is_pinned(address + size - 1)


def _share(work: Callable[[Chunks], None], total: int) -> None:
    """Have this thread and its helpers work through the chunks of so many bytes, each chunk once."""
    chunks = [(offset, min(CHUNK_BYTES, total - offset)) for offset in range(0, total, CHUNK_BYTES)]
    remaining, helpers = iter(chunks), []
    try:
        for _ in range(min(THREADS, len(chunks)) - 1):
            helpers.append(_helpers().submit(work, remaining))
        work(remaining)
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
