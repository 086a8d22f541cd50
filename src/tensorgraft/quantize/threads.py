"""Spreading NumPy work on many tensors over the cores."""

import functools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from tensorgraft.runtime import cpus, fork

Key = TypeVar("Key")
Value = TypeVar("Value")
Result = TypeVar("Result")

_MOST_THREADS = 12  # more only wait for the GIL
_limiting = fork.safe(threading.Lock())  # the limit is the whole process's, so two would restore it wrongly
_libraries = functools.cache(ThreadpoolController)


def map_values(function: Callable[[Value], Result], values: Mapping[Key, Value]) -> dict[Key, Result]:
    """BLAS has one thread meanwhile: its own would spin between small calls, and starve these."""
    count = min(_MOST_THREADS, cpus.thread_count())
    with _limiting, _libraries().limit(limits=1, user_api="blas"), ThreadPoolExecutor(count) as threads:
        return dict(zip(values, threads.map(function, values.values()), strict=True))
