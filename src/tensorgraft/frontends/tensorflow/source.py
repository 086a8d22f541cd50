"""Recognising a TensorFlow model without importing TensorFlow."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_PACKAGES = ("keras", "tensorflow", "tf_keras")
_ONNX_START = b"\x08"  # its IR version; a GraphDef starts with a node


@dataclass(frozen=True)
class SavedModel:
    """One signature of a SavedModel. The defaults are the only one there is, or else the serving one."""

    path: str | os.PathLike[str]
    tags: str | Collection[str] | None = None
    signature: str | None = None


def is_tensorflow(model: object) -> bool:
    if not isinstance(model, str | os.PathLike):
        packages = (base.__module__.partition(".")[0] for base in type(model).__mro__)
        return isinstance(model, SavedModel) or any(package in _PACKAGES for package in packages)
    path = Path(model)
    try:
        if is_saved_model(path) or path.suffix.lower() in KERAS_SUFFIXES:
            return True
        if path.suffix.lower() != ".pb":
            return False
        with path.open("rb") as file:
            return file.read(1) != _ONNX_START
    except OSError:  # the ONNX frontend says what is wrong with the path
        return False


def is_saved_model(path: Path) -> bool:
    return path.name in SAVED_MODEL_FILES or any((path / name).is_file() for name in SAVED_MODEL_FILES)
