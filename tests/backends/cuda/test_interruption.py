import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import onnx
import pytest

from tests import models

pytest.importorskip("triton")


def started_under(folder):
    """The processes whose temporary files go into a folder within this one: workers, and their children."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (f"TMPDIR={folder}/".encode() in path.read_bytes())
    return found


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_worker_and_the_old_engine(tmp_path, how):
    onnx.save(models.resnet(), tmp_path / "model.onnx")
    (tmp_path / "model.tge").write_bytes(b"old")
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "tensorgraft", "build", "model.onnx", "--target", "sm_90", "-o", "model.tge"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch), "TENSORGRAFT_CACHE": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a shell's background job ignores it
    ) as build:
        wait_for(lambda: any(scratch.glob("tensorgraft-*/*")) or build.poll() is not None)
        assert started_under(scratch)
        build.send_signal(how)
        assert build.wait() in (130, -signal.SIGKILL)
        wait_for(lambda: not started_under(scratch))
        assert b"Traceback" not in build.stderr.read()
    assert (tmp_path / "model.tge").read_bytes() == b"old"
    assert how == signal.SIGKILL or not any(scratch.glob("tensorgraft-*"))
