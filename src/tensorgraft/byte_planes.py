"""Arrays as byte planes: all the lowest bytes, then all the next, and so on.

The high bytes of counts, and the exponents of floats, repeat. Laid side by side they compress well.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def split(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A new first axis runs over the bytes of an element. High planes that are all zero are left out."""
    planes = np.moveaxis(np.ascontiguousarray(array)[..., None].view(np.uint8), -1, 0)
    planes = np.ascontiguousarray(planes)
    return planes[: 1 + max((index for index, plane in enumerate(planes) if plane.any()), default=0)]


def join(planes: NDArray[np.uint8], dtype: DTypeLike) -> NDArray[Any]:
    """The inverse of `split`. Raises ValueError if these are not planes of that type."""
    size = np.dtype(dtype).itemsize
    if planes.dtype != np.uint8 or not planes.ndim or len(planes) > size:
        raise ValueError(f"these are not the byte planes of {np.dtype(dtype)}")
    elements = np.zeros((*planes.shape[1:], size), np.uint8)
    for index, plane in enumerate(planes):
        elements[..., index] = plane
    return elements.view(dtype)[..., 0]


def fold_sign(values: NDArray[np.int32]) -> NDArray[np.int32]:
    """With the sign in bit 0, so that the high planes of small numbers are zero."""
    return (values << 1) ^ (values >> 31)


def unfold_sign(folded: NDArray[np.int32]) -> NDArray[np.int32]:
    return (folded.view(np.uint32) >> 1).view(np.int32) ^ -(folded & 1)


def compress(data: bytes | memoryview) -> bytes:
    """A zlib stream of run lengths and Huffman codes. Searching for longer repeats would find none."""
    stream = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return stream.compress(data) + stream.flush()
