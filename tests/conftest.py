import gc
from pathlib import Path

import pytest

from tensorgraft.errors import NoGpuError
from tensorgraft.runtime.device import resolve

SHARED = Path(__file__).parents[2] / "shared"


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the frameworks' objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            resolve("cuda")
        except NoGpuError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def host_alone_never_wins():
    """On the CPU, which is faster on a tiny model is chance. It yields the real race, for tests of that."""
    from tensorgraft.compiler import choice

    race = choice._race

    def without_it(check, candidates):
        others = [each for each in candidates if not (each.host_only and check.builds.backend.runs_on_host)]
        return race(check, others or candidates)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_race", without_it)
        yield race


@pytest.fixture
def standin(monkeypatch):
    """A stand-in for the CUDA driver, with one H100 that runs the toy engine's kernel."""
    pytest.importorskip("cuda.bindings")
    from tests.runtime.cuda.standin import StandIn
    from tests.runtime.engine import toy

    driver = StandIn()
    driver.kernels["scale"] = 5, toy.scale
    driver.install(monkeypatch)
    yield driver
    driver.uninstall()


@pytest.fixture
def guarded_arena(monkeypatch):
    """Puts guard pages around the CPU's arena. It lists the runs of generated kernels."""
    from tests import guard_pages

    return guard_pages.install(monkeypatch)


@pytest.fixture
def without_kernels(monkeypatch):
    """As on a processor that no code is generated for, where ONNX Runtime's operators run INT8."""
    monkeypatch.setenv("TENSORGRAFT_ISA", "none")


@pytest.fixture
def always_packed(monkeypatch):
    """A GPU build packs tokens wherever it may, even for a model too small to gain from that."""
    monkeypatch.setattr("tensorgraft.backends.cuda.packing.FEWEST_MACS", 0)


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip(f"{SHARED} is absent")
    return SHARED
