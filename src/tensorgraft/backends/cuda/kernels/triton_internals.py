"""Every name of Triton's that is private, or that differs between the releases that are supported.

Each is looked up when it is first used, so one that a release lacks fails only the kernels that need it.
"""

import functools
import importlib
from typing import Any

import triton

from tensorgraft.backends.cuda.worker import UnsupportedTritonError

_HOPPER = "triton.experimental.gluon.language.nvidia.hopper"
_GLUON = "triton.experimental.gluon.language"

# Where each has been, the newest first.
_PLACES = {
    "GluonASTSource": ["triton.experimental.gluon._runtime:GluonASTSource"],
    "InterpreterBuilder": ["triton.runtime.interpreter:InterpreterBuilder"],
    "TensorHandle": ["triton.runtime.interpreter:TensorHandle"],
    "interpreter_builder": ["triton.runtime.interpreter:interpreter_builder"],
    "patch_lang": ["triton.runtime.interpreter:_patch_lang"],
    "parse_ir": ["triton.compiler.compiler:parse"],
    "tma_load": [f"{_HOPPER}:tma.async_load", f"{_HOPPER}:tma.async_copy_global_to_shared"],
    "tma_store": [f"{_HOPPER}:tma.async_store", f"{_HOPPER}:tma.async_copy_shared_to_global"],
    "reinterpret": [
        f"{_GLUON}:shared_memory_descriptor.reinterpret",
        f"{_GLUON}:shared_memory_descriptor._reinterpret",
    ],
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    for place in _PLACES[name]:
        module, path = place.split(":")
        try:
            return functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            continue
    raise UnsupportedTritonError(
        f"Triton {triton.__version__} has no {_PLACES[name][0].replace(':', '.')}, which tensorgraft's "
        "kernels need. Install a release from 3.6 to 3.9."
    )
