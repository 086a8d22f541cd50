"""Autotuning: timing the short-listed tactics on the GPU, and keeping each winner in the disk cache."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from tensorgraft.backends.cuda import cache
from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.ranking import Choice
from tensorgraft.backends.cuda.short_list import Trials
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.backends.cuda.timing import NoTimerError, footprint, timer_for
from tensorgraft.backends.cuda.worker import WorkerError
from tensorgraft.errors import DeviceError
from tensorgraft.progress import track
from tensorgraft.shapes.dim import BATCH, Values

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

_log = logging.getLogger(__name__)

_MOST_FAILURES = 4  # more kernels than this that fault or hang point to the GPU or its driver
_LARGEST_TRIAL_BYTES = 1 << 30  # a batch this large fills any GPU, and ranks tactics as a larger one would
_UNTIMED = 10  # times its estimate: among timed jobs, another is only a last resort


@dataclass
class Timings:
    best: dict[tuple[str, int], Choice] = field(default_factory=dict)  # by timing key and number of images
    # The description of each kernel that faulted or hung. For an optional one, its name: none is trusted.
    failed: set[str] = field(default_factory=set)
    complete: bool = False  # whether the whole short list is timed

    def choices(self, job: Job, at: Values, ranked: list[Choice]) -> Iterator[Choice]:
        """The job's winner, and then its other `ranked` tactics that did not fail."""
        best = self.best.get(job.timing_key(at))
        first = [best] if best and any(choice.tactic == best.tactic for choice in ranked) else []
        factor = _UNTIMED if self.complete and job.timed else 1
        others = (Choice(choice.tactic, factor * choice.microseconds) for choice in ranked)
        return (choice for choice in chain(first, others) if not self.rules_out(job, choice.tactic))

    def rules_out(self, job: Job, tactic: Tactic) -> bool:
        return bool(self.failed) and (job.kernel in self.failed or job.description(tactic) in self.failed)


def measure(listed: Trials, target: Target, gpu: "Gpu") -> Timings:
    """The fastest listed tactic of each job at each of its sizes."""
    timings = Timings()
    for key in listed:
        if entry := cache.get(_cache_key(gpu, target, key)):
            timings.best[key] = Choice.from_json(json.loads(entry))
    trials = {key: trial for key, trial in listed.items() if key not in timings.best}
    try:
        if trials:
            _time(trials, target, gpu, timings)
        timings.complete = True
    except NoTimerError as error:
        _log.warning("Tactics are chosen without timing, as the timing process cannot use the GPU. %s", error)
    return timings


def _cache_key(gpu: "Gpu", target: Target, key: tuple[str, int]) -> str:
    """A MIG slice has its card's name and fewer SMs."""
    return f"{gpu.name} {target} {key}"


def _time(trials: Trials, target: Target, gpu: "Gpu", timings: Timings) -> None:
    def trial(job: Job, at: Values) -> Values:
        batch = at.get(BATCH, 1)
        return {
            **at,
            BATCH: max(1, min(batch, _LARGEST_TRIAL_BYTES * batch // sum(footprint(job, at).values()))),
        }

    largest = max(sum(footprint(job, trial(job, at)).values()) for job, at, _ in trials.values())
    costliest_first = sorted(trials.values(), key=lambda each: -each[0].compile_cost)
    listed = dict.fromkeys((job, tactic) for job, _, tactics in costliest_first for tactic in tactics)
    texts = {(job, tactic): job.description(tactic) for job, tactic in listed}
    timer = timer_for(gpu)
    with timer.session(int(largest)):  # its process starts while the kernels compile
        kernels = compile_all(texts.values(), target)
        for key, (job, at, tactics) in track(trials.items(), "Timing tactics"):
            timed, times = trial(job, at), {}
            for tactic in tactics:
                text = texts[job, tactic]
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
