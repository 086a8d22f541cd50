import pytest

from tensorgraft.transfer import TransferManager


@pytest.fixture(params=["cpu", "standin", pytest.param("cuda", marks=pytest.mark.gpu)])
def manager(request):
    if request.param == "standin":
        request.getfixturevalue("standin")
    with TransferManager("cpu" if request.param == "cpu" else "cuda", queue_size=2) as manager:
        yield manager
