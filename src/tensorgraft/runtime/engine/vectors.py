"""Vectors of numbers, compressed without loss."""

import io
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft import byte_planes, limits
from tensorgraft.errors import FileError
from tensorgraft.runtime.variant import Blob

_SAMPLE = 1 << 16  # bytes of a plane that show whether it compresses


def pack(vector: NDArray[Any]) -> bytes:
    """The numbers of elements and of byte planes; then for each plane its size and its bytes.

    A plane is a zlib stream if that is shorter than the number of elements. An int32 has its sign in bit 0.
    """
    planes = byte_planes.split(byte_planes.fold_sign(vector) if vector.dtype == np.int32 else vector)
    parts: list[Blob] = [struct.pack("<QB", len(vector), len(planes))]
    for plane in planes:
        sample = plane[:_SAMPLE].data
        shrinks = len(byte_planes.compress(sample)) < 0.99 * len(sample)
        data = min(plane.tobytes(), byte_planes.compress(plane.data), key=len) if shrinks else plane.tobytes()
        parts += struct.pack("<Q", len(data)), data
    return b"".join(parts)


def unpack(stream: io.BytesIO, dtype: type[np.generic]) -> NDArray[Any]:
    size, count = struct.unpack("<QB", stream.read(9))
    limits.require_tensor((size,), 4, "A packed tensor", FileError)
    planes = []
    for _ in range(count):
        data = stream.read(*struct.unpack("<Q", stream.read(8)))
        plane = data if len(data) == size else zlib.decompressobj().decompress(data, size)
        planes.append(np.frombuffer(plane, np.uint8).reshape(size))
    vector = byte_planes.join(np.stack(planes), dtype)
    return byte_planes.unfold_sign(vector) if dtype is np.int32 else vector
