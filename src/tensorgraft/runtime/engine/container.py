"""Zip archives whose uncompressed members are aligned, and are used in place from a mapping of the file."""

import mmap
import os
import struct
import weakref
import zipfile
from collections.abc import Collection, Mapping
from typing import BinaryIO

from tensorgraft import limits
from tensorgraft.errors import FileError
from tensorgraft.runtime.variant import Blob

MAGIC = b"PK\x03\x04"
LEAST_MAPPED = 1 << 20  # bytes in a file; a smaller one is copied

_ALIGNMENT = 64
_PADDING_FIELD = 0xD935  # the extra field with which Android's zipalign pads
_HEADER, _ZIP64_FIELD, _CHUNK = 30, 20, 1 << 20


def write(file: BinaryIO, members: Mapping[str, Blob], deflated: Collection[str]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            info = zipfile.ZipInfo(name)  # undated, so that equal engines give equal files
            info.compress_type = zipfile.ZIP_DEFLATED if name in deflated else zipfile.ZIP_STORED
            start = archive.start_dir + _HEADER + len(name.encode()) + 4 + _ZIP64_FIELD
            padding = -start % _ALIGNMENT
            info.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                member.write(data)


class Reader:
    """Raises ValueError, or one of zipfile's errors, for a damaged archive."""

    def __init__(self, file: BinaryIO, path: object) -> None:
        status = os.fstat(file.fileno())
        self._zip = zipfile.ZipFile(file)
        members = self._zip.infolist()
        limits.require_archive(self._zip, f"'{path}'", FileError)
        held = (m.compress_size if m.compress_type else max(m.file_size, m.compress_size) for m in members)
        if sum(held) > status.st_size:
            raise ValueError("its members are larger than the file")
        self.sizes = {member.filename: member.file_size for member in members}
        self.mapped = MappedFile(file, path) if status.st_size >= LEAST_MAPPED else None
        self._file = file

    def read(self, name: str) -> Blob:
        """A member whose checksum is right. Checking it touches no page of the mapping."""
        with self._zip.open(name) as member:
            if self.mapped is None or self._zip.getinfo(name).compress_type:
                return member.read(self.sizes[name] + 1)  # with no size, it would inflate all that is there
            while member.read(_CHUNK):
                pass
        header = self._zip.getinfo(name).header_offset
        self._file.seek(header + _HEADER - 4)
        start = header + _HEADER + sum(struct.unpack("<HH", self._file.read(4)))
        return self.mapped.data[start : start + self.sizes[name]]


class MappedFile:
    """It outlives a rename or a deletion of the file, but shows whatever is written into that."""

    def __init__(self, file: BinaryIO, path: object) -> None:
        self._path, self._descriptor = path, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.data = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))

    def require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise FileError(
                f"'{self._path}' has been written over since the engine was loaded from it. Load it again. "
                "To replace a file that is in use, write the new one beside it and rename that."
            )

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
