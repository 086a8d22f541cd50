"""Compiled kernels and timings, kept on disk between builds. A missing or damaged entry is made again."""

import functools
import hashlib
import logging
import os
from importlib.metadata import version
from pathlib import Path

from tensorgraft.errors import FileError
from tensorgraft.files import replacing

_log = logging.getLogger(__name__)
_DIGEST_BYTES = 32


@functools.cache
def _compiler_version() -> bytes:
    sources = sorted(Path(__file__).with_name("kernels").glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + version("triton").encode()).digest()


def _path(key: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("TENSORGRAFT_CACHE") or f"{caches}/tensorgraft").expanduser()
    return folder / hashlib.sha256(_compiler_version() + key.encode()).hexdigest()


def get(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    digest, value = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return value if hashlib.sha256(value).digest() == digest else None


def put(key: str, value: bytes) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(value).digest() + value)
    except (OSError, FileError) as error:
        _log.info("Not cached: %s", error)
