"""Progress of long work. The library is silent; the command line installs a reporter that draws bars."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")


class Reporter(Protocol):
    def __call__(self, items: Iterable[T], description: str, total: int | None, /) -> Iterable[T]: ...


_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yield the items, telling the current reporter as each is taken."""
    reporter = _reporter.get()
    if reporter is None:
        return items
    return reporter(items, description, len(items) if isinstance(items, Sized) else total)


@contextmanager
def reporting(reporter: Reporter) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
