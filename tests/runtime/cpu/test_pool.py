import ctypes
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tensorgraft.runtime.cpu import isa
from tests.runtime.cpu.jobs import PATIENCE, apart, on_each_thread, run, until

pytestmark = pytest.mark.skipif(not isa.supported(), reason="no code is generated for this processor")
LIBC = ctypes.CDLL(None)


@pytest.mark.parametrize(
    ("threads", "parts"), [(1, (3, 2)), (2, (1, 1)), (3, (5, 2)), (7, (2, 2)), (7, (11, 5))]
)
def test_each_cell_is_computed_once_and_after_the_whole_step_before(threads, parts):
    counts, early, owners = np.zeros((6, 11, 5), int), [], set()

    def kernel(step, rows, columns, scratch):
        early.append(not counts[:step].all())
        owners.add((scratch, threading.get_native_id()))
        time.sleep(0.0002)
        counts[step, rows, columns] += 1

    run([partial(kernel, step) for step in range(6)], threads, (11, 5), parts)
    assert (counts == 1).all()
    assert not any(early)
    assert len(dict(owners)) == len(owners) <= threads  # no two threads had the same scratch


def test_idle_workers_sleep_and_wake_for_the_next_job():
    workers = set(on_each_thread(threading.get_ident, 4)) - {threading.get_ident()}
    clocks = list(map(time.pthread_getcpuclockid, workers))

    def asleep():
        before = list(map(time.clock_gettime_ns, clocks))
        time.sleep(0.1)
        return before == list(map(time.clock_gettime_ns, clocks))

    until(asleep)
    assert len(workers) == 3
    assert set(on_each_thread(threading.get_ident, 4)) > workers


@pytest.mark.parametrize("threads", [1, 3])
def test_no_more_callers_run_at_once_than_there_are_threads(threads):
    inside, go = [], threading.Event()

    def kernel(*_):
        inside.append(threading.get_ident())
        go.wait(PATIENCE)

    with ThreadPoolExecutor(threads + 3) as callers:
        for _ in range(threads + 3):
            callers.submit(run, [kernel], threads)
        until(lambda: len(inside) >= threads)
        time.sleep(0.05)
        admitted = len(inside)
        go.set()
    assert (admitted, len(inside)) == (threads, threads + 3)


def test_a_worker_stands_back_for_each_other_caller():
    entered, go, helpers = threading.Event(), threading.Event(), set()
    other = threading.Thread(target=run, args=([lambda *_: (entered.set(), go.wait(PATIENCE))], 1))
    other.start()
    entered.wait()
    run([lambda *_: (helpers.add(threading.get_ident()), time.sleep(0.002))], 3, (24, 1), (24, 1))
    go.set()
    other.join()
    assert 1 <= len(helpers) <= 2


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=lambda: (signal.alarm(PATIENCE), work()))
    child.start()
    child.join()
    assert child.exitcode == 0


def python_runs_during_a_call():
    """The kernel is `sem_wait`, which only Python can release."""
    semaphore, value = ctypes.create_string_buffer(64), ctypes.c_int(1)
    LIBC.sem_init(semaphore, 0, 1)
    caller = threading.Thread(
        target=run, args=([LIBC.sem_wait] * 2, 1), kwargs={"argument": ctypes.addressof(semaphore)}
    )
    caller.start()
    until(lambda: LIBC.sem_getvalue(semaphore, ctypes.byref(value)) or not value.value)
    assert caller.is_alive()
    LIBC.sem_post(semaphore)
    caller.join()


def a_child_forked_during_a_call_has_its_own_workers_within_its_affinity():
    def child():
        os.sched_setaffinity(0, mask := {min(os.sched_getaffinity(0))})
        assert on_each_thread(lambda: os.sched_getaffinity(0), 3) == [mask] * 3
        assert on_each_thread(os.getpid, 1) == [os.getpid()]

    inside, go = [], threading.Event()
    caller = threading.Thread(target=on_each_thread, args=(lambda: (inside.append(1), go.wait()), 3))
    caller.start()
    until(lambda: len(inside) == 3)
    try:
        in_child(child)
    finally:
        go.set()
        caller.join()
    assert len(set(on_each_thread(threading.get_ident, 3))) == 3


def interrupts_at_any_moment_leave_the_pool_usable():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in np.random.default_rng(0).uniform(1e-5, 3e-4, 400):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                run([LIBC.getpid], 2, (2, 1), (2, 1))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(PATIENCE)
    for threads in (1, 2):
        assert len(set(on_each_thread(threading.get_ident, threads))) == threads


def test_the_pool_releases_the_gil_and_survives_forks_and_interrupts():
    apart(
        python_runs_during_a_call,
        a_child_forked_during_a_call_has_its_own_workers_within_its_affinity,
        interrupts_at_any_moment_leave_the_pool_usable,
    )
