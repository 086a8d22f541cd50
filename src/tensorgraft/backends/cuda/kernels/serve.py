"""The worker's side: compile or interpret the kernels that `Job.description` describes."""

import base64
import collections
import dataclasses
import functools
import hashlib
import importlib
import io
import json
import linecache
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import libdevice

from tensorgraft.backends.cuda.arguments import Number, Packed, Run, describe
from tensorgraft.backends.cuda.kernels import (
    async_wgmma,
    division,
    flags,
    numbers,
    packing,
    reductions,
    triton_internals,
)
from tensorgraft.backends.cuda.worker import UnsupportedTritonError, serve, unwritable

Path = tuple[int, ...]

_SCRATCH_BYTES = 16 << 20  # more than the intermediate files of any kernel


def compile_kernel(description: str, target: str) -> dict[str, Any]:
    capability = numbers.Compiling.capability = int(target.removeprefix("sm_"))
    kernel, arguments = _parse(description, dependent_launch=capability >= 90)
    constants: dict[Path, Any] = {}
    hints: dict[Path, Any] = {}

    def passed(path: Path, kind: str) -> str:
        if kind.startswith("*"):
            hints[path] = [["tt.divisibility", 16]]
        return kind

    def fixed(path: Path, value: Any) -> str:
        constants[path] = value
        return "constexpr"

    signature = dict(zip(kernel.arg_names, _rebuild(arguments, (), passed, fixed), strict=True))
    tactic = arguments[-2]["fields"]
    options = {"num_warps": tactic["warps"], "num_stages": tactic["stages"], "enable_fp_fusion": False}
    options["maxnreg"] = json.loads(description)["registers"]
    triton.knobs.runtime.add_stages_inspection_hook = async_wgmma.add_to_stages
    source = (triton_internals.GluonASTSource if kernel.is_gluon() else ASTSource)(
        kernel, signature, constants, hints
    )
    try:
        # When ptxas fails, Triton prints all of the PTX.
        with redirect_stdout(io.StringIO()), triton.knobs.nvidia.scope():
            if capability < 100 and "TRITON_PTXAS_BLACKWELL_PATH" not in os.environ:
                # Triton 3.9 would assemble sm_90 with CUDA 13, which needs driver 580. Its other ptxas is 12.
                triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
            done = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    except Exception:
        _require_room()
        raise
    shutil.rmtree(triton.knobs.cache.dir, ignore_errors=True)  # a megabyte for each kernel, never read again
    return {
        "entry": done.metadata.name,
        "code": base64.b64encode(done.asm["cubin"]).decode(),
        "threads": 32 * done.metadata.num_warps,
        "shared_bytes": done.metadata.shared,
        "tensor_memory_columns": done.metadata.tmem_size or 0,
    }


def _require_room() -> None:
    """Raise if a failed write may be why a compilation failed. Triton and ptxas report one in many ways."""
    scratch = os.environ["TMPDIR"]
    try:
        with tempfile.TemporaryFile(dir=scratch) as file:
            file.write(bytes(_SCRATCH_BYTES))
    except OSError as error:
        raise unwritable(error, f"'{os.path.dirname(scratch)}'") from error  # noqa: PTH120


def interpret(file: str, launches: list[tuple[str, int, list[int]]]) -> None:
    """Run kernels on the memory in a file. A launch is a description, a block count and arguments."""
    _keep_masks_boolean()
    _skip_idle_work()
    memory = np.memmap(file, mode="r+")
    for description, blocks, values in launches:
        kernel, arguments = _parse(description, dependent_launch=False)
        passed = functools.partial(_scalar, memory.ctypes.data, iter(values).__next__)
        with np.errstate(all="ignore"):
            kernel[(blocks,)](*map(_opaque, _rebuild(arguments, (), passed, lambda _, value: value)))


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


class _NumpyDevice:
    """CUDA's maths library, which the interpreter lacks. NumPy has the same names."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            data = getattr(np, name)(*(operand.handle.data for operand in operands))
            return tl.tensor(
                triton_internals.TensorHandle(np.asarray(data), operands[0].dtype), operands[0].type
            )

        return call


def _opaque(argument: Any) -> Any:
    # The interpreter would turn the constants inside a tuple into tensors.
    if hasattr(argument, "_asdict"):
        return types.SimpleNamespace(**argument._asdict())
    return list(map(_opaque, argument)) if isinstance(argument, tuple) else argument


def _parse(description: str, dependent_launch: bool) -> tuple[Any, list[Any]]:
    parsed = json.loads(description)
    module, name = parsed["kernel"].split(".")
    kernel = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    if list(parsed["arguments"]) != kernel.arg_names[:-3]:
        raise TypeError(f"{name} takes {kernel.arg_names[:-3]}; its job gives {list(parsed['arguments'])}")
    run = Run(dependent_launch, Packed(np.empty(0, np.uint8)), *[Number(0)] * 4)
    return kernel, [*parsed["arguments"].values(), parsed["rows"], parsed["tactic"], describe(run)]


def _rebuild(
    node: Any, path: Path, passed: Callable[[Path, str], Any], fixed: Callable[[Path, Any], Any]
) -> Any:
    """The tuples that `arguments.describe` took apart, with each leaf mapped."""
    match node:
        case list():
            return tuple(_rebuild(item, (*path, i), passed, fixed) for i, item in enumerate(node))
        case {"fields": fields}:
            return _record(*fields)(*_rebuild(list(fields.values()), path, passed, fixed))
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


if __name__ == "__main__":
    serve({"compile": compile_kernel, "interpret": interpret})
