"""Packing weights and vectors as a `Tape`, in the order that `kernels.pieces` holds activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import Filter, Output, Packed, Tape, Tiled

SIDE = 64  # of a piece of activations, and of a block of weights
BLOCK_BYTES = SIDE * SIDE
_ROW_BYTES = 128  # the copy engine is fastest on rows of this length
_VECTORS_A_BLOCK = BLOCK_BYTES // (4 * SIDE)
_SPARE_VECTORS = 2  # for a tile that reaches past the last channel


def blocks(packed: Filter) -> NDArray[Any]:
    """The weights by 64 output channels, then by piece of the input."""
    weight = packed.pointer.array
    padded = np.pad(weight, [(0, -size % SIDE) for size in weight.shape])
    split = padded.reshape(-1, 4, 8, 2, padded.shape[1] // SIDE, 4, 4, 4)
    return split.transpose(0, 4, 2, 1, 3, 6, 5, 7).reshape(len(split), -1, SIDE, SIDE)


class Recorder:
    """Collects the vectors of several epilogues, and then makes the tape."""

    def __init__(self) -> None:
        self._vectors: list[NDArray[Any]] = []

    def add(self, out: Output) -> Output:
        """The output, with the number of a row in the place of each vector."""
        starts = []
        for vector in out.epilogue.vectors:
            starts.append(len(self._vectors))
            split = vector.array[: round_up(out.width, SIDE)].reshape(-1, 4, 4, 4)
            self._vectors.extend(split.swapaxes(1, 2).reshape(-1, SIDE))
        return out._replace(epilogue=out.epilogue._replace(vectors=tuple(starts)))

    def tape(self, first: NDArray[Any], later: Sequence[NDArray[Any]]) -> Tape:
        """Of the first convolution's `blocks`, and then of the later ones', which are by step."""
        count = round_up(len(self._vectors) + _SPARE_VECTORS, _VECTORS_A_BLOCK)
        vectors = np.array([*self._vectors, *np.zeros((count - len(self._vectors), SIDE))], np.float32)
        steps = np.concatenate(later, axis=1) if later else first[:0, :0]
        weights = _swizzled(np.concatenate([first, steps], axis=None), SIDE)
        # That is what shared memory should hold. The copy engine will swizzle it, so it is swizzled before.
        rows = _swizzled(np.concatenate([vectors.view(np.int8), weights], axis=None), _ROW_BYTES)
        tile = BLOCK_BYTES // _ROW_BYTES, _ROW_BYTES
        matrix = Tiled(Packed(rows), len(rows), _ROW_BYTES, _ROW_BYTES, tile)
        return Tape(matrix, count // _VECTORS_A_BLOCK, *steps.shape[:2])


def _swizzled(data: NDArray[Any], row_bytes: int) -> NDArray[Any]:
    """Bytes as shared memory holds rows of this length. Doing it twice undoes it."""
    parts = data.view("V16").reshape(-1, 64)
    number = np.arange(64)
    return parts.take(number ^ number // 8 % (row_bytes // 16), axis=1).view(np.int8).reshape(-1, row_bytes)
