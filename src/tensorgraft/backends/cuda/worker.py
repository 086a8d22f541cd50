"""A subprocess that runs Triton.

Triton holds the GIL while it compiles, and chooses between compiling and interpreting once per process, at
import. A worker exits when its standard input closes, so none outlives its parent.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

from tensorgraft.errors import DeviceError


class WorkerError(RuntimeError):
    """Triton failed on a kernel."""


class UnsupportedTritonError(DeviceError):
    """The installed release of Triton lacks something that a kernel needs."""


class Worker:
    def __init__(self, *, interpret: bool) -> None:
        self._scratch = TemporaryDirectory(prefix="tensorgraft-", ignore_cleanup_errors=True)
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TRITON_INTERPRET": str(int(interpret)),
            "TRITON_CACHE_DIR": self._scratch.name,
            "TMPDIR": self._scratch.name,
            "TRITON_DISABLE_LINE_INFO": "1",  # it would put this machine's paths into every engine
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.kernels.serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            text=True,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def call(self, action: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([action, arguments]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise WorkerError(f"Triton's process ended with status {self._process.wait()}.")
        reply = json.loads(line)
        if "missing" in reply:
            raise UnsupportedTritonError(
                f"{reply['missing']}, which tensorgraft's kernels need. Install Triton 3.6 to 3.9."
            )
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        # An interrupted request may still be buffered, with nobody left to read it.
        with self._scratch, suppress(BrokenPipeError), self._process:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)  # with the assembler, if it has started one
