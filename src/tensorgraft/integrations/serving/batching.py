"""What a model allows a server to do with several requests."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Padding:
    """How requests of different lengths share a batch. The length is axis 1 of each padded input."""

    inputs: tuple[str, ...]
    mask: str
    hidden: int  # the mask's value at a padded token; the other inputs are padded with 0
    output_axes: Mapping[str, tuple[int, ...]]  # the axes of each output that have that length

    def pad(self, request: Mapping[str, NDArray[np.generic]], length: int) -> dict[str, NDArray[np.generic]]:
        padded = dict(request)
        for name in self.inputs:
            array = request[name]
            widths = [(0, length - size if axis == 1 else 0) for axis, size in enumerate(array.shape)]
            padded[name] = np.pad(array, widths, constant_values=self.hidden * (name == self.mask))
        return padded

    def crop(self, outputs: Mapping[str, NDArray[np.generic]], length: int) -> dict[str, NDArray[np.generic]]:
        def cropped(array: NDArray[np.generic], axes: tuple[int, ...]) -> NDArray[np.generic]:
            return array[tuple(slice(length if axis in axes else None) for axis in range(array.ndim))].copy()

        return {name: cropped(array, self.output_axes[name]) for name, array in outputs.items()}


@dataclass(frozen=True)
class Batching:
    by_rows: bool  # whether each row of every output depends on that row of the inputs alone
    padding: Padding | None = None
