"""Autotuning: choosing each job's tactic.

The cost model makes a short list, the GPU times it, and the disk cache keeps the winner. Without a GPU, the
shipped table answers for the workloads that it holds, and the cost model for the rest.
"""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tensorgraft.backends.cuda import cache
from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.backends.cuda.timing import NoTimerError, footprint, timer_for
from tensorgraft.backends.cuda.worker import WorkerError
from tensorgraft.errors import DeviceError
from tensorgraft.files import replacing
from tensorgraft.progress import track
from tensorgraft.shapes.dim import BATCH, Values, evaluate

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

_log = logging.getLogger(__name__)

SHORT_LIST = 3  # tactics, shared out among a job's sizes. Eight find kernels that are about 1% faster
_HOPELESS = 1.5  # a fused job is not timed if it is estimated this much slower than its separate layers
_SLOW_LIST, _SLOW_HOPELESS = 2, 1.15  # the same, for Gluon jobs and others that are slow to compile
_CLOSE, _TILINGS = 1.12, 2  # of one kernel's tilings, so many are timed, if their estimates are so close
_MOST_FAILURES = 4  # more kernels than this that fault or hang point to the GPU or its driver
_FARTHEST = 4  # a shipped timing is used for up to this many times more or fewer images
_LATENCY = 2.0  # microseconds that a kernel takes with next to no work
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


def ranked(job: Job, at: Values, target: Target, known: Choice | None) -> Iterator[Choice]:
    """Every tactic, the fastest first. One `known` from a timing comes first, if the job offers it."""
    tactics = job.tactics(target)
    if known and known.tactic in tactics:
        yield known
    choices = (Choice(tactic, job.estimate(tactic, at, target)) for tactic in tactics)
    yield from sorted(choices, key=lambda choice: choice.microseconds)


def candidates(
    starts: Sequence[Sequence[Job]], points: Sequence[Values], target: Target, table: Table
) -> Iterator[tuple[Job, list[Values]]]:
    """Each of a program's `options`, with the sizes at which it is worth timing."""
    expected: dict[tuple[str, int], float] = {}

    def time(job: Job, at: Values) -> float:
        key = job.timing_key(at)
        if key not in expected:
            best = next(ranked(job, at, target, table.lookup(job, at)), None)
            expected[key] = best.microseconds if best else math.inf
        return expected[key]

    for position, jobs in enumerate(starts):
        for job in (job for job in jobs if job.timed):
            plain = [offered[0] for offered in starts[position : position + len(job.layers)]]
            limit = _SLOW_HOPELESS if job.slow_to_compile or job.optional else _HOPELESS
            promising = (n for n in points if time(job, n) <= limit * sum(time(p, n) for p in plain))
            tilings = [x for x in jobs if x.optional and (x.kernel, x.layers) == (job.kernel, job.layers)]
            yield job, [n for n in promising if _is_among_best(time(job, n), [time(x, n) for x in tilings])]


def _is_among_best(time: float, times: Sequence[float]) -> bool:
    return sum(other < time for other in times) < _TILINGS and all(time <= _CLOSE * other for other in times)


@dataclass
class Timings:
    best: dict[tuple[str, int], Choice] = field(default_factory=dict)  # by timing key and number of images
    # The description of each kernel that faulted or hung. For an optional one, its name: none is trusted.
    failed: set[str] = field(default_factory=set)
    complete: bool = False  # whether all that was asked for is timed

    def passes_over(self, job: Job, at: Values) -> bool:
        """Whether it was not worth timing. Its estimate is then no match for the others' real times."""
        return self.complete and job.optional and job.timing_key(at) not in self.best

    def rules_out(self, job: Job, tactic: Tactic) -> bool:
        return bool(self.failed) and (job.kernel in self.failed or job.description(tactic) in self.failed)


