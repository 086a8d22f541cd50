"""Each case runs in a process of its own: forking pytest would copy what other tests have left running."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from tensorgraft.errors import DeviceError
from tensorgraft.runtime import fork
from tensorgraft.runtime.device import CPU, resolve
from tensorgraft.transfer import TransferManager
from tests.runtime.engine import toy

X = toy.batch()


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=lambda: (signal.alarm(20), work()))
    child.start()
    child.join()
    assert child.exitcode == 0


def transfers_go_on():
    transfers = TransferManager("cpu")

    def round_trip():
        assert_array_equal(transfers.from_device(transfers.to_device_async(X).result()), X)

    round_trip()
    in_child(round_trip)


def builds_that_the_parent_queued_are_made_again():
    engine = toy.engine(CPU)
    engine.recipe.may_build.clear()
    for width in (7, 8, 9):
        engine(toy.batch(3, width))
    threading.Timer(0.1, engine.recipe.may_build.set).start()

    def use_all():
        for width in (7, 8, 9):
            engine.prepare({"x": (3, width)})
            assert_array_equal(engine.submit(toy.batch(3, width)).result(), 6 * toy.batch(3, width))
        engine.close()

    in_child(use_all)
    use_all()


def a_session_gets_new_threads_and_can_be_dropped():
    os.environ["OMP_NUM_THREADS"] = "3"
    engine = toy.engine(CPU)
    engine(X)

    def call():
        assert_array_equal(engine(X), 6 * X)
        assert len(list(Path("/proc/self/task").iterdir())) == 3
        engine.close()

    in_child(call)


def forks_amid_calls_and_builds_leave_a_working_engine():
    engine, stop = toy.engine(CPU, fallback=False, cache_size=1), threading.Event()

    def call():
        for width in (5, 6, 7):
            assert_array_equal(engine(toy.batch(9, width)), 6 * toy.batch(9, width))

    def serve():
        while not stop.is_set():
            call()

    (server := threading.Thread(target=serve, daemon=True)).start()
    for _ in range(8):
        in_child(call)
    stop.set()
    server.join()


def a_held_lock_is_released_and_a_postponing_section_is_finished():
    lock, entered, steps = fork.safe(threading.Lock()), threading.Event(), []

    def section():
        lock.acquire()
        with fork.postponed():
            entered.set()
            time.sleep(0.1)
            with fork.postponed():
                steps.append("finished")

    def check():
        assert steps == ["finished"]
        assert lock.acquire(blocking=False)

    threading.Thread(target=section).start()
    entered.wait()
    in_child(check)


def waiting_for_the_parents_future_is_an_error():
    go = threading.Event()
    future = TransferManager("cpu").to_device_async(X, done=lambda _: go.wait())

    def wait():
        with pytest.raises(DeviceError, match="before a fork"):
            future.result()

    in_child(wait)
    go.set()
    assert future.result().shape == X.shape


def a_gpu_engine_is_refused():
    engine = toy.engine(resolve("cuda"))
    engine(X)

    def call():
        with pytest.raises(DeviceError, match="'spawn'"):
            engine(X)
        engine.close()

    in_child(call)
    assert_array_equal(engine(X), 6 * X)


def a_gpu_engine_is_refused_on_the_standin():
    from tests.runtime.cuda.standin import StandIn

    standin = StandIn()
    standin.kernels["scale"] = 5, toy.scale
    standin.install(pytest.MonkeyPatch())
    a_gpu_engine_is_refused()


def run_apart(*cases):
    # Python 3.12 warns of any fork beside threads.
    script = "from tests.runtime.test_fork import *\n" + "".join(f"{case.__name__}()\n" for case in cases)
    root = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-Wignore::DeprecationWarning", "-c", script],
        cwd=root,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_a_forked_child_runs_cpu_engines_and_refuses_gpu_ones():
    pytest.importorskip("triton")
    run_apart(
        transfers_go_on,
        builds_that_the_parent_queued_are_made_again,
        a_held_lock_is_released_and_a_postponing_section_is_finished,
        waiting_for_the_parents_future_is_an_error,
        a_session_gets_new_threads_and_can_be_dropped,
        forks_amid_calls_and_builds_leave_a_working_engine,
        a_gpu_engine_is_refused_on_the_standin,
    )


@pytest.mark.gpu
def test_a_gpu_engine_in_a_forked_child_is_a_clear_error():
    run_apart(a_gpu_engine_is_refused)
