"""What a kernel does to let the next one start sooner.

Both measures pay between brief kernels, where latency is all, and cost a little between long ones.
"""

from collections.abc import Callable, Sequence

from tensorgraft.backends.aliases import CACHE_LINE, round_up
from tensorgraft.backends.cuda.arguments import Packed, Tactic, pointers, run_arguments
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.runtime.plan import Pointer

_BRIEF_MICROSECONDS = 10
_MOST_AHEAD = 8 << 20


def handovers(
    route: Sequence[tuple[Job, Tactic]], batch: int, target: Target, offset: Callable[[Packed], int]
) -> list[tuple[Pointer | int, ...]]:
    """For each launch, its `run_arguments`."""
    brief = [job.estimate(tactic, batch, target) < _BRIEF_MICROSECONDS for job, tactic in route]
    spans = [_span(job, offset) for job, _ in route]
    found = []
    for step in range(len(route)):
        following = (step + 1) % len(route)
        (start, size), hurried = spans[following], brief[step] and brief[following]
        found.append(run_arguments(step, Pointer("weights", start), size if hurried else 0, beckons=hurried))
    return found


def _span(job: Job, offset: Callable[[Packed], int]) -> tuple[int, int]:
    """The start and size of the longest run of a job's arrays in the weights, but for huge tables."""
    arrays = (leaf for leaf in pointers(job.arguments) if type(leaf) is Packed)
    runs = [(0, 0)]
    for start, size in sorted({(offset(leaf), round_up(leaf.array.nbytes, CACHE_LINE)) for leaf in arrays}):
        first, length = runs[-1]
        runs.append((first, length + size) if first + length == start else (start, size))
    return max((run for run in runs if run[1] <= _MOST_AHEAD), key=lambda run: run[1])
