"""Writes the tables in operators.md from the tables of lowerings. Run it after changing one."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from tensorgraft.ir.lowering import GENERAL, LOWERINGS

PAGE = Path(__file__).with_suffix(".md")
MARK = "<!-- The table is written by operators.py. -->\n"


def current_page() -> str:
    """The page with its tables brought up to date."""
    before, _, after = PAGE.read_text().split(MARK)
    tables = _table("in fused layers", LOWERINGS), _table("in the general kernel", GENERAL)
    return MARK.join([before, "\n".join(["", *tables, ""]), after])


def _table(title: str, lowerings: Mapping[str, object]) -> str:
    operators = defaultdict(list)
    for name, lowering in sorted(lowerings.items()):
        operators[(inspect.getdoc(lowering) or "").partition("\n")[0]].append(name)
    rows = [f"| {', '.join(names)} | {conditions} |" for conditions, names in operators.items()]
    return "\n".join([f"| {len(lowerings)} operators {title} | Conditions |", "|-|-|", *rows, ""])


if __name__ == "__main__":
    PAGE.write_text(current_page())
