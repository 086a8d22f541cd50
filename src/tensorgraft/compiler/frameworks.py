"""The frameworks whose models are compiled in part, with the rest left to run in the framework.

Their packages build on the compiler, and need an extra, so each is loaded by name when its model comes.
"""

import importlib
import os
from pathlib import Path
from types import ModuleType

from tensorgraft.errors import ModelError
from tensorgraft.frontends.tensorflow.source import is_tensorflow


def is_pytorch(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() == ".pt2"
    return any(base.__module__.partition(".")[0] == "torch" for base in type(model).__mro__)


# Which models it takes, the module with its `compile(model, request, placement)`, and the extra it needs.
_FRAMEWORKS = (
    (is_pytorch, "tensorgraft.integrations.pytorch.compile", "torch"),
    (is_tensorflow, "tensorgraft.integrations.tensorflow.compile", "tensorflow"),
)


def hosting(model: object) -> ModuleType | None:
    """The module that compiles the model, if the model belongs to a framework."""
    for takes, module, extra in _FRAMEWORKS:
        if takes(model):
            try:
                return importlib.import_module(module)
            except ModuleNotFoundError as error:
                raise ModelError(
                    f"This model needs '{error.name}'. Install tensorgraft with its '{extra}' extra."
                ) from error
    return None
