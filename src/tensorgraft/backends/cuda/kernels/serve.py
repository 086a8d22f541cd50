"""The worker process, which compiles the kernels that `Job.description` describes."""

import base64
import io
import json
import os
import shutil
import tempfile
from contextlib import redirect_stdout
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tensorgraft.backends.cuda.kernels import async_wgmma, numbers, triton_internals
from tensorgraft.backends.cuda.kernels.descriptions import Path, parse, rebuild
from tensorgraft.backends.cuda.kernels.interpreting import interpret
from tensorgraft.backends.cuda.worker import serve, unwritable

_SCRATCH_BYTES = 16 << 20  # more than the intermediate files of any kernel


def compile_kernel(description: str, target: str) -> dict[str, Any]:
    capability = numbers.Compiling.capability = int(target.removeprefix("sm_"))
    kernel, arguments = parse(description, dependent_launch=capability >= 90)
    constants: dict[Path, Any] = {}
    hints: dict[Path, Any] = {}

    def passed(path: Path, kind: str) -> str:
        if kind.startswith("*"):
            hints[path] = [["tt.divisibility", 16]]
        return kind

    def fixed(path: Path, value: Any) -> str:
        constants[path] = value
        return "constexpr"

    signature = dict(zip(kernel.arg_names, rebuild(arguments, (), passed, fixed), strict=True))
    tactic = arguments[-2]["fields"]
    options = {"num_warps": tactic["warps"], "num_stages": tactic["stages"], "enable_fp_fusion": False}
    options["maxnreg"] = json.loads(description)["registers"]
    options["sanitize_overflow"] = False  # its checks are built, and then dropped unless Triton debugs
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


if __name__ == "__main__":
    serve({"compile": compile_kernel, "interpret": interpret})
