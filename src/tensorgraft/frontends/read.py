"""Choosing the frontend for a model. Each is imported only when it is needed."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tensorgraft.frontends.bounds import require_inputs
from tensorgraft.frontends.tensorflow.source import is_tensorflow

Names = Sequence[str] | None


def read(model: Any, outputs: Names = None, inputs: Names = None) -> ir.Model:
    """The model as ONNX. A frontend may leave out what is not between the tensors `inputs` and `outputs`."""
    if isinstance(model, ir.Model):
        return model
    reader = next((reader for takes, reader in _FRONTENDS if takes(model)), _onnx)
    loaded = reader(model, outputs, inputs)
    require_inputs(loaded)
    return loaded


def _path_ending(*suffixes: str) -> Callable[[Any], bool]:
    return lambda model: isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in suffixes


def _onnx(model: Any, outputs: Names, inputs: Names) -> ir.Model:
    from tensorgraft.frontends.onnx import read

    return read(model)


def _mxnet(model: Any, outputs: Names, inputs: Names) -> ir.Model:
    from tensorgraft.frontends.mxnet.checkpoint import read

    return read(Path(model), outputs)


def _tensorflow(model: Any, outputs: Names, inputs: Names) -> ir.Model:
    from tensorgraft.frontends.tensorflow.read import read

    return read(model, inputs, outputs)


# The first row that takes the model reads it. Whatever none takes is ONNX.
_FRONTENDS = ((_path_ending(".json", ".params"), _mxnet), (is_tensorflow, _tensorflow))
