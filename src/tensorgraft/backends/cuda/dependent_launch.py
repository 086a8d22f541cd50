"""Programmatic dependent launch (PDL) and weight prefetching between consecutive kernels.

A kernel can trigger the launch of the next one early, and prefetch its weights into L2. Both hide latency
between short kernels and cost a little between long ones, so they are enabled for each pair apart.
"""

from collections.abc import Callable, Sequence

from tensorgraft.backends.aliases import CACHE_LINE, round_up
from tensorgraft.backends.cuda.arguments import Packed, Tactic, pointers, run_arguments
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.runtime.plan import Pointer
from tensorgraft.shapes.dim import Values

_BRIEF_MICROSECONDS = 10
_MOST_PREFETCH_BYTES = 8 << 20


def dependent_launch_arguments(
    route: Sequence[tuple[Job, Tactic]], at: Values, target: Target, offset: Callable[[Packed], int]
) -> list[tuple[Pointer | int, ...]]:
    """For each launch, its `run_arguments`."""
    brief = [job.estimate(tactic, at, target) < _BRIEF_MICROSECONDS for job, tactic in route]
    spans = [_span(job, offset) for job, _ in route]
    found = []
    for step in range(len(route)):
        following = (step + 1) % len(route)
        (start, size), hurried = spans[following], brief[step] and brief[following]
        found.append(
            run_arguments(
                step, Pointer("weights", start), size if hurried else 0, launches_dependents=hurried
            )
        )
    return found


def _span(job: Job, offset: Callable[[Packed], int]) -> tuple[int, int]:
    """The offset and size of a job's longest contiguous run of weights that is small enough to prefetch."""
    arrays = (leaf for leaf in pointers(job.arguments) if type(leaf) is Packed)
    runs = [(0, 0)]
    for start, size in sorted({(offset(leaf), round_up(leaf.array.nbytes, CACHE_LINE)) for leaf in arrays}):
        first, length = runs[-1]
        runs.append((first, length + size) if first + length == start else (start, size))
    return max((run for run in runs if run[1] <= _MOST_PREFETCH_BYTES), key=lambda run: run[1])
