"""Input and output arrays in NumPy's files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorgraft.errors import FileError, InputError
from tensorgraft.files import replacing
from tensorgraft.quantize.data.arrays import StoredArray, open_arrays


def _split_argument(argument: str) -> tuple[str, Path]:
    """The name, if any, and the file of `[NAME=]FILE`."""
    name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
    return name, Path(path)


def read_inputs(arguments: Sequence[str]) -> dict[str, Any] | tuple[Any, ...]:
    """One batch, from `FILE` or `NAME=FILE` arguments. A .npz file names its arrays itself."""
    by_name: dict[str, Any] = {}
    in_order: list[Any] = []
    for name, path in map(_split_argument, arguments):
        if not path.is_file():
            raise FileError(f"The input file '{path}' does not exist. Give a .npy or .npz file.")
        with open_arrays(path) as (unnamed, named):
            if name:
                unnamed, named = [], {name: named.get(name) or _only([*unnamed, *named.values()], name, path)}
            if repeated := named.keys() & by_name.keys():
                raise InputError(f"Input '{min(repeated)}' is given twice. Leave one out.")
            in_order += map(np.asarray, unnamed)
            by_name |= {key: np.asarray(array) for key, array in named.items()}
    if by_name and in_order:
        raise InputError("Some inputs are named and some are not. Give each as NAME=FILE, or all in order.")
    return by_name or tuple(in_order)


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """A .npy file for a path that ends so, and otherwise a .npz file."""
    arrays = {name: storable(name, value) for name, value in outputs.items()}
    with replacing(path) as file:
        if path.suffix == ".npy":
            (array,) = arrays.values()
            np.save(file, array)
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez cannot take every name as a keyword
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _only(arrays: Sequence[StoredArray], name: str, path: Path) -> StoredArray:
    if len(arrays) != 1:
        raise InputError(
            f"'{path}' holds {len(arrays)} arrays, and none is named '{name}'. Give a file of one."
        )
    return arrays[0]


def storable(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise FileError(f"Output '{name}' is a {type(value).__name__}, which NumPy's files cannot hold.")
    if value.dtype.hasobject:
        return value.astype(str)
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value
