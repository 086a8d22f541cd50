"""Building a model again with new weights, from the tactics and kernels of its earlier plans."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tensorgraft.backends.cuda.assembly import kernel_key
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.jobs.work import tiling
from tensorgraft.backends.cuda.ranking import Choice
from tensorgraft.runtime.plan import Launch, Plan

# A route takes a job that is launched as before ahead of one that needs a compilation, whatever their times.
_SAME_KERNEL, _SAME_TILES = -2e9, -1e9

_plans: ContextVar[Sequence[Plan]] = ContextVar("plans", default=())


@contextmanager
def reusing(plans: Sequence[Plan]) -> Iterator[None]:
    """Every build for their targets in this block follows these plans, and times nothing."""
    token = _plans.set(plans)
    try:
        yield
    finally:
        _plans.reset(token)


class Earlier:
    """The plans that a build for this target follows. It is false if there are none."""

    def __init__(self, target: str) -> None:
        plans = [plan for plan in _plans.get() if plan.target == target]
        self.kernels = {key: kernel for plan in plans for key, kernel in plan.kernels.items()}
        self._launches: dict[tuple[str, ...], list[tuple[int, Launch]]] = {}
        for schedule in (schedule for plan in plans for schedule in plan.schedules):
            for launch in schedule.launches:
                self._launches.setdefault(launch.work.writes, []).append((schedule.work, launch))

    def __bool__(self) -> bool:
        return bool(self.kernels)

    def choice(self, job: Job, amount: int, choices: Iterable[Choice]) -> Choice | None:
        """The tactic with which these layers were one job in the schedule for this amount of work."""
        launches = self._launches.get(tuple(layer.output for layer in job.layers), ())
        before = [launch for size, launch in launches if size == amount]
        if not before:
            return None
        tiles, kernels = {launch.work.tactic for launch in before}, {launch.kernel for launch in before}
        alike = [choice.tactic for choice in choices if tiling(choice.tactic) in tiles]
        for tactic in alike:
            if kernel_key(job.description(tactic)) in kernels:
                return Choice(tactic, _SAME_KERNEL * len(job.layers))
        return Choice(alike[0], _SAME_TILES * len(job.layers)) if alike else None
