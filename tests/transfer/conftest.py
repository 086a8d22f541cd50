import pytest

from tensorgraft.transfer import TransferManager


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def manager(request):
    with TransferManager(request.param, queue_size=2) as manager:
        yield manager
