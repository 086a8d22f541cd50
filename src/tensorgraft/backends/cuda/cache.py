"""Compiled kernels and timings, kept on disk between builds. A missing or damaged entry is made again.

Processes share the folder without locks: an entry appears whole or not at all, and any may vanish. The folder
may hold other things, so only files that are named as ours are ever counted or deleted.
"""

import functools
import hashlib
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tensorgraft import files, limits
from tensorgraft.errors import FileError, InputError

DEFAULT_MEGABYTES = 1000

_log = logging.getLogger(__name__)
_DIGEST_BYTES = 32
_SUFFIX = ".tensorgraft"
_ENTRY = re.compile(f"[0-9a-f]{{64}}{re.escape(_SUFFIX)}")
_PARTIAL = re.compile(files.PARTIAL.replace(".", r"\.").format("[0-9a-f]{32}"))
_ABANDONED_SECONDS = 24 * 3600
# What an entry depends on beside its key: the kernels, their calling convention, and its own form.
_SOURCES = ("kernels/*.py", "arguments.py", "compiler.py", "targets.py", "ranking.py")
_room: Counter[Path] = Counter()  # the bytes that may be written to a folder before it is measured again


class Entry(NamedTuple):
    used: float
    size: int
    path: Path


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("TENSORGRAFT_CACHE") or f"{caches}/tensorgraft"))  # noqa: PTH111


def most_bytes() -> int:
    text = os.environ.get("TENSORGRAFT_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not re.fullmatch("[0-9]{1,12}", text):
        raise InputError(f"TENSORGRAFT_CACHE_MB is {text!r}; give a whole number of megabytes.")
    return int(text) * 10**6


def get(key: str) -> bytes | None:
    path = _path(key)
    try:
        entry = files.read(path, limits.TEXT)
    except FileError:
        return None
    digest, value = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(path, value):
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)
    return value


def put(key: str, value: bytes) -> None:
    path, most = _path(key), most_bytes()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.replacing(path) as file:
            _room[path.parent] -= file.write(_digest(path, value) + value)
        if _room[path.parent] < 0:
            _room[path.parent] = most // 16
            _trim(most - most // 16)
    except (OSError, FileError) as error:
        _log.info("Not cached: %s", error)


def entries() -> list[Entry]:
    """Ours, the most recently used first, with what a killed writer left long ago."""
    found = []
    try:
        paths = list(folder().iterdir()) if folder().exists() else []
    except OSError as error:
        raise FileError(f"Cannot read the cache '{folder()}': {error.strerror}.") from error
    for path in paths:
        if (whole := _ENTRY.fullmatch(path.name)) or _PARTIAL.fullmatch(path.name):
            with suppress(FileNotFoundError):
                status = path.lstat()
                if path.is_file() and (whole or status.st_mtime < time.time() - _ABANDONED_SECONDS):
                    found.append(Entry(status.st_mtime, status.st_size, path))
    return sorted(found, reverse=True)


def delete(doomed: Iterable[Entry]) -> None:
    for entry in doomed:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise FileError(f"Cannot delete '{entry.path}': {error.strerror}.") from error


def _trim(most: int) -> None:
    total = 0
    delete(entry for entry in entries() if (total := total + entry.size) > most)


@functools.cache
def _compiler_version() -> bytes:
    sources = [path for pattern in _SOURCES for path in sorted(Path(__file__).parent.glob(pattern))]
    assembler = sorted(setting for setting in os.environ.items() if "PTXAS" in setting[0])
    tools = f"{version('triton')} {assembler}".encode()
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + tools).digest()


def _path(key: str) -> Path:
    return folder() / (hashlib.sha256(_compiler_version() + key.encode()).hexdigest() + _SUFFIX)


def _digest(path: Path, value: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + value).digest()
