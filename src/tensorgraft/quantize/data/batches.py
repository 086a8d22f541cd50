"""Samples, in whatever form people keep them, as a stream of checked batches."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft import sources
from tensorgraft.errors import CalibrationError, InputError
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.quantize.data import arrays
from tensorgraft.quantize.data.images import is_image, read_images
from tensorgraft.runtime.foreign import host_view
from tensorgraft.runtime.inputs import host_inputs, named
from tensorgraft.runtime.variant import Spec

Batch = dict[str, NDArray[Any]]
Item = tuple[str, object]  # where it came from, for messages, and what the user gave

# A large array is read in pieces of this many samples, or of this many values if that is more.
_PIECE_SAMPLES = 8
_PIECE_VALUES = 1 << 14


def batches(
    source: object,
    inputs: Sequence[Spec],
    preprocessing: Preprocessing | None = None,
    purpose: str = "calibration",
) -> Iterator[Batch]:
    """Batches that the model accepts. The source is read once, and only as far as the batches are.

    Messages call it the data of that `purpose`.
    """
    checked = (
        batch
        for place, item in _items(source, inputs, preprocessing, purpose)
        for part in _uncollated(item)
        for batch in _checked(place, part, inputs)
    )
    size = fixed_batch(inputs)
    empty = True
    for batch in _regrouped(checked, size) if size else checked:
        empty = False
        yield batch
    if empty:
        raise CalibrationError(
            f"The {purpose} data is empty. Give a hundred or so real samples. "
            "A generator can be read only once."
        )


def count_samples(batch: Mapping[str, Any]) -> int:
    """The length of the first axis that the inputs share. If they share none, the batch is one sample."""
    lengths = {array.shape[0] if getattr(array, "shape", ()) else 1 for array in batch.values()}
    return lengths.pop() if len(lengths) == 1 else 1


def split(batch: Mapping[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """The batch in pieces of at most `size` samples."""
    samples = count_samples(batch)
    for start in range(0, samples, size):
        yield {name: a if samples <= size else a[start : start + size] for name, a in batch.items()}


def has_free_batch(inputs: Sequence[Spec]) -> bool:
    return all(spec.shape and isinstance(spec.shape[0], str) for spec in inputs)


def fixed_batch(inputs: Sequence[Spec]) -> int | None:
    sizes = {spec.shape[0] if spec.shape else None for spec in inputs}
    return size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else None


def _items(
    source: object, inputs: Sequence[Spec], preprocessing: Preprocessing | None, purpose: str
) -> Iterator[Item]:
    if isinstance(source, str | os.PathLike):
        yield from _files(Path(source), inputs, preprocessing, purpose)
    elif _is_array(source) or isinstance(source, Mapping) or _is_one_batch(source, inputs):
        yield f"the {purpose} data", source
    elif isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        for index, item in enumerate(_in_turn(source)):
            if isinstance(item, str | os.PathLike):
                yield from _files(Path(item), inputs, preprocessing, purpose)
            else:
                yield f"{purpose} batch {index}", item
    else:
        hint = " Call it, and pass what it returns." if callable(source) else ""
        raise CalibrationError(
            f"The {purpose} data is of type {type(source).__name__}; give an iterable of batches, "
            f"an array, a .npy or .npz file, or a folder of those or of images.{hint}"
        )


def _in_turn(source: Any) -> Iterable[object]:
    """Python would index a dataset until it raised IndexError, which many never do."""
    counted = hasattr(source, "__len__") and not hasattr(source, "__iter__")
    return (source[index] for index in range(len(source))) if counted else iter(source)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def _is_one_batch(source: object, inputs: Sequence[Spec]) -> bool:
    """Whether a sequence holds an array for each input, or samples and their labels, rather than batches."""
    if not (isinstance(source, list | tuple) and source and all(map(_is_array, source))):
        return False
    if len(inputs) > 1:
        return True
    return isinstance(source, tuple) and len(source) == 2 and np.ndim(source[1]) < np.ndim(source[0])


def _files(
    path: Path, inputs: Sequence[Spec], preprocessing: Preprocessing | None, purpose: str
) -> Iterator[Item]:
    if not path.exists():
        raise CalibrationError(f"The {purpose} data '{path}' does not exist.")
    files = visible_files(path) if path.is_dir() else [path]
    images = [file for file in files if is_image(file)]
    stored = [file for file in files if file.suffix.lower() in arrays.SUFFIXES]
    if not images and not stored:
        found = (
            "holds no images and no"
            if path.is_dir()
            else "is not a saved calibration, an image or one of NumPy's"
        )
        raise CalibrationError(f"'{path}' {found} .npy or .npz files.")
    sources.note(*images, *stored)
    # The rarer kind is stray: labels beside images, or a preview beside arrays.
    if len(images) > len(stored):
        yield from ((f"'{file}'", sample) for file, sample in read_images(images, inputs, preprocessing))
        return
    if preprocessing is not None and purpose == "calibration":  # other data may be arrays beside its images
        raise CalibrationError(f"Resize, crop, mean and std apply to images, and '{path}' holds arrays.")
    for file in stored:
        with arrays.open_arrays(file) as opened:
            yield f"'{file}'", _matched(opened, inputs)


def _matched(stored: arrays.Stored, inputs: Sequence[Spec]) -> object:
    """A file's arrays as an item. Those with no name go to the inputs that no name claims."""
    in_order, by_name = stored
    if not by_name or len(in_order) + len(by_name) == len(inputs) == 1:
        return *in_order, *by_name.values()
    unclaimed = (spec.name for spec in inputs if spec.name not in by_name)
    return dict(zip(unclaimed, in_order, strict=False)) | by_name


