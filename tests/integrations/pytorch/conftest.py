import pytest


@pytest.fixture(autouse=True)
def inference():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield
    torch.compiler.reset()
