"""Constants that vary along a tensor's axes, where some of those have a free size.

Along each axis such an array has size 1, or holds element `i` of the tensor at `i % size`. So it may be
longer than a free axis, as a table of positions is, or repeat along it, as a mask for each window does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.shapes.dim import Dim, all_fixed, content, is_free, product, upper


def fitted(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """The array as it broadcasts to a tensor of these sizes."""
    for axis in range(-array.ndim, 0):
        if array.shape[axis] not in (1, shape[axis]):
            array = array.take(np.arange(shape[axis]), axis, mode="wrap")
    return array


def line_up(arrays: Sequence[NDArray[Any]]) -> bool:
    """Whether NumPy can combine these arrays as they are."""
    rank = max(array.ndim for array in arrays)
    shapes = ((1,) * (rank - array.ndim) + array.shape for array in arrays)
    return all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes, strict=True))


def runs(old: Sequence[Dim], new: Sequence[Dim]) -> tuple[dict[int, int], dict[int, int]]:
    """For each axis but those of size 1, a number for the run of axes within which a reshape regroups it."""
    starts = [[product(shape[:axis]) for axis in range(len(shape))] for shape in (old, new)]
    cuts = set(starts[0]) & set(starts[1])
    found: tuple[dict[int, int], dict[int, int]] = {}, {}
    for shape, own, numbers in zip((old, new), starts, found, strict=True):
        run = 1
        for axis, size in enumerate(shape):
            run = upper(own[axis]) if own[axis] in cuts else run
            if size != 1:
                numbers[axis] = run
    return found


def reshaped(array: NDArray[Any], old: Sequence[Dim], new: Sequence[Dim]) -> NDArray[Any] | None:
    """A constant of a tensor of shape `old`, for its elements in shape `new`. None if no table can say it."""
    array = array.reshape((1,) * (len(old) - array.ndim) + array.shape)
    spread, result = list(array.shape), [1] * len(new)
    old_runs, new_runs = runs(old, new)
    for run in set(old_runs.values()):
        before, after = (
            [axis for axis, number in each.items() if number == run] for each in (old_runs, new_runs)
        )
        if all(array.shape[axis] == 1 for axis in before):
            continue
        if len(before) == len(after) == 1:
            result[after[0]] = array.shape[before[0]]
            continue
        # A free size may lead the run, if the constant repeats with the part of it that is fixed.
        old_sizes, new_sizes = [old[axis] for axis in before], [new[axis] for axis in after]
        if is_free(*old_sizes[1:], *new_sizes[1:]) or content(old_sizes[0]) % array.shape[before[0]]:
            return None
        for axes, sizes, shape in ((before, old_sizes, spread), (after, new_sizes, result)):
            for axis, size in zip(axes, (content(sizes[0]), *all_fixed(sizes[1:])), strict=True):
                shape[axis] = size
    return np.broadcast_to(fitted(array, spread), spread).reshape(result)
