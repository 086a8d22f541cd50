"""Checking what a caller passes against what the model takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import InputError
from tensorgraft.runtime import foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.variant import UNNAMED, Spec, SpecWithConditions

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]


def named(batch: Any, specs: Sequence[Spec], kind: str = "input") -> dict[str, Any]:
    """An array, a tuple or a dict of them, by name and in the model's order."""
    names = [spec.name for spec in specs]
    if isinstance(batch, Mapping):
        problems = [f"The model has no {kind} {name!r}" for name in batch if name not in names]
        problems += [f"No array was given for {kind} {name!r}" for name in names if name not in batch]
        if problems:
            raise InputError(f"{problems[0]}. The model's {kind}s are: {_listed(names)}.")
        return {name: batch[name] for name in names}
    arrays = batch if isinstance(batch, tuple | list) else (batch,)
    if len(arrays) != len(names):
        _require_unpacked(next(iter(arrays), None))
        raise InputError(
            f"Got {len(arrays)} {kind} array{'s' * (len(arrays) != 1)}; "
            f"the model has {len(names)}: {_listed(names)}."
        )
    return dict(zip(names, arrays, strict=True))


def arguments(arrays: tuple[Any, ...], by_name: Mapping[str, Any], specs: Sequence[Spec]) -> tuple[Any, ...]:
    """A call's arrays in the model's order, when those after the first few are given by name."""
    return (*arrays, *named(by_name, specs[len(arrays) :], "further input" if arrays else "input").values())


def host_inputs(batch: Any, specs: Sequence[Spec]) -> dict[str, NDArray[Any]]:
    """A batch in any library's arrays, checked, as NumPy arrays of the model's types."""
    arrays = named(batch, specs)
    values = {spec.name: host_input(arrays[spec.name], spec) for spec in specs}
    check_shapes(shapes_of(values), specs)
    return values


def host_input(array: Any, spec: Spec) -> Any:
    """An array of the input's type. Floats convert to floats and integers to integers, if the values fit."""
    if spec.dtype == "object" and spec.shape is None:
        return array  # a sequence, a map or an optional, which ONNX Runtime checks
    _require_unpacked(array)
    found = foreign.host_view(array, f"Input '{spec.name}'")
    dtype = np.dtype(spec.dtype)
    if found.dtype == dtype:
        return found
    if found.dtype.kind == "O":
        raise InputError(f"Input '{spec.name}' is a {type(array).__name__} that is not an array of numbers.")
    if _family(found.dtype) != _family(dtype):
        raise _wrong_type(found.dtype, spec)
    with np.errstate(over="ignore"):
        converted = found.astype(dtype)
    if _family(dtype) == "f":
        fits = np.array_equal(np.isfinite(converted), np.isfinite(found))
    else:
        fits = np.array_equal(converted, found)
    if not fits:
        raise InputError(
            f"Input '{spec.name}' has {found.dtype.name} values that do not fit the model's {spec.dtype}."
        )
    return converted


def check_type(array: DeviceArray, spec: Spec) -> None:
    if array.dtype != spec.dtype:
        raise _wrong_type(array.dtype, spec)


def as_shape(sizes: Any) -> Shape:
    if not isinstance(sizes, Sequence) or not all(isinstance(n, int | np.integer) and n >= 0 for n in sizes):
        raise InputError(f"{sizes!r} is not a shape. Give a tuple of whole numbers, each zero or more.")
    return tuple(map(int, sizes))


def shapes_of(values: Mapping[str, Any]) -> dict[str, Shape]:
    return {name: getattr(value, "shape", ()) for name, value in values.items()}


def check_shapes(shapes: Mapping[str, Shape], specs: Sequence[Spec]) -> None:
    """Ranks and fixed dimensions must match, and first dimensions of one name must be equal.

    Files often give unrelated later dimensions one name, so those are not compared.
    """
    batches: dict[str, tuple[str, int]] = {}
    for spec in specs:
        shape = shapes[spec.name]
        if spec.shape is None:
            continue
        if not matches(shape, spec.shape):
            expected, hint = str(spec.shape).replace("'", ""), _hint(shape, spec.shape)
            raise InputError(f"Input '{spec.name}' has shape {shape}; the model expects {expected}.{hint}")
        if shape and isinstance(spec.shape[0], str) and spec.shape[0] != UNNAMED:
            other, size = batches.setdefault(spec.shape[0], (spec.name, shape[0]))
            if size != shape[0]:
                raise InputError(
                    f"Input '{spec.name}' has a batch of {shape[0]} and input '{other}' a batch of {size}; "
                    "the model expects them to be equal."
                )
        if isinstance(spec, SpecWithConditions):
            require_conditions(shapes, spec.parsed)


def require_conditions(shapes: Mapping[str, Shape], conditions: Conditions) -> None:
    if broken := conditions.broken_by(shapes):
        raise InputError(
            f"For the shapes {dict(shapes)}, the module that this engine was compiled from fails, or "
            f"computes something else. The engine needs {broken:.200}. If the module takes these shapes, "
            "compile it again with them as the example and as `shapes`."
        )


def matches(shape: Shape, expected: tuple[int | str, ...]) -> bool:
    return len(shape) == len(expected) and all(
        isinstance(dim, str) or dim == size for size, dim in zip(shape, expected, strict=True)
    )


def _require_unpacked(array: object) -> None:
    if isinstance(array, Mapping):
        raise InputError(
            f"Got a {type(array).__name__} in the place of an array. "
            "For inputs by name, call engine(**inputs) or engine.run(inputs)."
        )


def _hint(shape: Shape, expected: tuple[int | str, ...]) -> str:
    if matches((1, *shape), expected):
        return "\nThe batch axis looks to be missing: add it with x[None]."
    if len(shape) > 2:
        last = len(shape) - 1
        for where, order in (("last", (0, last, *range(1, last))), ("first", (0, *range(2, last + 1), 1))):
            if matches(tuple(shape[axis] for axis in order), expected):
                return f"\nThe channels look to be {where}: transpose with {order}."
    return ""


def _family(dtype: np.dtype[Any]) -> str:
    if dtype == ml_dtypes.bfloat16:
        return "f"
    return {"u": "i", "U": "O", "T": "O"}.get(dtype.kind, dtype.kind)


def _wrong_type(found: np.dtype[Any], spec: Spec) -> InputError:
    return InputError(
        f"Input '{spec.name}' has type {found.name}; the model expects {spec.dtype}. Convert it first."
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
