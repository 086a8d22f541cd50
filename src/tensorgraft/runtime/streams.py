"""Streams to borrow, so that there are only as many as there are concurrent borrowers."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorgraft.runtime.platform import Platform, on_collection


class StreamPool:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._idle: list[int] = []

    @contextmanager
    def borrow(self) -> Iterator[int]:
        """A stream that no one else is using. Its work has ended when the block has."""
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
