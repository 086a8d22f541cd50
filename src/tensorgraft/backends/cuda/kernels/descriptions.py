"""The worker's side of `Job.description`: from its JSON to a kernel and its arguments."""

import collections
import functools
import hashlib
import importlib
import json
import linecache
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from tensorgraft.backends.cuda.arguments import Number, Packed, Run, describe
from tensorgraft.backends.cuda.kernels import division, flags, numbers, packing, reductions, triton_internals

Path = tuple[int, ...]


def parse(description: str, dependent_launch: bool) -> tuple[Any, list[Any]]:
    parsed = json.loads(description)
    module, name = parsed["kernel"].split(".")
    kernel = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    if list(parsed["arguments"]) != kernel.arg_names[:-3]:
        raise TypeError(f"{name} takes {kernel.arg_names[:-3]}; its job gives {list(parsed['arguments'])}")
    run = Run(dependent_launch, Packed(np.empty(0, np.uint8)), *[Number(0)] * 4)
    return kernel, [*parsed["arguments"].values(), parsed["rows"], parsed["tactic"], describe(run)]


def rebuild(
    node: Any, path: Path, passed: Callable[[Path, str], Any], fixed: Callable[[Path, Any], Any]
) -> Any:
    """The tuples that `arguments.describe` took apart, with each leaf mapped."""
    match node:
        case list():
            return tuple(rebuild(item, (*path, i), passed, fixed) for i, item in enumerate(node))
        case {"fields": fields}:
            return _record(*fields)(*rebuild(list(fields.values()), path, passed, fixed))
        case {"type": kind}:
            return passed(path, kind)
        case {"source": text}:
            return fixed(path, _function(text))
    return fixed(path, node)


@functools.cache
def _record(*fields: str) -> Any:
    return collections.namedtuple("Record", fields)


@functools.cache
def _function(text: str) -> Any:
    # Triton tells functions apart by name, and reads their source back through `linecache`.
    name = f"formula_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    text = text.replace("formula", name, 1)
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = (
        vars(numbers)
        | vars(flags)
        | vars(division)
        | vars(packing)
        | {"conclude": reductions.conclude}
        | {"libdevice": _NumpyDevice() if numbers.INTERPRETING else libdevice}
    )
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope[name])


class _NumpyDevice:
    """CUDA's maths library, which the interpreter lacks. NumPy has the same names."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            data = getattr(np, name)(*(operand.handle.data for operand in operands))
            return tl.tensor(
                triton_internals.TensorHandle(np.asarray(data), operands[0].dtype), operands[0].type
            )

        return call
