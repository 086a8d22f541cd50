"""Batch inference over a Ray Dataset."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data
from numpy.typing import NDArray

from tensorgraft.errors import InputError
from tensorgraft.integrations.ray import cluster
from tensorgraft.integrations.ray.columns import Columns, by_shape, keep_order, sources
from tensorgraft.quantize.data.batches import fixed_batch, split
from tensorgraft.runtime.engine import archive
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.engine.file import from_bytes, located, to_bytes
from tensorgraft.validation import require_choice, require_count


def predict(
    engine: Engine | str | os.PathLike[str],
    dataset: ray.data.Dataset,
    *,
    batch_size: int = 32,
    device: str = "auto",
    workers: int | None = None,
    **ray_options: Any,
) -> ray.data.Dataset:
    """The dataset's rows, in order, with the engine's outputs in place of its inputs. It is lazy, as in Ray.

    Args:
        engine: An engine, or its file. Only this process needs to reach the file.
        dataset: Has a column named for each input. Other columns are kept.
        batch_size: The most rows in one call of an engine.
        device: "cuda" gives each worker a GPU. "auto" does if the cluster has any, and is otherwise "cpu".
        workers: How many engines run. By default Ray adds them while there is work and room.
        ray_options: For `Dataset.map_batches`, such as `num_cpus=4` or `num_gpus=0.5`.
    """
    if not isinstance(dataset, ray.data.Dataset):
        raise InputError(f"The dataset is a {type(dataset).__name__}; give a ray.data.Dataset.")
    require_choice("device", device, ("auto", "cpu", "cuda", "interpreter"))  # Ray picks each worker's GPU
    require_count("batch_size", batch_size)
    if workers is not None:
        require_count("workers", workers)
    gpus = cluster.resources()["GPU"]
    # A worker that has a GPU keeps "auto", since only it can tell whether kernels run on that GPU.
    if device == "auto" and not (gpus and ray_options.get("num_gpus", 1)):
        device = "cpu"

    return keep_order(dataset).map_batches(
        Predictor,
        fn_constructor_args=(ray.put(_file_of(engine)), device),
        batch_size=batch_size,
        batch_format="numpy",
        compute=ray.data.ActorPoolStrategy(size=workers),
        **{"num_cpus": 1, "num_gpus": int(device in ("auto", "cuda"))} | ray_options,
    )


def _file_of(engine: Engine | str | os.PathLike[str]) -> bytes:
    if isinstance(engine, Engine):
        return to_bytes(engine)
    if not isinstance(engine, str | os.PathLike):
        raise InputError(f"The engine is a {type(engine).__name__}; give an engine or the path of its file.")
    archive.read(located(engine))  # so that a bad file is refused here, and not by every worker
    return Path(located(engine)).read_bytes()


class Predictor:
    """One worker's engine. Ray makes it again, and repeats its unfinished blocks, if the worker dies."""

    def __init__(self, file: "ray.ObjectRef[bytes]", device: str) -> None:
        # With the float model standing in for a shape that is not built, an answer would depend on timing.
        self._engine = from_bytes(ray.get(file), device, fallback=False)

    def __call__(self, columns: Columns) -> Columns:
        inputs, names = self._engine.inputs, [spec.name for spec in self._engine.outputs]
        read = sources(columns, inputs).values()
        kept = {name: column for name, column in columns.items() if name not in read}
        if clashes := [name for name in names if name in kept]:
            raise InputError(f"Output '{clashes[0]}' would replace the column of that name. Rename it first.")
        answers = [
            answer for rows, batch in by_shape(columns, inputs) for answer in self._answers(rows, batch)
        ]
        return kept | {name: _column([(rows, found[name]) for rows, found in answers]) for name in names}

    def _answers(self, rows: Sequence[int], batch: Columns) -> Iterator[tuple[Sequence[int], Columns]]:
        size = fixed_batch(self._engine.inputs) or len(rows)
        for start, piece in zip(range(0, len(rows), size), split(batch, size), strict=True):
            own = rows[start : start + size]
            if len(own) < size:
                piece = {name: np.resize(array, (size, *array.shape[1:])) for name, array in piece.items()}
            outputs = self._engine.run(piece)
            for name, output in outputs.items():
                if np.shape(output)[:1] != (size,):
                    raise InputError(
                        f"Output '{name}' has shape {np.shape(output)} for {size} rows, so it cannot be a "
                        "column. Leave it out with `outputs`, or call the engine in your own map_batches."
                    )
            yield own, {name: output[: len(own)] for name, output in outputs.items()}


def _column(parts: Sequence[tuple[Sequence[int], NDArray[Any]]]) -> NDArray[Any]:
    """Results in the order of their rows. Those of several shapes make an array of arrays."""
    if len(parts) == 1:
        return parts[0][1]
    cells = {row: cell for rows, values in parts for row, cell in zip(rows, values, strict=True)}
    ordered = [cells[row] for row in range(len(cells))]
    alike = len({values.shape[1:] for _, values in parts}) == 1
    return np.stack(ordered) if alike else np.fromiter(ordered, object)
