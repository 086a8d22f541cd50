"""The frameworks that keep running what we cannot compile of their models.

Their packages build on the compiler, and need an extra, so each is loaded by name when its model comes.
"""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.request import Request
from tensorgraft.engine.engine import Engine
from tensorgraft.errors import ModelError
from tensorgraft.frontends.tensorflow.source import is_tensorflow

Compiler = Callable[[Any, Request, Placement], Engine]


def _is_pytorch(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() == ".pt2"
    return any(base.__module__.partition(".")[0] == "torch" for base in type(model).__mro__)


# Which models it takes, the module whose `compile` is its Compiler, and the extra that it needs.
_FRAMEWORKS = (
    (_is_pytorch, "tensorgraft.pytorch.compile", "torch"),
    (is_tensorflow, "tensorgraft.tensorflow.compile", "tensorflow"),
)


def hosting(model: object) -> Compiler | None:
    """The compiler of the framework that the model belongs to, if it belongs to one."""
    for takes, module, extra in _FRAMEWORKS:
        if takes(model):
            try:
                compiler: Compiler = importlib.import_module(module).compile
            except ModuleNotFoundError as error:
                raise ModelError(
                    f"This model needs '{error.name}'. Install tensorgraft with its '{extra}' extra."
                ) from error
            return compiler
    return None
