"""Timings, kept as JSON lines, and the tables made from them.

python benchmarks/results.py results.jsonl...
"""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tensorgraft.summary import table

OURS = "tensorgraft"
# The relative error beyond which an output is taken for a fault rather than for rounding.
LIMITS = {"int8": 0.2, "fp8": 0.2, "bf16": 0.1, "fp16": 0.03, "fp32": 0.001}


@dataclass(frozen=True)
class Case:
    model: str
    size: int
    batch: int


@dataclass
class Row:
    case: Case
    engine: str  # its name holds its precision
    ms: float | None = None
    error: float | None = None
    build_s: float | None = None
    cached_build_s: float | None = None
    device_mib: float | None = None  # the weights, arena and outputs that the engine allocated
    fallbacks: int | None = None
    mac_fraction: dict[str, float] = field(default_factory=dict)
    failure: str = ""  # why there is no time

    @property
    def ours(self) -> bool:
        return self.engine.startswith(OURS)

    @property
    def wrong(self) -> bool:
        limit = next(limit for name, limit in LIMITS.items() if name in self.engine)
        return self.error is not None and not self.error <= limit

    def line(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_line(cls, line: str) -> "Row":
        fields = json.loads(line)
        return cls(**fields | {"case": Case(**fields["case"])})

    def cells(self) -> tuple[object, ...]:
        cached = "" if self.cached_build_s is None else f" cold, {self.cached_build_s:.1f} cached"
        shares = ", ".join(f"{share:.1%} {name}" for name, share in self.mac_fraction.items())
        return (
            *vars(self.case).values(),
            self.engine,
            _figure(self.ms, ".4g"),
            _figure(self.ms and 1000 * self.case.batch / self.ms, ",.0f"),
            _figure(self.error, ".2g") + " WRONG" * self.wrong,
            _figure(self.build_s, ".1f") + cached,
            _figure(self.device_mib, ".0f"),
            _figure(self.fallbacks, "d"),
            self.failure or shares,
        )


@dataclass(frozen=True)
class Comparison:
    """One case: tensorgraft's results that are correct, by engine, and the fastest peer's, correct or not."""

    case: Case
    ours: dict[str, Row]
    peer: Row
    complete: bool  # whether every peer that was entered has a time

    @property
    def best(self) -> Row:
        return min(self.ours.values(), key=lambda row: row.ms)

    def speed_up(self, row: Row) -> float:
        return self.peer.ms / row.ms


def read(paths: Iterable[Path]) -> list[Row]:
    """A later row replaces an earlier one of the same case and engine, unless it has no time."""
    rows: dict[tuple[Case, str], Row] = {}
    for row in (Row.from_line(line) for path in paths for line in path.read_text().splitlines()):
        if row.ms or (row.case, row.engine) not in rows:
            rows[row.case, row.engine] = row
    return list(rows.values())


def comparisons(rows: Sequence[Row]) -> list[Comparison]:
    by_case: defaultdict[Case, list[Row]] = defaultdict(list)
    for row in _in_order(rows):
        by_case[row.case].append(row)
    found = []
    for case, entered in by_case.items():
        ours = {row.engine: row for row in entered if row.ours and row.ms and not row.wrong}
        peers = [row for row in entered if not row.ours]
        if ours and (timed := [row for row in peers if row.ms]):
            found.append(Comparison(case, ours, min(timed, key=lambda row: row.ms), len(timed) == len(peers)))
    return found


def report(rows: Sequence[Row]) -> str:
    heading = "Model", "Size", "Batch", "Engine", "ms", "Samples/s", "Error", "Build s", "MiB", "Host nodes"
    listed = table([(*heading, "MACs"), *(row.cells() for row in _in_order(rows))])
    if not (run := comparisons(rows)):
        return listed
    engines = sorted({engine for comparison in run for engine in comparison.ours})
    columns = [[r.speed_up(r.ours[engine]) if engine in r.ours else None for r in run] for engine in engines]
    columns.append([comparison.speed_up(comparison.best) for comparison in run])
    lines = [
        (
            *vars(comparison.case).values(),
            comparison.peer.engine + " (another has no time)" * (not comparison.complete),
        )
        for comparison in run
    ]
    means = [statistics.geometric_mean(filter(None, column)) for column in columns]
    lines.append(("Geometric mean", "", "", f"{len(run)} of {len({row.case for row in rows})} cases"))
    figures = zip(*([*column, mean] for column, mean in zip(columns, means, strict=True)), strict=True)
    body = [(*line, *(_figure(x, ".2f") for x in each)) for line, each in zip(lines, figures, strict=True)]
    names = [engine.removeprefix(f"{OURS}-") for engine in engines]
    return f"{listed}\n\nSpeed-up:\n" + table([(*heading[:3], "Fastest peer", *names, "Best"), *body])


def _in_order(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (*vars(row.case).values(), row.engine))


def _figure(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


if __name__ == "__main__":
    print(report(read(map(Path, sys.argv[1:]))))
