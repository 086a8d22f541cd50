"""The columns of a Ray Dataset as a model's inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import ray.data
from numpy.typing import NDArray

from tensorgraft.errors import InputError
from tensorgraft.runtime.variant import Spec

Columns = Mapping[str, NDArray[Any]]


def keep_order(dataset: ray.data.Dataset) -> ray.data.Dataset:
    """Ray would otherwise pass on blocks of rows as they are finished."""
    dataset.context.execution_options.preserve_order = True
    return dataset


def sources(columns: Collection[str], inputs: Sequence[Spec]) -> dict[str, str]:
    """The column of each input: that of its name, or the only column for the only input."""
    if len(columns) == len(inputs) == 1:
        return {inputs[0].name: next(iter(columns))}
    for spec in inputs:
        if spec.name not in columns:
            raise InputError(
                f"The dataset has no column for input '{spec.name}'; it has {', '.join(map(repr, columns))}. "
                "Name one so with rename_columns."
            )
    return {spec.name: spec.name for spec in inputs}


def by_shape(columns: Columns, inputs: Sequence[Spec]) -> Iterator[tuple[Sequence[int], Columns]]:
    """Batches for the model, each with the numbers of its rows. Rows of one shape go together."""
    arrays = {name: columns[column] for name, column in sources(columns, inputs).items()}
    rows = range(len(next(iter(arrays.values()))))
    if all(array.dtype != object for array in arrays.values()):
        yield rows, arrays
        return
    cells = {name: [_dense(cell, name) for cell in array] for name, array in arrays.items()}
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(column[row].shape for column in cells.values())].append(row)
    for group in groups.values():
        yield group, {name: np.stack([column[row] for row in group]) for name, column in cells.items()}


def _dense(cell: Any, name: str) -> NDArray[Any]:
    """Arrow's nested lists come as arrays of arrays."""
    if cell is None:
        raise InputError(f"A row has no value for input '{name}'. Filter such rows out.")
    if np.asarray(cell).dtype != object or not np.ndim(cell):
        return np.asarray(cell)
    parts = [_dense(part, name) for part in cell]
    if len({part.shape for part in parts}) > 1:
        raise InputError(f"A row of input '{name}' holds lists of different lengths. Pad them to one.")
    return np.array(parts)
