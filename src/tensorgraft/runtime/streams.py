"""A pool of CUDA streams, which grows to the number of concurrent users."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorgraft.runtime.platform import Platform, on_collection


class StreamPool:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._idle: list[int] = []

    @contextmanager
    def borrow(self) -> Iterator[int]:
        """A stream for the caller's sole use. It is synchronised when the block ends."""
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = self._platform.create_stream()
            on_collection(self, self._platform.destroy_stream, stream)
        try:
            yield stream
        finally:
            self._platform.wait(stream)
            self._idle.append(stream)
