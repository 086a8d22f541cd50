"""Finding out before the work if the output cannot be written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorgraft import sources
from tensorgraft.errors import FileError


@contextmanager
def producing(*outputs: Path | None) -> Iterator[None]:
    """Around the work of a command. It fails at once if it would read a file that it is to write."""
    wanted = list(filter(None, outputs))
    for output in wanted:
        _require_writable(output)
    with sources.recording(*wanted):
        yield


def _require_writable(output: Path) -> None:
    try:
        if output.is_dir():
            raise FileError(f"Cannot write '{output}': it is a folder. Give the name of a file.")
        if output.exists() and not (output.is_file() and os.access(output, os.W_OK)):
            raise FileError(f"Cannot write '{output}': it is read-only, or not a plain file.")
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
    except OSError as error:
        raise FileError(f"Cannot write '{output}': {error.strerror}.") from error