def visible_files(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link to a folder that the walk is already in would repeat every file.
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        folders[:] = [n for n in folders if not n.startswith(".") and Path(parent, n).resolve() not in above]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _uncollated(item: object) -> Sequence[object]:
    """The samples of a batch that was left as a list of dicts or tuples. Any other item stays whole."""
    match item:
        case list([Mapping() as first, *others]):
            alike = all(isinstance(other, Mapping) and other.keys() == first.keys() for other in others)
        case list([tuple() as first, *others]) if len(others) > 1:  # two may be the inputs and the labels
            alike = all(isinstance(other, tuple) and len(other) == len(first) for other in others)
        case _:
            return [item]
    return item if alike else [item]


def _checked(place: str, item: object, inputs: Sequence[Spec]) -> Iterator[Batch]:
    # Any number of samples will do where the model fixes the batch: they are regrouped afterwards.
    regroups = fixed_batch(inputs) is not None
    specs = [Spec(s.name, ("batch", *s.shape[1:]), s.dtype) if regroups and s.shape else s for s in inputs]
    try:
        for piece in _pieces(named(_without_labels(item, inputs), specs), specs):
            batch = host_inputs(piece, specs)
            _require_finite(batch)
            if count_samples(batch):
                yield {name: array.copy() for name, array in batch.items()}  # a loader may reuse its buffers
    except InputError as error:
        raise CalibrationError(f"In {place}: {error}") from None


def _without_labels(item: object, inputs: Sequence[Spec]) -> object:
    """The part of an item that the model reads. Loaders put labels, and whatever else, after the inputs."""
    if isinstance(item, Mapping):
        complete = all(spec.name in item for spec in inputs)
        return {spec.name: item[spec.name] for spec in inputs} if complete else dict(item)
    if not (isinstance(item, list | tuple) and item):
        return item
    if len(inputs) == 1 and _is_nested_numbers(item):
        with suppress(ValueError):  # it is ragged if labels follow
            return np.asarray(item)
    if isinstance(item[0], Mapping | list | tuple):
        return _without_labels(item[0], inputs)
    if len(inputs) == 1 and len(item) > 2 and len({np.shape(part) for part in item}) == 1:
        return np.stack(item)  # a list of samples
    return tuple(item[: len(inputs)])


def _is_nested_numbers(item: object) -> bool:
    """Whether it starts as what `tolist` gives."""
    return (
        isinstance(item, list)
        and bool(item)
        and (isinstance(item[0], int | float) or _is_nested_numbers(item[0]))
    )


def _pieces(given: Mapping[str, Any], inputs: Sequence[Spec]) -> Iterator[Mapping[str, Any]]:
    """Batches from a single sample, from a batch of any size, or from a stack of batches."""
    given = {name: value if hasattr(value, "shape") else _numpy(value) for name, value in given.items()}
    extra_axes = {len(given[spec.name].shape) - len(spec.shape) for spec in inputs if spec.shape is not None}
    if extra_axes == {-1}:
        yield {name: _numpy(value)[None] for name, value in given.items()}
    elif extra_axes == {1}:
        for one in split(given, 1):
            yield {name: _numpy(value)[0] for name, value in one.items()}
    else:
        values = sum(math.prod(value.shape[1:]) for value in given.values())
        size = max(_PIECE_SAMPLES, _PIECE_VALUES // max(values, 1))
        for piece in split(given, size) if has_free_batch(inputs) else [given]:
            yield {name: _numpy(value) for name, value in piece.items()}


def _numpy(value: Any) -> NDArray[Any]:
    return host_view(value, "A sample")


def _require_finite(batch: Batch) -> None:
    for name, array in batch.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            found = "NaN" if np.isnan(array).any() else "an infinity"
            raise InputError(
                f"Input '{name}' holds {found}. Scales need finite values; mend or drop the sample."
            )


def _regrouped(source: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Batches of exactly `size` samples. Repeats fill a short last one: unlike zeros, they are real data."""
    pending: list[Batch] = []
    for sample in (sample for batch in source for sample in split(batch, 1)):
        if pending and any(sample[name].shape != pending[0][name].shape for name in sample):
            yield _filled(pending, size)
            pending = []
        pending.append(sample)
        if len(pending) == size:
            yield _filled(pending, size)
            pending = []
    if pending:
        yield _filled(pending, size)


def _filled(samples: list[Batch], size: int) -> Batch:
    return {
        name: np.concatenate([samples[i % len(samples)][name] for i in range(size)]) for name in samples[0]
    }
