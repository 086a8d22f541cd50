"""Counts the really different samples in a stream, such as the scenes among the frames of a video.

Samples held out from data of few scenes are those scenes again, so the accuracy check cannot see that the
scales suit nothing else.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import CalibrationError
from tensorgraft.quantize.data.batches import Batch, count_samples

FEWEST = 8
_MOST_KEPT = 128
_ALIKE = 0.25  # of the distance between unrelated samples
_FEWEST_VALUES = 16  # in fewer dimensions, different samples often lie close together
_MOST_VALUES = 4096
_GRID = 12  # cells along an image's side. Their means hardly feel noise, compression or a shaking camera
_LONG_SIGNAL = 1024


class _Sketch(NamedTuple):
    """One input of one sample."""

    key: object  # samples with different keys differ
    values: NDArray[np.float64]
    contrast: float = 0  # for an image or a signal, the variance over its places


class Variety:
    def __init__(self) -> None:
        self._kept: list[list[_Sketch]] = []
        self._seen, self._stride = 0, 1

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches. An evenly spaced subset of their samples is remembered in outline."""
        for batch in batches:
            count = count_samples(batch)
            for index in range(count):
                if self._seen % self._stride == 0:
                    parts = (
                        a[index] if a.shape[:1] == (count,) else a for a in map(np.asarray, batch.values())
                    )
                    self._kept.append([_sketch(np.asarray(part)) for part in parts])
                if len(self._kept) > _MOST_KEPT:
                    self._kept, self._stride = self._kept[::2], 2 * self._stride
                self._seen += 1
            yield batch

    def require(self) -> None:
        if (count := self.count()) >= FEWEST:
            return
        cause = (
            f"The calibration data has only {count} samples"
            if count == self._seen
            else f"The {self._seen} calibration samples are near copies of only {count} scenes"
        )
        raise CalibrationError(
            f"{cause}. Scales from those would not suit other inputs, and a check on them could not tell. "
            f"Give a hundred or so different samples, and at least {FEWEST}. If the engine will only ever "
            "see such inputs, give more of them as `check`."
        )

    def count(self) -> int:
        alike = np.all([_alike(column) for column in zip(*self._kept, strict=True)], axis=0)
        different: list[int] = []
        for index in range(len(self._kept)):
            if not alike[index, different].any():
                different.append(index)
        return len(different)


def _sketch(sample: NDArray[Any]) -> _Sketch:
    quantities = "float" in sample.dtype.name or (sample.dtype.kind in "iu" and sample.itemsize <= 2)
    if not quantities or sample.size < _FEWEST_VALUES:
        content = repr(sample.tolist()).encode() if sample.dtype == object else sample.tobytes()
        return _Sketch(hashlib.sha256(content).digest(), np.zeros(0))
    values = sample.astype(np.float32)
    # An image's sides are the two longest axes, or of equal ones the last.
    sides = sorted(range(sample.ndim), key=lambda axis: (sample.shape[axis], axis))[-2:]
    is_image = sample.ndim > 2 and min(sample.shape[axis] for axis in sides) >= _GRID / 2
    places = sides if is_image else sides[-1:] if max(sample.shape) >= _LONG_SIGNAL else []
    for axis in places if is_image else ():
        cells = min(_GRID, values.shape[axis])
        edges = np.arange(cells + 1) * values.shape[axis] // cells
        sums = np.moveaxis(np.add.reduceat(values, edges[:-1], axis), axis, -1)
        values = np.moveaxis(sums / np.diff(edges), -1, axis)
    contrast = float(values.var(tuple(places), dtype=np.float64).mean()) if places else 0
    flat = values.ravel()[:: math.ceil(values.size / _MOST_VALUES) | 1]
    return _Sketch(values.shape, flat.astype(np.float64), contrast)


def _alike(sketches: tuple[_Sketch, ...]) -> NDArray[np.bool_]:
    """For each pair of samples, whether this input is nearly the same in both."""
    alike = np.zeros((len(sketches), len(sketches)), bool)
    for key in {sketch.key for sketch in sketches}:
        members = [index for index, sketch in enumerate(sketches) if sketch.key == key]
        values = np.array([sketches[index].values for index in members])
        contrast = np.array([sketches[index].contrast for index in members])
        values -= values.mean(axis=0)
        if not contrast.any() and (spread := values.std(axis=0)).any():
            # Columns have units of their own, and a large one must not decide alone.
            values /= np.maximum(spread, np.median(spread[spread > 0]))
        products = values @ values.T / max(1, values.shape[1])
        power = products.diagonal()
        unrelated = np.maximum(power, contrast)
        distances = power + power[:, None] - 2 * products
        alike[np.ix_(members, members)] = distances <= _ALIKE**2 * (unrelated + unrelated[:, None])
    return alike
