"""Finding out how requests can be batched, by running the float model on noise.

Names and declared shapes are no proof. A model can have a free batch and still compare its rows, or take a
mask and then average over the padding.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tensorgraft.compiler.check_data import stand_in
from tensorgraft.errors import InputError
from tensorgraft.integrations.serving.batching import Batching, Padding
from tensorgraft.quantize.data.batches import Batch, has_free_batch
from tensorgraft.runtime.device import CPU
from tensorgraft.runtime.engine.contents import Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.runtime.variant import Spec

Model = Callable[[Batch], Batch]

_ROWS = 3
_SHORT, _LONG = 7, 11  # tokens


def probe(engine: Engine) -> Batching:
    if not has_free_batch(engine.inputs):
        return Batching(by_rows=False)
    shapes = engine.summary().shapes_at(_ROWS)
    with Engine(
        engine.recipe, CPU, engine.inputs, engine.outputs, policy=Policy(build_at_runtime=False)
    ) as model:
        if not _keeps_rows_apart(model.run, _noise(engine.inputs, shapes)):
            return Batching(by_rows=False)
        return Batching(True, _padding(model.run, engine.inputs, shapes))


def _noise(inputs: Sequence[Spec], shapes: Shapes) -> Batch:
    """Integers are 0 or 1, which suits token ids, token types and masks alike."""
    random, batch = np.random.default_rng(0), stand_in(inputs, shapes)
    for name, array in batch.items():
        if array.dtype.kind in "bi":
            batch[name] = random.integers(0, 2, array.shape).astype(array.dtype)
    return batch


def _keeps_rows_apart(model: Model, batch: Batch) -> bool:
    with suppress(InputError):
        whole = model(batch)
        if all(np.shape(output)[:1] == (_ROWS,) for output in whole.values()):
            return all(_agree(model(_row(batch, row)), _row(whole, row)) for row in range(_ROWS))
    return False


def _row(batch: Batch, row: int) -> Batch:
    return {name: array[row : row + 1] for name, array in batch.items()}


def _padding(model: Model, inputs: Sequence[Spec], shapes: Shapes) -> Padding | None:
    """The first mask and polarity under which padding changes no output."""
    padded = tuple(spec.name for spec in inputs if spec.shape and isinstance((*spec.shape, 1)[1], str))
    shapes = {name: (_ROWS, _LONG, *dims[2:]) if name in padded else dims for name, dims in shapes.items()}
    noise = _noise(inputs, shapes)
    for mask in (name for name in padded if len(shapes[name]) == 2 and len(padded) > 1):
        for hidden in (0, 1):
            flags = np.arange(_LONG) < np.array([[_SHORT], [_SHORT - 1], [_SHORT - 3]])
            long = noise | {mask: (flags != hidden).astype(noise[mask].dtype)}
            short = {name: array[:, :_SHORT] if name in padded else array for name, array in long.items()}
            with suppress(InputError):
                expected, found = model(short), model(long)
                axes = {name: _grown(expected[name].shape, found[name].shape) for name in found}
                padding = Padding(padded, mask, hidden, axes)
                results = found, model(padding.pad(short, _LONG))  # with noise under the mask, and with zeros
                if all(_agree(padding.crop(result, _SHORT), expected) for result in results):
                    return padding
    return None


def _grown(short: Sequence[int], long: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        axis for axis, sizes in enumerate(zip(short, long, strict=False)) if sizes == (_SHORT, _LONG)
    )


def _agree(found: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> bool:
    def close(actual: np.ndarray, wanted: np.ndarray) -> bool:
        if actual.shape != wanted.shape or "float" not in wanted.dtype.name:
            return np.array_equal(actual, wanted)
        rounding = 1e-2 if wanted.itemsize == 2 else 1e-4
        actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
        return np.allclose(actual, wanted, 0, rounding * np.abs(wanted[np.isfinite(wanted)]).max(initial=0))

    return all(close(found[name], wanted) for name, wanted in expected.items())
