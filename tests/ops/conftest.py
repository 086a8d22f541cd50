import pytest


@pytest.fixture(autouse=True)
def one_tactic(monkeypatch):
    """Nearly every test builds a plan of its own. The backend's tests show that all tactics agree."""
    monkeypatch.setattr("tensorgraft.backends.cuda.short_list.MOST_EACH", 1)
