import pytest

from tensorgraft.runtime.device import resolve
from tests.runtime.engine import toy

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture
def toy_interpreter(monkeypatch):
    monkeypatch.setattr("tensorgraft.backends.cuda.interpreter.InterpretedPlan", toy.Interpreter)
    return resolve("interpreter")


@pytest.fixture(params=["interpreter", "standin", GPU])
def device(request, toy_interpreter):
    """A device that runs the toy's plans."""
    if request.param == "standin":
        request.getfixturevalue("standin")
        return resolve("cuda")
    return resolve(request.param)


@pytest.fixture(params=["standin", GPU])
def cuda(request):
    """A device that runs the CUDA runtime's own executors and graphs."""
    if request.param == "standin":
        request.getfixturevalue("standin")
    return resolve("cuda")


@pytest.fixture
def allocations(device, monkeypatch):
    """The size of each block that is allocated on the device and not yet freed, by address."""
    live, platform = {}, device.platform
    allocate, free = platform.allocate, platform.free

    def counted_allocate(size, pinned):
        address = allocate(size, pinned)
        live[address] = size
        return address

    def counted_free(address, pinned):
        del live[address]
        free(address, pinned)

    monkeypatch.setattr(platform, "allocate", counted_allocate)
    monkeypatch.setattr(platform, "free", counted_free)
    return live
