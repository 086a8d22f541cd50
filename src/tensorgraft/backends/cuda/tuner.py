"""Choosing each job's tactic.

The cost model makes a short list, the GPU times it, and the cache keeps the winner. With no GPU to ask,
the shipped table answers for the shapes it holds, and the cost model for the rest.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tensorgraft.backends.cuda import cache
from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.files import replacing
from tensorgraft.progress import track

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

SHORT_LIST = 4  # for each batch size, or twice that if there is only one
_CONFIRMING = 3  # where the shipped table has timed the same work, and its winner leads the list
_HOPELESS = 1.5  # times the estimate for the plain jobs of the same layers
_SLOW_LIST, _SLOW_HOPELESS = 2, 1.15  # the same, for jobs that are slow to compile
_FARTHEST = 4  # times more or fewer images than a shipped timing's, at which it still says something
_FILLING = 64  # images; beyond so many, the best tactic hardly changes
_LARGEST_TRIAL_BYTES = 1 << 30  # a batch this large fills any GPU, and ranks tactics as a larger one would


@dataclass(frozen=True)
class Choice:
    tactic: Tactic
    microseconds: float

    def to_json(self) -> list[float]:
        return [*map(int, self.tactic), round(self.microseconds, 2)]

    @classmethod
    def from_json(cls, numbers: list[Any]) -> Self:
        *sizes, dealt, early, microseconds = numbers
        return cls(Tactic(*sizes)._replace(dealt=bool(dealt), early=bool(early)), microseconds)


class Table:
    """Tactics timed on one card of an architecture: by `Job.shape`, then by number of images."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._path = Path(__file__).with_name("tactics") / f"{target.name}.json"
        self._entries = json.loads(self._path.read_text()) if self._path.exists() else {}

    def lookup(self, job: Job, batch: int) -> Choice | None:
        images, timed = job.images * batch, self._entries.get(job.shape)
        if not timed:
            return None
        nearest = min(timed, key=lambda count: abs(math.log(int(count) / images)))
        choice = Choice.from_json(timed[nearest])
        few, many = sorted(min(count, _FILLING) for count in (images, int(nearest)))
        if many > _FARTHEST * few:
            return None
        # Not in proportion: a kernel takes its latency however little it has to do.
        there, here = (
            job.estimate(choice.tactic, n, self._target) for n in (max(int(nearest) // job.images, 1), batch)
        )
        return Choice(choice.tactic, choice.microseconds * here / there)

    def has(self, job: Job, batch: int) -> bool:
        return str(job.images * batch) in self._entries.get(job.shape, {})

    def update(self, timed: Mapping[tuple[str, int], Choice]) -> None:
        """Write these timings into the shipped file, a shape on each line."""
        for (shape, images), choice in sorted(timed.items()):
            self._entries.setdefault(shape, {})[str(images)] = choice.to_json()
        lines = (json.dumps({k: v}, separators=(",", ":"))[1:-1] for k, v in sorted(self._entries.items()))
        with replacing(self._path) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def ranked(job: Job, batch: int, target: Target, known: Choice | None) -> Iterator[Choice]:
    """Every tactic, the likeliest first. One that is `known` from a timing leads, if this job can use it."""
    tactics = job.tactics(target)
    if known and known.tactic in tactics:
        yield known
    choices = (Choice(tactic, job.estimate(tactic, batch, target)) for tactic in tactics)
    yield from sorted(choices, key=lambda choice: choice.microseconds)


def contenders(
    starts: Sequence[Sequence[Job]], batches: Sequence[int], target: Target, table: Table
) -> Iterator[tuple[Job, list[int]]]:
    """Each of a program's `options`, with the batch sizes at which it is worth timing."""
    expected: dict[tuple[str, int], float] = {}

    def time(job: Job, batch: int) -> float:
        key = job.shape, job.images * batch
        if key not in expected:
            best = next(ranked(job, batch, target, table.lookup(job, batch)), None)
            expected[key] = best.microseconds if best else math.inf
        return expected[key]

    for position, jobs in enumerate(starts):
        for job in jobs:
            plain = [rivals[0] for rivals in starts[position : position + len(job.layers)]]
            limit = _SLOW_HOPELESS if job.slow_to_compile else _HOPELESS
            yield job, [n for n in batches if time(job, n) <= limit * sum(time(p, n) for p in plain)]


def measure(
    jobs: Iterable[tuple[Job, Sequence[int]]], target: Target, table: Table, gpu: "Gpu"
) -> Mapping[tuple[str, int], Choice]:
    """The fastest tactic by shape and number of images, for each job at each of its batch sizes."""
    best: dict[tuple[str, int], Choice] = {}
    trials: dict[tuple[str, int], tuple[Job, int]] = {}
    for job, batches in jobs:
        for batch in batches:
            key = job.shape, job.images * batch
            if entry := cache.get(f"{gpu.name} {key}"):
                best[key] = Choice.from_json(json.loads(entry))
            else:
                trials.setdefault(key, (job, batch))
    for key, times in _time_short_lists(trials, target, table, gpu).items():
        if times:
            tactic = min(times, key=times.__getitem__)
            best[key] = Choice(tactic, round(times[tactic], 2))
            cache.put(f"{gpu.name} {key}", json.dumps(best[key].to_json()).encode())
    return best


def _time_short_lists(
    trials: Mapping[tuple[str, int], tuple[Job, int]], target: Target, table: Table, gpu: "Gpu"
) -> dict[tuple[str, int], dict[Tactic, float]]:
    if not trials:
        return {}
    from tensorgraft.backends.cuda.timing import footprint, stopwatch  # these need the driver

    # Compiling costs far more than timing, so a kernel listed for one batch size is timed at the others too.
    sizes = Counter(job for job, _ in trials.values())
    listed: dict[Job, dict[Tactic, str]] = {}
    for job, batch in trials.values():
        length = _CONFIRMING if table.has(job, batch) else SHORT_LIST * (2 if sizes[job] == 1 else 1)
        choices = _varied(ranked(job, batch, target, table.lookup(job, batch)))
        for choice in choices[: _SLOW_LIST if job.slow_to_compile else length]:
            listed.setdefault(job, {})[choice.tactic] = job.description(choice.tactic)
    kernels = compile_all((text for texts in listed.values() for text in texts.values()), target)

    def trial_batch(job: Job, batch: int) -> int:
        return max(1, min(batch, _LARGEST_TRIAL_BYTES * batch // sum(footprint(job, batch).values())))

    largest = max(sum(footprint(job, trial_batch(job, batch)).values()) for job, batch in trials.values())
    timings = {}
    with stopwatch(gpu, largest) as watch:
        for key, (job, batch) in track(trials.items(), "Timing tactics"):
            fitting = {tactic: kernels[text] for tactic, text in listed[job].items() if text in kernels}
            timed = trial_batch(job, batch)
            times = watch.microseconds(job, timed, fitting)
            timings[key] = {tactic: time * batch / timed for tactic, time in times.items()}
    return timings


def _varied(choices: Iterable[Choice]) -> list[Choice]:
    """The same, with no tile a third time before every tile has had its turn: estimates err by the tile."""
    seen: Counter[tuple[int, ...]] = Counter()

    def turn(choice: Choice) -> int:
        tile = choice.tactic.rows, choice.tactic.columns, choice.tactic.warps
        seen[tile] += 1
        return (seen[tile] - 1) // 2

    return sorted(choices, key=turn)
