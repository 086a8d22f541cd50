"""Spreading NumPy work on many tensors over the cores."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from tensorgraft.runtime import cpus, fork

Key = TypeVar("Key")
Value = TypeVar("Value")
Result = TypeVar("Result")

_MOST_THREADS = 12  # more only wait for the GIL
_libraries = functools.cache(ThreadpoolController)
_limiting = fork.safe(threading.Lock())
_limits: list[Any] = []  # the one limit, which is the whole process's, once for each section that holds it


@contextmanager
def serial_blas() -> Iterator[None]:
    """BLAS has one thread meanwhile: its own would spin between small calls, and starve ours."""
    with _limiting:
        _limits.append(_limits[0] if _limits else _libraries().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _limiting:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


def map_values(function: Callable[[Value], Result], values: Mapping[Key, Value]) -> dict[Key, Result]:
    with serial_blas(), ThreadPoolExecutor(min(_MOST_THREADS, cpus.thread_count())) as threads:
        return dict(zip(values, threads.map(function, values.values()), strict=True))
