"""Fork safety. A child inherits its parent's locks, queues and thread pools, but none of its other threads.

Our own state is reset in the child. That of Python's importer and of native libraries cannot be, so
`os.fork` waits for the sections that use it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_resets: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_gate = threading.Condition()  # guards the next two, and is held across the fork
_postponing: list[int] = []  # the thread of each open `postponed` section
_forking: list[int] = []  # the threads that wait to fork


def reset_in_child(owner: T, reset: Callable[[T], object]) -> T:
    """Call `reset(owner)` in every forked child, for as long as the owner lives. Returns the owner."""
    _resets[owner] = reset
    return owner


def safe(lock: T) -> T:
    """Make a Lock, RLock or Condition start released in a forked child, as `logging` does with its own."""
    return reset_in_child(lock, methodcaller("_at_fork_reinit"))


@contextmanager
def postponed() -> Iterator[None]:
    """Make other threads' forks wait for this section, which must not wait for another thread's."""
    thread = threading.get_ident()
    with _gate:
        _gate.wait_for(lambda: thread in _postponing or not _forking)
        _postponing.append(thread)
    try:
        yield
    finally:
        with _gate:
            _postponing.remove(thread)
            _gate.notify_all()


def _before() -> None:
    thread = threading.get_ident()
    _gate.acquire()
    _forking.append(thread)
    _gate.wait_for(lambda: set(_postponing) <= {thread})


def _after_in_parent() -> None:
    _forking.remove(threading.get_ident())
    _gate.notify_all()
    _gate.release()


def _after_in_child() -> None:
    global _gate
    _gate = threading.Condition()
    _forking.clear()
    _postponing[:] = [thread for thread in _postponing if thread == threading.get_ident()]
    for owner, reset in list(_resets.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):
    # `before` hooks run last to first. These modules' take locks that a section may need, so must run later.
    import concurrent.futures.thread  # noqa: F401
    import logging  # noqa: F401

    os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
