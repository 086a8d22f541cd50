"""The transfer manager: device buffers, and every copy to and from them."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorgraft.errors import DeviceError, InputError
from tensorgraft.runtime import dlpack, foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.device import Device, resolve_for_copies
from tensorgraft.runtime.inputs import as_shape
from tensorgraft.runtime.memory import Pool
from tensorgraft.runtime.platform import on_collection
from tensorgraft.transfer import tree
from tensorgraft.transfer.copier import Array, Copier
from tensorgraft.transfer.feed import Feed
from tensorgraft.transfer.future import Future
from tensorgraft.transfer.stream import Done, Stream
from tensorgraft.validation import require_count

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class TransferManager:
    """Moves arrays, and nested tuples or dicts of them, for one GPU or for the host. Safe under threads."""

    def __init__(self, device: str | Device = "auto", *, queue_size: int = 8) -> None:
        require_count("queue_size", queue_size)
        self.device = device if isinstance(device, Device) else resolve_for_copies(device)
        self.memory = Pool(self.device.platform)
        self._pinned = Pool(self.device.platform, pinned=True)
        on_collection(self, self.memory.close)
        on_collection(self, self._pinned.close)
        self.copier = Copier(self.device.platform, self._pinned)
        self._queue_size = queue_size
        self._infeed, self._outfeed = Feed("infeed", queue_size), Feed("outfeed", queue_size)
        self._closed = False
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._default_stream = self.stream()

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        """A device buffer, freed when it is dropped."""
        shape, dtype, size = _layout(shape, dtype)
        lease = self.memory.lease(size)
        return DeviceArray(lease.memory.address, shape, dtype, self.device, lease)

    def allocate(self, like: Any) -> Any:
        """Device buffers for anything with a shape and a dtype, nested as it is."""
        return tree.apply(lambda _, leaf: self.empty(*_describe(leaf)), like)

    @staticmethod
    def byte_size(like: Any) -> int:
        """The bytes of data that `allocate` would hold."""
        return sum(_layout(*_describe(leaf))[2] for leaf in tree.leaves(like))

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """A page-locked host array, which is copied by DMA with no staging."""
        shape, dtype, size = _layout(shape, dtype)
        memory = self._pinned.allocate(max(size, 1))
        return dlpack.view(memory.address, shape, dtype, memory)

    def array_at(self, address: int, size: int, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        """An array in `size` bytes of device memory that the caller owns and keeps alive."""
        shape, dtype, needed = _layout(shape, dtype)
        if needed > size or (needed and address <= 0):
            raise InputError(f"{dtype}{list(shape)} needs {needed} bytes; there are {size} at {address:#x}.")
        return DeviceArray(address, shape, dtype, self.device)

    def stream(self) -> Stream:
        """A new stream. Copies on different streams overlap."""
        stream = Stream(self.device)
        self._streams.add(stream)
        return stream

    def to_device(self, source: Any, out: Any = None, *, stream: Stream | None = None) -> Any:
        """Copy into `out` or new device buffers, after the stream's earlier copies, and return them."""
        return self._now(source, out, self.empty, stream)

    def from_device(self, source: Any, out: Any = None, *, stream: Stream | None = None) -> Any:
        """Copy into `out` or new NumPy arrays, after the stream's earlier copies, and return them."""
        return self._now(source, out, np.empty, stream)

    def to_device_async(
        self, source: Any, out: Any = None, *, stream: Stream | None = None, done: Done | None = None
    ) -> Future[Any]:
        """Start `to_device`. Both sides are kept alive, but must not be changed until it has ended."""
        return self._later(source, out, self.empty, stream, done)

    def from_device_async(
        self, source: Any, out: Any = None, *, stream: Stream | None = None, done: Done | None = None
    ) -> Future[Any]:
        """Start `from_device`. Both sides are kept alive, but must not be changed until it has ended."""
        return self._later(source, out, np.empty, stream, done)

    def to_infeed(self, source: Any, *, timeout: float | None = None) -> None:
        """Wait for room in the infeed, and copy host arrays into it as one item."""
        self._infeed.put(lambda: self.to_device(source), timeout)

    def from_infeed(self, *, timeout: float | None = None) -> Any:
        """Wait for the infeed's oldest item, and take its device buffers."""
        return self._infeed.get(timeout)

    def to_outfeed(self, source: Any, *, timeout: float | None = None) -> None:
        """Wait for room in the outfeed, and copy device arrays into it as one item."""
        self._outfeed.put(lambda: self.to_device(source), timeout)

    def from_outfeed(self, out: Any = None, *, timeout: float | None = None) -> Any:
        """Wait for the outfeed's oldest item, and copy it to the host. If `out` does not fit, it stays."""
        handle = self._default_stream.handle
        item = self._outfeed.get(timeout, lambda item: out is None or self._pair(item, out, np.empty, handle))
        return self.from_device(item, out)

    def close_feeds(self) -> None:
        """Refuse further items. Consumers get those that are queued, and then an error."""
        self._infeed.close()
        self._outfeed.close()

    def reset(self) -> None:
        """Finish copies in flight, start the feeds afresh and free idle memory. Live buffers are kept."""
        self._require_open()
        self._drain()
        self._infeed, self._outfeed = Feed("infeed", self._queue_size), Feed("outfeed", self._queue_size)
        self.memory.trim()
        self._pinned.trim()

    def close(self) -> None:
        """Finish copies in flight and free all memory, each live buffer's as it is dropped."""
        self._closed = True
        self._drain()
        self.memory.close()
        self._pinned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drain(self) -> None:
        self._infeed.close(discard=True)
        self._outfeed.close(discard=True)
        for stream in list(self._streams):
            stream.synchronize()

    def _require_open(self) -> None:
        if self._closed:
            raise DeviceError("The transfer manager is closed. Make a new one.")

    def _choose(self, stream: Stream | None) -> Stream:
        self._require_open()
        if stream is not None and stream not in self._streams:
            raise InputError(f"{stream!r} is not one of this manager's streams. Make one with stream().")
        return stream or self._default_stream

    def _now(self, source: Any, out: Any, allocate: Allocator, stream: Stream | None) -> Any:
        self._choose(stream).synchronize()
        with self.copier.streams.borrow() as handle:
            return self._pair(source, out, allocate, handle)()

    def _later(
        self, source: Any, out: Any, allocate: Allocator, stream: Stream | None, done: Done | None
    ) -> Future[Any]:
        stream = self._choose(stream)
        try:
            work = self._pair(source, out, allocate, stream.handle)
        except (InputError, DeviceError) as error:
            work = _raising(error)
        return stream.enqueue(work, done)

    def _pair(self, source: Any, out: Any, allocate: Allocator, stream: int) -> Callable[[], Any]:
        """Check every array against its destination. Nothing moves until the result is called."""
        pairs: list[tuple[Array, Array]] = []

        def pair(path: str, leaf: Any, given: Any = None) -> Any:
            found = foreign.view(leaf, self.device, stream, f"The source{path}")
            _layout(found.shape, found.dtype)
            if given is None:
                given = destination = allocate(found.shape, found.dtype)
            else:
                destination = writable(given, found, self.device, stream, f"The destination{path}")
            pairs.append((destination, found))
            return given

        def move() -> Any:
            for destination, found in pairs:
                self.copier.copy(destination, found, stream)
            return result if out is None else out

        result = tree.apply(pair, source) if out is None else tree.apply(pair, source, out)
        return move


def writable(array: Any, source: Array, device: Device, stream: int, what: str) -> Array:
    """A view of the caller's array, which must have the shape and type of what is to be copied into it."""
    found = foreign.writable_view(array, device, stream, what)
    if (found.shape, found.dtype) != (source.shape, source.dtype):
        raise InputError(
            f"{what} is {found.dtype}{list(found.shape)}; it must be {source.dtype}{list(source.shape)}."
        )
    return found


def _describe(leaf: Any) -> tuple[Sequence[int], DTypeLike]:
    if not hasattr(leaf, "shape"):
        leaf = np.asarray(leaf)
    return leaf.shape, foreign.dtype_of(leaf)


def _layout(shape: Sequence[int], dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """A shape and a type that a device can hold, and their size in bytes."""
    found = np.dtype(dtype)
    if found not in dlpack.DTYPES:
        raise InputError(f"A device cannot hold type {found}. Use numbers in this machine's byte order.")
    sizes = as_shape(shape)
    return sizes, found, math.prod(sizes) * found.itemsize


def _raising(error: Exception) -> Callable[[], Any]:
    def work() -> Any:
        raise error

    return work
