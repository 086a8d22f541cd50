import runpy
from pathlib import Path


def test_the_operator_page_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "operators.py"))
    assert generator["PAGE"].read_text() == generator["current_page"](), "run `python docs/operators.py`"
