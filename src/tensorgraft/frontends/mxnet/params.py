"""Parsing a `.params` file. Every size that it declares is checked against its length before allocating."""

import io
import math
import struct
import warnings
import zipfile
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorgraft import limits
from tensorgraft.errors import ModelError
from tensorgraft.frontends.mxnet.symbol import Malformed

Array = NDArray[Any]

DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(kind)
    for code, kind in enumerate(
        ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?", "<i2", "<u2", "<u4", "<u8", ml_dtypes.bfloat16)
    )
}

_MAGIC = struct.pack("<Q", 0x112)
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_SPARSE = {1: "row-sparse", 2: "CSR"}
_MAX_RANK = 32


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int, what: str) -> memoryview:
        if size > len(self.rest):
            raise Malformed(f"it is truncated: {what} needs {size:,} bytes, and {len(self.rest):,} are left")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def numbers(self, layout: str, what: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}"), what))

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> Array:
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
            raise Malformed(f"{what} has shape {shape}")
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize, what), dtype).reshape(shape)


def parse_params(data: bytes) -> dict[str, Array]:
    """Read-only arrays, by the names of their variables."""
    if data.startswith(b"PK"):
        named = _read_npz(data)
    elif data.startswith(_MAGIC):
        named = _read_list(_Cursor(data))
    else:
        raise Malformed(
            f"it starts with {data[:8]!r}, which is not MXNet's header" if data else "it is empty"
        )
    arrays: dict[str, Array] = {}
    for key, array in named:
        name = key[4:] if key.startswith(("arg:", "aux:")) else key
        if name in arrays and not np.array_equal(arrays[name], array):
            raise Malformed(f"it has two arrays named {name!r}")
        arrays[name] = array
    return arrays


def _read_list(cursor: _Cursor) -> list[tuple[str, Array]]:
    _, _, count = cursor.numbers("3Q", "the header")
    if count > len(cursor.rest) // 12:  # an empty record and the length of its name
        raise Malformed(f"it is truncated: {count:,} arrays do not fit in {len(cursor.rest):,} bytes")
    limits.NODES._replace(unit="arrays").require(count, "The parameter file")
    arrays = [_read_record(cursor, f"array {index + 1} of {count}") for index in range(count)]
    (named,) = cursor.numbers("Q", "the list of names")
    if named != count:
        raise Malformed(f"it has {named:,} names for {count:,} arrays")
    names = [cursor.take(cursor.numbers("Q", "a name")[0], "a name") for _ in arrays]
    if cursor.rest:
        raise Malformed(f"{len(cursor.rest):,} bytes follow its last name")
    pairs = zip(names, arrays, strict=True)
    return [(str(name, "utf-8", "replace"), array) for name, array in pairs if array is not None]


def _read_record(cursor: _Cursor, what: str) -> Array | None:
    """None for an array that was saved without contents."""
    (version,) = cursor.numbers("I", what)
    if version in (_V2, _V3) and (storage := cursor.numbers("i", what)[0]):
        if storage not in _SPARSE:
            raise Malformed(f"{what} has the unknown storage type {storage}")
        raise Malformed(f"{what} is {_SPARSE[storage]}, and must be made dense with `tostype('default')`")
    rank, size = (cursor.numbers("i", what)[0], "q") if version in (_V1, _V2, _V3) else (version, "I")
    if rank == (-1 if version == _V3 else 0):
        return None
    if not 0 <= rank <= _MAX_RANK:
        raise Malformed(f"{what} has {rank:,} dimensions")
    shape = cursor.numbers(f"{rank}{size}", what)
    if version == _V3 and -1 in shape:
        return None
    _, _, code = cursor.numbers("3i", what)  # after the device that it was saved from
    if code not in DTYPES:
        raise Malformed(f"{what} has the unknown data type {code}")
    return cursor.array(shape, DTYPES[code], what)


def _read_npz(data: bytes) -> list[tuple[str, Array]]:
    """Unlike `np.load`, this does not allocate what a header asks for."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            limits.require_archive(archive, "The parameter file")
            return [(m.filename.removesuffix(".npy"), _read_npy(archive, m)) for m in archive.infolist()]
    except (Malformed, MemoryError, ModelError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser share no narrower base
        raise Malformed(f"it is not an NPZ archive, or is damaged ({error})") from None


def _read_npy(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    what = f"member {member.filename!r}"
    if member.filename.endswith("/format.npy"):
        raise Malformed(f"{what} is of a sparse array, which must be made dense with `tostype('default')`")
    with archive.open(member) as file, warnings.catch_warnings(action="ignore"):
        npy = np.lib.format
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = header(file)
        cursor = _Cursor(file.read(member.file_size))
    if dtype.kind == "V" and dtype.itemsize == 2:  # NumPy's format has no name for bfloat16
        dtype = np.dtype(ml_dtypes.bfloat16)
    if dtype.newbyteorder("<") not in DTYPES.values():
        raise Malformed(f"{what} has type {dtype}, which is not one of MXNet's")
    return cursor.array(shape[::-1], dtype, what).T if fortran else cursor.array(shape, dtype, what)
