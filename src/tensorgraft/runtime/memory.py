"""Device and pinned allocations that are freed on garbage collection, and a caching allocator over them."""

from contextlib import suppress
from dataclasses import dataclass

from tensorgraft.errors import OutOfMemoryError
from tensorgraft.runtime.platform import ALIGNMENT, Platform, on_collection

_LARGEST_STEP = 32 << 20
_IDLE_LIMIT = 2 << 30
# Reusing a block that was exported by DLPack takes a device synchronisation, so that is done in batches.
_LENT_BLOCKS, _LENT_BYTES = 16, 256 << 20


def size_class(size: int) -> int:
    """A size rounded up so that few different ones occur: to a power of two, then to whole steps."""
    if size > _LARGEST_STEP:
        return size + -size % _LARGEST_STEP
    return max(ALIGNMENT, 1 << (size - 1).bit_length())


class Memory:
    def __init__(self, platform: Platform, size: int, pinned: bool) -> None:
        self.address = platform.allocate(size, pinned)
        self.size = size
        self.lent = False  # exported by DLPack, to a library that may drop it with work still queued
        on_collection(self, platform.free, self.address, pinned)


@dataclass(eq=False)
class Lease:
    """Memory that returns to its pool when this is dropped. Keep it until our work on it has ended."""

    memory: Memory


class Pool:
    """A caching allocator. It is lock-free, since a finalizer may return a lease inside any method."""

    def __init__(self, platform: Platform, *, pinned: bool = False) -> None:
        self._platform = platform
        self._pinned = pinned
        self._idle: dict[int, list[Memory]] = {}
        self._lent: list[Memory] = []
        self._closed = False

    def lease(self, size: int) -> Lease:
        size = size_class(size)
        try:
            memory = self._idle[size].pop()
        except LookupError:
            memory = self.allocate(size)
        lease = Lease(memory)
        on_collection(lease, self._take_back, memory)
        self._reclaim_lent()
        return lease

    def allocate(self, size: int) -> Memory:
        """Memory that is freed, not kept, when it is dropped."""
        try:
            return Memory(self._platform, size, self._pinned)
        except OutOfMemoryError:
            self.trim()
        return Memory(self._platform, size, self._pinned)

    def trim(self) -> None:
        """Free all memory that is not in use."""
        self._idle, self._lent = {}, []

    def close(self) -> None:
        """Trim, and free each lease that is still out as it ends."""
        self._closed = True
        self.trim()

    def _take_back(self, memory: Memory) -> None:
        if self._closed or memory.size > _IDLE_LIMIT:
            return
        if memory.lent:
            self._lent.append(memory)
            return
        if memory.size + sum(size * len(idle) for size, idle in self._idle.copy().items()) > _IDLE_LIMIT:
            self._idle = {}
        self._idle.setdefault(memory.size, []).append(memory)

    def _reclaim_lent(self) -> None:
        if len(self._lent) < _LENT_BLOCKS and sum(memory.size for memory in self._lent) < _LENT_BYTES:
            return
        returned = []
        with suppress(IndexError):
            while True:
                returned.append(self._lent.pop())
        self._platform.wait_all()
        for memory in returned:
            memory.lent = False
            self._take_back(memory)
