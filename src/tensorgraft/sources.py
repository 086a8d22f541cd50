"""Keeping track of the files that a result was made from, so that writing it replaces none of them.

Readers report each file that they open. That covers what no argument names: external data, a SavedModel's
variables, MXNet's second file, and the samples in a folder.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from tensorgraft.errors import FileError

AnyPath = str | os.PathLike[str]

_read: ContextVar[set[Path] | None] = ContextVar("read", default=None)
_outputs: ContextVar[tuple[AnyPath, ...]] = ContextVar("outputs", default=())


@contextmanager
def recording(*outputs: AnyPath) -> Iterator[None]:
    """Record the files that are read, and refuse as soon as one of them is among these outputs."""
    read, protected = _read.set(current()), _outputs.set((*_outputs.get(), *outputs))
    try:
        yield
    finally:
        _read.reset(read)
        _outputs.reset(protected)


def current() -> set[Path]:
    """The files of the recording in progress. The set goes on growing until the outermost one ends."""
    read = _read.get()
    return set() if read is None else read


def note(*paths: AnyPath) -> None:
    """Report files that are about to be read."""
    for output in _outputs.get():
        require_apart(output, paths)
    current().update(Path(path).absolute() for path in paths)


def require_apart(output: AnyPath, sources: Iterable[AnyPath]) -> None:
    if any(is_same(output, source) for source in sources):
        raise FileError(f"The output '{output}' is also an input. Choose another name.")


def is_same(first: AnyPath, second: AnyPath) -> bool:
    """Whether both exist, and are one file under any links."""
    with suppress(OSError, ValueError):
        return Path(first).samefile(second)
    return False
