"""Drawing the graph's edges beside the table of layers, as `git log --graph` draws a history.

Each tensor runs down a lane of its own until its last reader. A row is drawn 2 units high with its node in
the middle, and lanes are 1 unit apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorgraft.reporting.steps import Step

MOST_LANES = 24  # that are drawn


@dataclass(frozen=True)
class Crossing:
    """The edges that pass through one row of the table."""

    lane: int  # the node's
    path: str  # an SVG path
    above: str  # an SVG path of the lanes that pass through a heading above the row


def crossings(steps: Sequence[Step]) -> Iterator[Crossing]:
    writer: dict[str, int] = {}
    last_reader: dict[int, int] = {}
    sources = []
    for row, step in enumerate(steps):
        sources.append({writer[name] for name in step.reads if name in writer})
        last_reader |= dict.fromkeys(sources[-1], row)
        writer |= dict.fromkeys(step.writes, row)

    lanes: dict[int, int] = {}  # by the row whose result runs there
    for row, read in enumerate(sources):
        above = _straight(lanes)
        arriving = sorted(lanes[source] for source in read)
        lanes = {source: lane for source, lane in lanes.items() if last_reader[source] > row}
        own = min(set(range(len(lanes) + 1)) - set(lanes.values()))
        path = _straight(lanes) + "".join(f"M{lane} 0Q{lane} 1 {own} 1" for lane in arriving)
        if row in last_reader:
            lanes[row] = own
            path += f"M{own} 1V2"
        yield Crossing(own, path, above)


def _straight(lanes: dict[int, int]) -> str:
    return "".join(f"M{lane} 0V2" for lane in lanes.values() if lane < MOST_LANES)
