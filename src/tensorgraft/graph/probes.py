"""What the numbers and arrays of a uniform model are at every length, from what they are at a few."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def line(values: Sequence[ArrayLike], probes: Sequence[int]) -> tuple[NDArray[np.int64], ...] | None:
    """Whole slopes and offsets that give these arrays at these lengths, if there are any."""
    if len({np.shape(value) for value in values}) > 1:
        return None
    with np.errstate(invalid="ignore"):
        first, second = (np.asarray(value).astype(np.int64) for value in values[:2])
    slope = (second - first) // (probes[1] - probes[0])
    offset = first - slope * probes[0]
    fits = all(np.array_equal(slope * n + offset, value) for n, value in zip(probes, values, strict=True))
    return (np.asarray(slope), np.asarray(offset)) if fits else None


def are_same(arrays: Sequence[NDArray[Any]]) -> bool:
    return len({array.shape for array in arrays}) == 1 and are_starts(arrays)


def are_starts(arrays: Sequence[NDArray[Any]]) -> bool:
    """Whether each array is, bit for bit, the start of the first along every axis."""
    whole = arrays[0]
    if any(array.dtype != whole.dtype or array.ndim != whole.ndim for array in arrays):
        return False

    def is_start(array: NDArray[Any]) -> bool:
        corner: Any = (*map(slice, array.shape), ...)
        bits = f"u{whole.itemsize}"
        return np.array_equal(whole[corner].view(bits), array.view(bits))

    return all(array is whole or is_start(array) for array in arrays)
