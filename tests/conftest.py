from pathlib import Path

import pytest

from tensorgraft.errors import NoGpuError
from tensorgraft.runtime.device import resolve

SHARED = Path(__file__).parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            resolve("cuda")
        except NoGpuError as error:
            pytest.skip(str(error))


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


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip(f"{SHARED} is absent")
    return SHARED
