"""Choosing the frontend for a model. Each is imported only when it is needed."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

Outputs = Sequence[str] | None


def read(model: Any, outputs: Outputs = None) -> ir.Model:
    """The model as ONNX. Given `outputs`, a frontend may leave out what those tensors do not need."""
    reader = next((reader for takes, reader in _FRONTENDS if takes(model)), _onnx)
    return reader(model, outputs)


def _path_ending(*suffixes: str) -> Callable[[Any], bool]:
    return lambda model: isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in suffixes


def _onnx(model: Any, outputs: Outputs) -> ir.Model:
    from tensorgraft.frontends.onnx import read

    return read(model)


def _mxnet(model: Any, outputs: Outputs) -> ir.Model:
    from tensorgraft.frontends.mxnet.checkpoint import read

    return read(Path(model), outputs)


# The first row that takes the model reads it. Whatever none takes is ONNX.
_FRONTENDS = ((_path_ending(".json", ".params"), _mxnet),)
