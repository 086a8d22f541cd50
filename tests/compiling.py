"""A pytest plugin that makes compiling kernels cheaper, since it takes most of the GPU tests' time.

Triton's workers live for the whole session. `--kernel-cache` keeps compiled kernels between sessions, and
`--compile-for` fills that cache on a machine with no GPU: see `make kernel-cache`.
"""

import os

import numpy as np
import pytest

from tensorgraft.backends.cuda import pool, short_list, timing


def pytest_addoption(parser):
    parser.addoption("--kernel-cache", metavar="FOLDER", help="use this cache, and not an empty one")
    parser.addoption("--compile-for", metavar="TARGET", help="compile the tests' kernels, and run none")


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """Keep the user's kernel and tactic cache out of the tests, and the tests out of it."""
    folder = request.config.getoption("--kernel-cache") or tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORGRAFT_CACHE", os.path.abspath(folder))  # noqa: PTH100
        yield


@pytest.fixture(scope="session", autouse=True)
def lasting_workers_and_short_lists():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(short_list, "MOST_EACH", 2)
        patch.setattr(pool, "IDLE_SECONDS", 3600)
        yield


def pytest_configure(config):
    """Under `--compile-for`, the GPU is a stand-in that launches nothing, and comparisons pass."""
    if not (target := config.getoption("--compile-for")):
        return
    if __debug__:
        raise pytest.UsageError("--compile-for needs python -O and --assert=plain, so that tests go on.")
    from tensorgraft.compiler.checking import accuracy
    from tensorgraft.runtime.cuda import direct, executor
    from tests.runtime.cuda.standin import Card, StandIn

    def nothing(*arguments, **options):
        pass

    def no_timer(self):
        raise timing.NoTimerError("Kernels are only compiled.")

    patch, driver = pytest.MonkeyPatch(), StandIn()
    driver.cards = [Card(capability=divmod(int(target.removeprefix("sm_")), 10))]
    driver.install(patch)
    for kind in executor.GraphExecutor, direct.DirectExecutor:
        patch.setattr(kind, "_launch", nothing)
    patch.setattr(accuracy, "_pass", lambda scores: True)
    patch.setattr(timing, "Worker", nothing)
    patch.setattr(timing.KernelTimer, "_opened", no_timer)
    for name in filter(lambda name: name.startswith("assert_"), dir(np.testing)):
        patch.setattr(np.testing, name, nothing)
    config.addinivalue_line("filterwarnings", "ignore")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """No test passes or fails under `--compile-for`. Some end early, at their first use of a real GPU."""
    report = yield
    if item.config.getoption("--compile-for") and (
        report.failed or (report.when == "call" and report.passed)
    ):
        reason = "ended early" if report.failed else "compiled"
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, reason)
    return report
