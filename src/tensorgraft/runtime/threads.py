"""Thread pools that still work after a fork."""

import os
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

_pools: WeakSet["Threads"] = WeakSet()


class Threads(ThreadPoolExecutor):
    """A forked child has none of its parent's threads, and a plain pool would wait for them for ever."""

    def __init__(self, count: int, job: str) -> None:
        self._arguments = count, f"tensorgraft-{job}"
        self.start_afresh()
        _pools.add(self)

    def start_afresh(self) -> None:
        super().__init__(*self._arguments)


def _after_fork() -> None:
    for pool in _pools:
        pool.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
