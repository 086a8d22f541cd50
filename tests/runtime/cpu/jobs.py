"""Jobs for the thread pool whose kernels are Python functions, so that tests can watch and hold them."""

import ctypes
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from tensorgraft.runtime.cpu.pool import pool
from tensorgraft.runtime.cpu.scheduler import KERNEL_PARAMETERS

PATIENCE = 30  # seconds, after which a test fails instead of hanging
SCRATCH_PITCH = 4096
_Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * KERNEL_PARAMETERS)


def run(kernels, threads, grid=(1, 1), parts=(1, 1), argument=0):
    """A step for each kernel: a C function, or one of a part's row range, column range and scratch."""

    def native(kernel):
        if isinstance(kernel, ctypes._CFuncPtr):
            return kernel
        return _Kernel(lambda _, __, *place: kernel(slice(*place[:2]), slice(*place[2:4]), place[4]))

    kept, count = list(map(native, kernels)), len(kernels)
    steps = np.int64([[ctypes.cast(each, ctypes.c_void_p).value, argument, *grid, *parts] for each in kept])
    counters = np.full((threads + 1, count), -1, np.int64)
    job = np.int64([steps.ctypes.data, count, threads, counters.ctypes.data, count, 0, SCRATCH_PITCH])
    pool().run(job.ctypes.data, threads)


def on_each_thread(function, threads):
    """Its results, from a job whose parts each wait until all have started."""
    barrier, results = threading.Barrier(threads, timeout=PATIENCE), []
    run([lambda *_: (barrier.wait(), results.append(function()))], threads, (threads, 1), (threads, 1))
    assert len(results) == threads
    return results


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def apart(*cases):
    """Run functions of one test module in a process of their own."""
    path, root = Path(cases[0].__code__.co_filename), Path(__file__).parents[3]
    script = f"import runpy; cases = runpy.run_path({str(path)!r})\n"
    script += "".join(f"cases[{case.__name__!r}]()\n" for case in cases)
    # Python 3.12 warns of any fork beside threads.
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", script]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")
