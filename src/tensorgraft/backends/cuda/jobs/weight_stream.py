"""Packing weights and epilogue vectors as a `WeightStream`, in the channel order of `kernels.fragments`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft import byte_planes
from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import Filter, Output, Packed, TmaTensor, WeightStream

EDGE = 64  # of a fragment of activations, and of a block of weights
BLOCK_BYTES = EDGE * EDGE
_ROW_BYTES = 128  # TMA is fastest on rows of this length
_VECTORS_A_BLOCK = BLOCK_BYTES // (4 * EDGE)
_SPARE_VECTORS = 2  # for a tile that reaches past the last channel


def blocks(packed: Filter) -> NDArray[Any]:
    """The weights as 64x64 blocks, indexed by N and then by K."""
    return _blocks(packed.pointer.array)


def _blocks(weight: NDArray[Any]) -> NDArray[Any]:
    padded = np.pad(weight, [(0, -size % EDGE) for size in weight.shape])
    split = padded.reshape(-1, 4, 8, 2, padded.shape[1] // EDGE, 4, 4, 4)
    return split.transpose(0, 4, 2, 1, 3, 6, 5, 7).reshape(len(split), -1, EDGE, EDGE)


class StreamPacker:
    """Collects the per-channel vectors of several epilogues, and then packs the stream."""

    def __init__(self) -> None:
        self._vectors: list[NDArray[Any]] = []

    def add(self, out: Output) -> Output:
        """The output with each vector replaced by its first row in the stream's table of vectors."""
        starts = []
        for vector in out.epilogue.vectors:
            starts.append(len(self._vectors))
            split = vector.array[: round_up(out.width, EDGE)].reshape(-1, 4, 4, 4)
            self._vectors.extend(split.swapaxes(1, 2).reshape(-1, EDGE))
        return out._replace(epilogue=out.epilogue._replace(vectors=tuple(starts)))

    def stream(self, first: NDArray[Any], later: Sequence[NDArray[Any]]) -> WeightStream:
        """The stream of the first convolution's `blocks`, then the later ones', which are indexed by step."""
        count = round_up(len(self._vectors) + _SPARE_VECTORS, _VECTORS_A_BLOCK)
        vectors = np.array([*self._vectors, *np.zeros((count - len(self._vectors), EDGE))], np.float32)
        steps = np.concatenate(later, axis=1) if later else first[:0, :0]
        weights = _swizzled(np.concatenate([first, steps], axis=None), EDGE)
        # That is the layout wanted in shared memory. TMA swizzles as it copies, so undo that beforehand.
        rows = _swizzled(np.concatenate([vectors.view(np.int8), weights], axis=None), _ROW_BYTES)
        tile = BLOCK_BYTES // _ROW_BYTES, _ROW_BYTES
        matrix = TmaTensor(Packed(rows, order=_block_order()), (len(rows), _ROW_BYTES), (_ROW_BYTES,), tile)
        return WeightStream(matrix, count // _VECTORS_A_BLOCK, *steps.shape[:2])


@functools.cache
def _block_order() -> tuple[int, ...]:
    """Where each byte of a block in a stream lies in the block's plain rows."""
    places = _blocks(np.arange(BLOCK_BYTES).reshape(EDGE, EDGE)).ravel()
    planes = [_swizzled(_swizzled(plane, EDGE), _ROW_BYTES) for plane in byte_planes.split(places)]
    return tuple(byte_planes.join(np.stack(planes).view(np.uint8), np.int64).ravel().tolist())


def _swizzled(data: NDArray[Any], row_bytes: int) -> NDArray[Any]:
    """The bytes under the shared-memory swizzle for rows of this length. It is its own inverse."""
    parts = data.view("V16").reshape(-1, 64)
    number = np.arange(64)
    return parts.take(number ^ number // 8 % (row_bytes // 16), axis=1).view(np.int8).reshape(-1, row_bytes)
