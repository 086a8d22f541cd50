""".npy and .npz files, read a few rows at a time: a mapped file would grow the process as it is read."""

import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tensorgraft import limits, sources
from tensorgraft.errors import FileError

SUFFIXES = (".npy", ".npz")


class StoredArray:
    """An array in an open file, which can be sliced along its first axis."""

    def __init__(self, file: IO[bytes], size: int, path: Path) -> None:
        self._file, self._path = file, path
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        self.shape, self._column_major, self.dtype = read_header(file)
        self._start = file.tell()
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize > size - self._start:
            raise ValueError(f"its {size:,} bytes cannot hold shape {self.shape}")

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        with _explaining(self._path):
            self._require(self.shape)
            self._file.seek(0)
            return npy.read_array(self._file, allow_pickle=False)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self._column_major or self.dtype.hasobject:
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        self._require((stop - start, *self.shape[1:]))
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with _explaining(self._path):
            self._file.seek(self._start + start * row_bytes)
            data = self._file.read((stop - start) * row_bytes)
            return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

    @cached_property
    def _whole(self) -> NDArray[Any]:
        """Where a row is spread over all of the file, as pandas leaves it."""
        return np.asarray(self)

    def _require(self, shape: tuple[int, ...]) -> None:
        limits.require_tensor(shape, self.dtype.itemsize, f"An array in '{self._path}'", FileError)


class Stored(NamedTuple):
    """A file's arrays. That of a .npy file has no name."""

    in_order: list[StoredArray]
    by_name: dict[str, StoredArray]


@contextmanager
def open_arrays(path: Path) -> Iterator[Stored]:
    sources.note(path)
    with ExitStack() as stack:
        with _explaining(path):
            if path.suffix.lower() == ".npz":
                stored = _members(stack.enter_context(zipfile.ZipFile(path)), path, stack)
            else:
                file = stack.enter_context(path.open("rb"))
                stored = Stored([StoredArray(file, path.stat().st_size, path)], {})
        yield stored


def _members(archive: zipfile.ZipFile, path: Path, stack: ExitStack) -> Stored:
    limits.require_archive(archive, f"'{path}'", FileError)
    arrays = {}
    for member in archive.infolist():
        file = stack.enter_context(archive.open(member))
        arrays[member.filename.removesuffix(".npy")] = StoredArray(file, member.file_size, path)
    # np.savez makes up these names for the arrays that have none, and writes them after the others.
    made_up = list(itertools.takewhile(arrays.__contains__, (f"arr_{n}" for n in itertools.count())))
    return Stored(list(map(arrays.pop, made_up)), arrays)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(
            f"'{path}' is truncated, or is not a NumPy file of plain numbers ({error}). "
            "Write it again with np.save or np.savez."
        ) from error