def measure(
    jobs: Iterable[tuple[Job, Sequence[Values]]], target: Target, table: Table, gpu: "Gpu"
) -> Timings:
    """The fastest tactic of each job at each of its sizes."""
    timings = Timings()
    trials: dict[tuple[str, int], tuple[Job, Values]] = {}
    for job, points in jobs:
        for at in points:
            key = job.timing_key(at)
            if entry := cache.get(_cache_key(gpu, target, key)):
                timings.best[key] = Choice.from_json(json.loads(entry))
            else:
                trials.setdefault(key, (job, at))
    try:
        if trials:
            _time_short_lists(trials, target, table, gpu, timings)
        timings.complete = True
    except NoTimerError as error:
        _log.warning("Tactics are chosen without timing, as the timing process cannot use the GPU. %s", error)
    return timings


def _cache_key(gpu: "Gpu", target: Target, key: tuple[str, int]) -> str:
    """A MIG slice has its card's name and fewer SMs."""
    return f"{gpu.name} {target} {key}"


def _time_short_lists(
    trials: Mapping[tuple[str, int], tuple[Job, Values]],
    target: Target,
    table: Table,
    gpu: "Gpu",
    timings: Timings,
) -> None:
    # Compiling costs far more than timing, so a kernel listed for one size is timed at the others too.
    sizes = Counter(job for job, _ in trials.values())
    listed: dict[Job, dict[Tactic, str]] = {}
    for job, at in trials.values():
        length = -(-SHORT_LIST // sizes[job])
        choices = _varied(ranked(job, at, target, table.lookup(job, at)))
        for choice in choices[: min(length, _SLOW_LIST) if job.slow_to_compile else length]:
            listed.setdefault(job, {})[choice.tactic] = job.description(choice.tactic)

    def trial(job: Job, at: Values) -> Values:
        batch = at.get(BATCH, 1)
        return {
            **at,
            BATCH: max(1, min(batch, _LARGEST_TRIAL_BYTES * batch // sum(footprint(job, at).values()))),
        }

    largest = max(sum(footprint(job, trial(job, at)).values()) for job, at in trials.values())
    timer = timer_for(gpu)
    with timer.session(int(largest)):  # its process starts while the kernels compile
        kernels = compile_all((text for texts in listed.values() for text in texts.values()), target)
        for key, (job, at) in track(trials.items(), "Timing tactics"):
            timed, times = trial(job, at), {}
            for tactic, text in listed[job].items():
                if text in kernels and not timings.rules_out(job, tactic):
                    try:
                        taken = timer.microseconds(job, timed, tactic, kernels[text])
                        times[tactic] = taken * at.get(BATCH, 1) / timed[BATCH]
                    except WorkerError as error:
                        _rule_out(job, tactic, error, timings)
            if times:
                tactic = min(times, key=times.__getitem__)
                timings.best[key] = best = Choice(tactic, round(times[tactic], 2))
                cache.put(_cache_key(gpu, target, key), json.dumps(best.to_json()).encode())


def _rule_out(job: Job, tactic: Tactic, error: WorkerError, timings: Timings) -> None:
    timings.failed.add(job.kernel if job.optional else job.description(tactic))
    problem = f"Kernel {job.kernel} failed in autotuning, for '{job.workload({})}' with {tactic}. {error}"
    if len(timings.failed) > _MOST_FAILURES:
        raise DeviceError(f"{problem} So did {_MOST_FAILURES} others: run 'tensorgraft doctor'.") from error
    _log.warning("%s The engine is built without it. Please report this.", problem)


def _varied(choices: Iterable[Choice]) -> list[Choice]:
    """The choices with at most two of a tile size before every other size: the model's errors go by tile."""
    seen: Counter[tuple[int, ...]] = Counter()

    def turn(choice: Choice) -> int:
        tile = choice.tactic.rows, choice.tactic.columns, choice.tactic.warps
        seen[tile] += 1
        return (seen[tile] - 1) // 2

    return sorted(choices, key=turn)
