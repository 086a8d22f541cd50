"""A plan's weights with each stored once, though kernels for different sizes read it in different orders.

With the plan's shuffles undone, all copies of a matrix are made of the same 16-byte chunks. The stored form
has the shuffles, the number of each chunk among the distinct ones, and then those.
"""

import io
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorgraft import limits
from tensorgraft.errors import FileError
from tensorgraft.runtime.engine import vectors
from tensorgraft.runtime.plan import Plan, Shuffle
from tensorgraft.runtime.variant import Blob

_CHUNK = np.dtype("V16")
_LAG = 4  # chunks in a tile's row; numbers this far apart differ by a constant, which compresses to nothing
_WORTHWHILE = 0.05  # of the weights; a smaller saving is not worth a copy in place of the file's mapping


def unshuffled(plan: Plan) -> NDArray[np.uint8]:
    """The plan's weights, with every row of a matrix or of a tile in its plain order."""
    data = np.frombuffer(plan.weights, np.uint8).copy()
    _reorder(data, [Shuffle(tuple(np.argsort(each.order)), each.spans) for each in plan.shuffles])
    return data


def without_repeats(plan: Plan) -> bytes | None:
    """None if that saves too little."""
    least = _WORTHWHILE * len(plan.weights)
    if sum(end - start for each in plan.shuffles for start, end in each.spans) <= least:
        return None
    chunks = unshuffled(plan).view(_CHUNK)
    halves, places = chunks.view(np.uint64).reshape(-1, 2), np.arange(len(chunks))
    hashes = halves[:, 0] * np.uint64(0x9E3779B97F4A7C15) + halves[:, 1]
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    first = np.where((halves == halves[firsts[kinds]]).all(axis=1), firsts[kinds], places)  # hashes collide
    distinct = first == places
    numbers = (np.cumsum(distinct) - 1)[first].reshape(-1, _LAG)
    header = [[len(plan.shuffles)], *itertools.chain(*((each.order, each.spans) for each in plan.shuffles))]
    parts = [np.array(part, np.int64) for part in header]
    parts.append(np.diff(numbers, axis=0, prepend=0).astype(np.int32))
    stored = b"".join([*(vectors.pack(part.ravel()) for part in parts), chunks[distinct].tobytes()])
    return stored if len(stored) < len(plan.weights) - least else None


def with_repeats(stored: Blob) -> bytes:
    stream = io.BytesIO(stored)
    (count,) = vectors.unpack(stream, np.int64)
    shuffles = [
        Shuffle(
            tuple(vectors.unpack(stream, np.int64)), tuple(vectors.unpack(stream, np.int64).reshape(-1, 2))
        )
        for _ in range(count)
    ]
    steps = vectors.unpack(stream, np.int32)
    limits.require_growth(len(stored), len(steps) * _CHUNK.itemsize, "A plan's weights", FileError)
    numbers = np.cumsum(steps.reshape(-1, _LAG), axis=0).ravel()
    data = np.frombuffer(stored, _CHUNK, offset=stream.tell()).take(numbers).view(np.uint8)
    _reorder(data, shuffles)
    return data.tobytes()


def _reorder(data: NDArray[np.uint8], shuffles: Sequence[Shuffle]) -> None:
    for each in shuffles:
        order = np.array(each.order)
        for start, end in each.spans:
            data[start:end] = data[start:end].reshape(-1, len(order)).take(order, axis=1).ravel()
