"""Reading files within a limit, and writing them so that a failure leaves the old one whole."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensorgraft import sources
from tensorgraft.errors import FileError
from tensorgraft.limits import Error, Limit

PARTIAL = ".tensorgraft-{}.partial"
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: str | os.PathLike[str], limit: Limit, error: Error = FileError) -> Iterator[BinaryIO]:
    sources.note(path)
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):  # a device or a pipe may never end
            raise error(f"Cannot read '{path}': it is not a regular file.")
        limit.require(status.st_size, f"'{path}'", error)
        with Path(path).open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise error(
                    f"'{path}' is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
                )
            yield file
    except OSError as cause:
        raise error(f"Cannot read '{path}': {cause.strerror or cause}.") from cause


def read(path: str | os.PathLike[str], limit: Limit, error: Error = FileError) -> bytes:
    with reading(path, limit, error) as file:
        return file.read()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path`, and its permissions, once the block has ended well."""
    try:
        if Path(path).is_char_device() or Path(path).is_fifo():  # a rename would destroy /dev/null
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        partial = target.parent / PARTIAL.format(uuid.uuid4().hex)
        file = partial.open("xb")
        try:
            with file:
                with suppress(OSError):  # there is no old file, or its file system has no permissions
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write '{path}': {error.strerror or error}.") from error
