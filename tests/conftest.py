import os
from pathlib import Path

import pytest

from tensorgraft.errors import DeviceError

SHARED = Path(__file__).parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            from tensorgraft.runtime.cuda.driver import open_gpu

            open_gpu(0)
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the user's kernel and tactic cache out of the tests, and the tests out of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORGRAFT_CACHE", os.fspath(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip(f"{SHARED} is absent")
    return SHARED
