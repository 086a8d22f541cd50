"""Writes the table in operators.md from the table of lowerings. Run it after changing one."""

import inspect
from collections import defaultdict
from pathlib import Path

from tensorgraft.ir.lowering import LOWERINGS

PAGE = Path(__file__).with_suffix(".md")
MARK = "<!-- The table is written by operators.py. -->\n"


def current_page() -> str:
    """The page with its table brought up to date."""
    operators = defaultdict(list)
    for name, lowering in sorted(LOWERINGS.items()):
        operators[(inspect.getdoc(lowering) or "").partition("\n")[0]].append(name)
    rows = [f"| {', '.join(names)} | {conditions} |" for conditions, names in operators.items()]
    before, _, after = PAGE.read_text().split(MARK)
    table = "\n".join(["", f"| {len(LOWERINGS)} operators | Conditions |", "|-|-|", *rows, "", ""])
    return MARK.join([before, table, after])


if __name__ == "__main__":
    PAGE.write_text(current_page())
