import pytest

from tensorgraft.errors import DeviceError, InputError
from tensorgraft.runtime.device import resolve


@pytest.mark.parametrize("name", ["cpu", "interpreter", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_device_prints_as_its_name(name):
    assert str(resolve(name)) == name


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "", 0, None])
def test_an_unknown_name_is_refused_with_the_known_ones(name):
    with pytest.raises(InputError, match="'cuda:N' or 'interpreter'"):
        resolve(name)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(DeviceError):
        resolve("cuda:999")
