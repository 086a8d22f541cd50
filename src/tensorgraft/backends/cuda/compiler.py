"""Compiling kernels ahead of time, on every core."""

import base64
import json
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tensorgraft.backends.cuda import cache, pool
from tensorgraft.backends.cuda.targets import Target, require
from tensorgraft.backends.cuda.worker import UnsupportedTritonError
from tensorgraft.progress import track
from tensorgraft.runtime import cpus
from tensorgraft.runtime.plan import INTERPRETER, Kernel

_log = logging.getLogger(__name__)
_TENSOR_MEMORY_COLUMNS = 512  # of an SM of sm_100 to sm_110
_MOST_WORKERS = 32  # each takes some 300 MB


def compile_all(descriptions: Iterable[str], target: Target) -> dict[str, Kernel]:
    """The kernel for each description that can run on the target.

    Left out are those that need too much shared or tensor memory, and optional ones that Triton rejects.
    """
    require(target.name)
    if target.name == INTERPRETER:
        return {text: Kernel("", text.encode(), threads=0, shared_bytes=0) for text in descriptions}
    entries = {text: cache.get(target.name + text) for text in dict.fromkeys(descriptions)}
    compiled = _compile([text for text, entry in entries.items() if entry is None], target)
    kernels = {}
    for text, entry in entries.items():
        if found := entry or compiled[text]:
            fields = json.loads(found)
            if fields.pop("tensor_memory_columns") <= _TENSOR_MEMORY_COLUMNS:
                kernels[text] = Kernel(**fields | {"code": base64.b64decode(fields["code"])})
    return {text: kernel for text, kernel in kernels.items() if kernel.shared_bytes <= target.shared_bytes}


def _compile(descriptions: list[str], target: Target) -> dict[str, bytes | None]:
    if not descriptions:
        return {}

    def compile_one(text: str) -> bytes | None:
        worker = idle.get()
        try:
            entry = json.dumps(worker.call("compile", description=text, target=target.name)).encode()
        except UnsupportedTritonError as error:
            if not json.loads(text)["optional"]:
                raise
            _log.info("A portable kernel takes the place of a faster one: %s", error)
            return None
        finally:
            idle.put(worker)
        cache.put(target.name + text, entry)
        return entry

    count = min(len(descriptions), cpus.thread_count(), _MOST_WORKERS)
    with ThreadPoolExecutor(count) as threads, pool.borrowed(count) as idle, ExitStack() as stack:
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        entries = track(threads.map(compile_one, descriptions), "Compiling kernels", len(descriptions))
        return dict(zip(descriptions, entries, strict=True))
