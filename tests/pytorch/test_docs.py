import re
from importlib import metadata
from pathlib import Path

import pytest

from tests.pytorch.modules import error


def test_the_example_in_the_docs_runs(tmp_path, monkeypatch):
    if not metadata.entry_points(group="torch_dynamo_backends", name="tensorgraft"):
        pytest.skip("PyTorch finds the backend by name only once tensorgraft is installed")
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
    assert 0 < error(scope["y"], scope["model"](scope["data"][:5])) < 0.05
