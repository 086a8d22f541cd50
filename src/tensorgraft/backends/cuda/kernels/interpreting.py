"""Running described kernels in Triton's interpreter."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import triton.language as tl

from tensorgraft.backends.cuda.kernels import triton_internals
from tensorgraft.backends.cuda.kernels.descriptions import Path, parse, rebuild
from tensorgraft.backends.cuda.worker import UnsupportedTritonError


def interpret(file: str, launches: list[tuple[str, int, list[int]]]) -> None:
    """Run kernels on the memory in a file. A launch is a description, a block count and arguments."""
    _keep_masks_boolean()
    _skip_idle_work()
    memory = np.memmap(file, mode="r+")
    for description, blocks, values in launches:
        kernel, arguments = parse(description, dependent_launch=False)
        passed = functools.partial(_scalar, memory.ctypes.data, iter(values).__next__)
        with np.errstate(all="ignore"):
            kernel[(blocks,)](*map(_opaque, rebuild(arguments, (), passed, lambda _, value: value)))


@functools.cache
def _keep_masks_boolean() -> None:
    """The interpreter splats a comparison of scalars in their type, which Triton 3.9 refuses as a mask."""
    builder = triton_internals.InterpreterBuilder
    splat = builder.create_splat

    def create_splat(self: Any, shape: Any, scalar: Any) -> Any:
        handle = splat(self, shape, scalar)
        return (
            triton_internals.TensorHandle(handle.data != 0, tl.int1) if scalar.data.dtype == bool else handle
        )

    builder.create_splat = create_splat


@functools.cache
def _skip_idle_work() -> None:
    """Over half of the interpreter's time changes no result.

    It patches `triton.language` at each call of a device function, and tests integer arithmetic for overflow
    although only a debug build reports that. This process only interprets, so the patches can stay.
    """
    with suppress(UnsupportedTritonError):
        builder, patch = triton_internals.interpreter_builder, triton_internals.patch_lang
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
        patched, lasting = set(), types.SimpleNamespace(restore=lambda: None)

        def patch_once(function: Callable[..., Any]) -> Any:
            if function.__module__ not in patched:
                patched.add(function.__module__)
                patch(function)
            return lasting

        setattr(sys.modules[patch.__module__], patch.__name__, patch_once)


def _scalar(base: int, take: Callable[[], int], path: Path, kind: str) -> Any:
    if kind.startswith("*"):
        data = np.array([base + take()], np.uint64)
    else:
        data = np.array(take(), np.uint32).view(np.float32 if kind == "fp32" else np.int32)
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(triton_internals.TensorHandle(data, dtype), dtype)


def _opaque(argument: Any) -> Any:
    # The interpreter would turn the constants inside a tuple into tensors.
    if hasattr(argument, "_asdict"):
        return types.SimpleNamespace(**argument._asdict())
    return list(map(_opaque, argument)) if isinstance(argument, tuple) else argument
