"""The most that a file may ask for. Each limit is checked before the memory is spent; see docs/limits.md."""

import math
import reprlib
import zipfile
from collections.abc import Iterable
from typing import NamedTuple

from tensorgraft.errors import ModelError, TensorgraftError

Error = type[TensorgraftError]

MIB, GIB = 1 << 20, 1 << 30


class Limit(NamedTuple):
    most: int
    unit: str

    def require(self, found: int, subject: str, error: Error = ModelError) -> None:
        if found > self.most:
            shown = f"{found:,}" if found < 2**64 else "countless"
            raise error(
                f"{subject} has {shown} {self.unit}, past the limit of {self.most:,}. "
                "Check that the file is sound, or split what it holds."
            )


FILE = Limit(64 * GIB, "bytes")
PROTOBUF = Limit(2 * GIB - 1, "bytes")
TEXT = Limit(256 * MIB, "bytes")
TENSOR = Limit(16 * GIB, "bytes")
NODES = Limit(1_000_000, "nodes")
NESTING = Limit(30, "levels of nesting")

# Deflate's fastest level, which calibration files use, packs nothing tighter than 230 to 1.
GROWTH, HARMLESS_BYTES = 250, 256 * MIB


def require_tensor(
    shape: Iterable[object], item_bytes: float, subject: str, error: Error = ModelError
) -> None:
    """A free dimension counts as 1."""
    sizes = [size for size in shape if isinstance(size, int) and size >= 0]
    elements = 0 if 0 in sizes else 1
    for size in sizes:
        elements = min(elements * size, 2**70)
    if (size := math.ceil(elements * item_bytes)) > TENSOR.most:
        TENSOR.require(size, f"{subject}, of shape {reprlib.repr(tuple(sizes))},", error)


def require_growth(stored: int, expanded: int, subject: str, error: Error = ModelError) -> None:
    """For what is compressed, sparse or repeated: a small file must not fill the memory."""
    most = max(GROWTH * stored, HARMLESS_BYTES)
    Limit(most, f"bytes that would expand from {stored:,}").require(expanded, subject, error)


def require_archive(archive: zipfile.ZipFile, subject: str, error: Error = ModelError) -> None:
    """Its members are then safe to read whole: `zipfile` gives no more than a member declares."""
    members = archive.infolist()
    for member in members:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate unbounded
            raise error(f"{subject} has an unusual compression in {member.filename!r}. Save it again.")
    require_growth(archive.start_dir, sum(member.file_size for member in members), subject, error)
