"""Subprocesses that work for this one, and the JSON lines that pass between them.

Triton runs in one because it holds the GIL while it compiles, and chooses between compiling and interpreting
once per process. Autotuning runs in one because a kernel that faults or hangs ruins its CUDA context. A
worker exits when its standard input closes, so none outlives its parent.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tensorgraft.errors import DeviceError, FileError, OutOfMemoryError


class WorkerError(RuntimeError):
    """A worker failed, died or stopped answering."""


class UnsupportedTritonError(DeviceError):
    """The installed release of Triton lacks something that a kernel needs."""


_PASSED_ON = {kind.__name__: kind for kind in (FileError, OutOfMemoryError, UnsupportedTritonError)}


def unwritable(error: OSError, folder: str) -> FileError:
    return FileError(
        f"Cannot write temporary files in {folder} while building kernels: {error.strerror}. "
        "Free some space there, or set TMPDIR to another folder."
    )


class Worker:
    def __init__(self, module: str = f"{__package__}.kernels.serve", *, interpret: bool = False) -> None:
        """`module` is the one that calls `serve`."""
        try:
            scratch = tempfile.mkdtemp(prefix="tensorgraft-")
        except OSError as error:
            raise unwritable(error, f"'{tempfile.tempdir}'" if tempfile.tempdir else "any folder") from error
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TRITON_INTERPRET": str(int(interpret)),
            "TRITON_CACHE_DIR": f"{scratch}/triton",
            "TMPDIR": scratch,
            "TRITON_DISABLE_LINE_INFO": "1",  # it would put this machine's paths into every engine
            "TRITON_STORE_BINARY_ONLY": "1",
            "MLIR_DISABLE_MULTITHREADING": "1",  # there is a worker for each core
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            text=True,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self.close = weakref.finalize(self, _stop, self._process, scratch, os.getpid())

    def call(self, action: str, *, timeout: float | None = None, **arguments: Any) -> Any:
        """The action's result. After a timeout the worker must be closed, since its reply may still come."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # its status is reported below
            print(json.dumps([action, arguments]), file=self._process.stdin, flush=True)
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        if not waiting.poll(None if timeout is None else 1000 * timeout):
            raise WorkerError(f"There was no answer within {timeout:g} s.")
        line = self._process.stdout.readline()
        if not line:
            raise WorkerError(f"The worker process ended with status {self._process.wait()}.")
        reply = json.loads(line)
        if "error" in reply:
            raise _PASSED_ON.get(reply["kind"], WorkerError)(reply["error"])
        return reply["value"]


def _stop(process: subprocess.Popen[str], scratch: str, owner: int) -> None:
    if os.getpid() != owner:  # a forked child leaves its parent's workers alone
        return
    # An interrupted request may still be buffered, with nobody left to read it.
    with suppress(BrokenPipeError), process:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with ptxas, if it has started one
    shutil.rmtree(scratch, ignore_errors=True)


def serve(actions: Mapping[str, Callable[..., Any]]) -> None:
    """The worker's side: answer calls until the parent closes the pipe."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # if the parent was killed, end quietly
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is not a reply
    for line in sys.stdin:
        action, arguments = json.loads(line)
        try:
            reply = {"value": actions[action](**arguments)}
        except (DeviceError, FileError) as error:
            reply = {"error": str(error), "kind": type(error).__name__}
        except Exception:
            reply = {"error": traceback.format_exc(), "kind": ""}
        print(json.dumps(reply), file=replies, flush=True)
