"""Each job's tactics in order of expected time: by the shipped table, or else by the cost model."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.files import replacing
from tensorgraft.shapes.dim import BATCH, Values, evaluate

_FARTHEST = 4  # a shipped timing is used for up to this many times more or fewer images
_LATENCY = 2.0  # microseconds that a kernel takes with next to no work
_FILLING = 64  # images; beyond so many, the best tactic hardly changes


@dataclass(frozen=True)
class Choice:
    tactic: Tactic
    microseconds: float

    def to_json(self) -> list[float]:
        return [*map(int, self.tactic), round(self.microseconds, 2)]

    @classmethod
    def from_json(cls, numbers: list[Any]) -> Self:
        *sizes, permuted, preload, microseconds = numbers
        return cls(Tactic(*sizes)._replace(permuted=bool(permuted), preload=bool(preload)), microseconds)


class Table:
    """Tactics timed on one card of an architecture: by `Job.workload`, then by number of images."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._path = Path(__file__).with_name("tactics") / f"{target.name}.json"
        self._entries = json.loads(self._path.read_text()) if self._path.exists() else {}

    def lookup(self, job: Job, at: Values) -> Choice | None:
        images, timed = evaluate(job.images, at), self._entries.get(job.workload(at))
        if not timed:
            return None
        nearest = min(timed, key=lambda count: abs(math.log(int(count) / images)))
        choice = Choice.from_json(timed[nearest])
        few, many = sorted(min(count, _FILLING) for count in (images, int(nearest)))
        if many > _FARTHEST * few:
            return None
        # Not in proportion: a kernel takes its latency however little it has to do.
        there = {**at, BATCH: max(int(nearest) * at.get(BATCH, 1) // images, 1)}
        then, now = (job.estimate(choice.tactic, sizes, self._target) for sizes in (there, at))
        # A fixed batch cannot be estimated at another size, so there all but the latency is in proportion.
        latency, share = min(choice.microseconds, _LATENCY), evaluate(job.images, there) / int(nearest)
        return Choice(choice.tactic, (latency + (choice.microseconds - latency) * share) * now / then)

    def update(self, timed: Mapping[tuple[str, int], Choice]) -> None:
        """Write these timings into the shipped file, a workload to a line. Its fastest job sets the entry."""
        for (key, images), choice in sorted(timed.items(), key=lambda item: -item[1].microseconds):
            workload, _ = key.rsplit(" ", 1)
            self._entries.setdefault(workload, {})[str(images)] = choice.to_json()
        lines = (json.dumps({k: v}, separators=(",", ":"))[1:-1] for k, v in sorted(self._entries.items()))
        with replacing(self._path) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


class Ranking:
    """Repeated layers share their estimates."""

    def __init__(self, target: Target) -> None:
        self.target, self._table = target, Table(target)
        self._ranked: dict[tuple[str, int], list[Choice]] = {}

    def of(self, job: Job, at: Values) -> list[Choice]:
        """Every tactic, the fastest first. One that the table has timed comes before all others."""
        key = job.timing_key(at)
        if key not in self._ranked:
            tactics, known = job.tactics(self.target), self._table.lookup(job, at)
            first = [known] if known and known.tactic in tactics else []
            choices = (Choice(tactic, job.estimate(tactic, at, self.target)) for tactic in tactics)
            self._ranked[key] = first + sorted(choices, key=lambda choice: choice.microseconds)
        return self._ranked[key]

    def best(self, job: Job, at: Values) -> Choice | None:
        return next(iter(self.of(job, at)), None)
