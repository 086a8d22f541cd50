"""The interface to memory, streams and copies, which a GPU implements and the host emulates."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import OutOfMemoryError

ALIGNMENT = 256


def on_collection(owner: object, release: Callable[..., object], *arguments: Any) -> None:
    """Release a resource once its owner is garbage, but not at exit, nor in a forked child."""
    weakref.finalize(owner, _release, os.getpid(), release, arguments).atexit = False


def _release(process: int, release: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    if process == os.getpid():
        release(*arguments)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised host memory that starts at a multiple of ALIGNMENT."""
    try:
        block = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise OutOfMemoryError(
            f"The host is out of memory for {size:,} more bytes. Free some, or use a smaller batch."
        ) from error
    return block[-block.ctypes.data % ALIGNMENT :][:size]


class Platform(Protocol):
    """Addresses and streams are integers. Work on one stream runs in order."""

    def allocate(self, size: int, pinned: bool) -> int:
        """Device memory, or host memory that the device can copy directly, aligned to ALIGNMENT."""

    def free(self, address: int, pinned: bool) -> None:
        """Release memory, once all queued work has ended."""

    def create_stream(self) -> int: ...

    def destroy_stream(self, stream: int) -> None: ...

    def wait(self, stream: int) -> None:
        """Block until the stream's work has ended."""

    def wait_all(self) -> None:
        """Block until all work on the device has ended, other libraries' too."""

    def order(self, first: int, then: int) -> None:
        """Make `then` wait for the work that is now queued on `first`, as an event would."""

    def is_pinned(self, address: int) -> bool: ...

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream's work is being recorded into a CUDA graph, and not run."""

    def collect(self) -> None:
        """Free what was kept only for stream captures that have ended, or for graphs since destroyed."""

    def current(self) -> AbstractContextManager[None]:
        """Make the device's context current, as `copy` requires."""

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Queue a copy. Each side is device memory or pinned memory."""


class HostPlatform:
    """Emulates a device with host memory. Its streams are synchronous."""

    def __init__(self) -> None:
        self._blocks: dict[int, object] = {}
        self._streams = itertools.count(1)

    def allocate(self, size: int, pinned: bool) -> int:
        block = aligned_bytes(max(size, 1))
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int, pinned: bool) -> None:
        del self._blocks[address]

    def create_stream(self) -> int:
        return next(self._streams)

    def destroy_stream(self, stream: int) -> None:
        pass

    def wait(self, stream: int) -> None:
        pass

    def wait_all(self) -> None:
        pass

    def order(self, first: int, then: int) -> None:
        pass

    def is_pinned(self, address: int) -> bool:
        return False

    def is_capturing(self, stream: int) -> bool:
        return False

    def collect(self) -> None:
        pass

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(destination, source, size)
