"""Progress of long work. The library only logs it; the command line installs a reporter that draws bars."""

import logging
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)


class Reporter(Protocol):
    def __call__(self, items: Iterable[T], description: str, total: int | None, /) -> Iterable[T]: ...


_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yield the items, telling the current reporter as each is taken."""
    total = len(items) if isinstance(items, Sized) else total
    log.info("%s%s", description, f" ({total})" if total else "")
    reporter = _reporter.get()
    return items if reporter is None else reporter(items, description, total)


@contextmanager
def reporting(reporter: Reporter) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
