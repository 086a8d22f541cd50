"""From programs to plans."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from tensorgraft.backends.concat_layout import with_concats_in_place
from tensorgraft.backends.cuda import autotune, targets
from tensorgraft.backends.cuda.assembly import Route, assemble, kernel_key
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.packing import pays
from tensorgraft.backends.cuda.ranking import Choice, Ranking
from tensorgraft.backends.cuda.reuse import Earlier
from tensorgraft.backends.cuda.short_list import short_list
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.non_finite import find_checks
from tensorgraft.errors import DeviceError
from tensorgraft.ir.packing.pack import with_tokens_packed
from tensorgraft.ir.program import Program
from tensorgraft.ir.verify import verified
from tensorgraft.runtime.plan import Plan
from tensorgraft.shapes.dim import Values, evaluate

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu


def build(
    programs: Sequence[Program], *, target: str, gpu: "Gpu | None", points: Sequence[Values] = ({},)
) -> list[Plan]:
    """One plan for each program. It serves all sizes, and has a schedule for each of the tuning `points`."""
    card = targets.find(target)
    if gpu:
        card = replace(card, sm_count=gpu.sm_count)
    earlier = Earlier(target)
    ranking, kernels = Ranking(card), dict(earlier.kernels)
    storages = list(map(storage_for, programs))
    shared_out = [layouts(*pair, points) for pair in zip(programs, storages, strict=True)]
    work = [(options(storage, card), sizes) for each in shared_out for storage, sizes in each]
    timed, unusable = autotune.Timings(), set[str]()
    if gpu and not earlier:
        listed = short_list(((starts, [*sizes.values()]) for starts, sizes in work), ranking)
        timed = autotune.measure(listed, card, gpu)

    def choose(amount: int, at: Values, job: Job) -> Choice | None:
        ranked = ranking.of(job, at)
        again = earlier.choice(job, amount, ranked)
        choices = chain([again] if again else [], timed.choices(job, at, ranked))
        return next((c for c in choices if not unusable or job.description(c.tactic) not in unusable), None)

    # How much shared memory a kernel needs is only known for certain once it is compiled.
    while True:
        routes = [
            [(at, _fastest_route(starts, at, partial(choose, amount, at))) for amount, at in sizes.items()]
            for starts, sizes in work
        ]
        needed = [job.description(tactic) for each in routes for _, route in each for job, tactic in route]
        missing = [text for text in needed if kernel_key(text) not in kernels]
        if not missing:
            parts = iter(routes)
            joined = ([route for part in islice(parts, len(each)) for route in part] for each in shared_out)
            return [assemble(*pair, kernels, target) for pair in zip(storages, joined, strict=True)]
        compiled = compile_all(missing, card)
        kernels |= {kernel_key(text): kernel for text, kernel in compiled.items()}
        unusable |= set(missing) - compiled.keys()


def estimate(program: Program, at: Values, target: targets.Target) -> float:
    """Microseconds by the cost model, with nothing compiled."""
    [(storage, _)] = layouts(program, storage_for(program), [at])
    route = _fastest_route(options(storage, target), at, partial(Ranking(target).best, at=at))
    return sum(job.estimate(tactic, at, target) for job, tactic in route)


def storage_for(program: Program) -> Storage:
    program = verified(with_concats_in_place(program), "laying out concatenations")
    return Storage(program, find_checks(program))


def layouts(
    program: Program, padded: Storage, points: Sequence[Values]
) -> list[tuple[Storage, dict[int, Values]]]:
    """The tuning points, shared out between the padded layout and the packed one, which larger ones take."""
    sizes = _distinct(padded, points)
    if not (found := with_tokens_packed(with_concats_in_place(program))):
        return [(padded, sizes)]
    program, packing = found
    large = {amount: at for amount, at in sizes.items() if pays(program, packing, at)}
    small = {amount: at for amount, at in sizes.items() if amount not in large}
    first = [(padded, small)] if small else []
    return [*first, (Storage(program, find_checks(program), packing), large)] if large else first


def _distinct(storage: Storage, points: Sequence[Values]) -> dict[int, Values]:
    """The points at which the program has different amounts of work, by those amounts."""
    return {evaluate(storage.work, at): at for at in points}


def _fastest_route(
    starts: Sequence[Sequence[Job]], at: Values, choose: Callable[[Job], Choice | None]
) -> Route:
    """The sequence of jobs that covers every layer once in the least time, by dynamic programming."""
    time_from, first = {len(starts): 0.0}, {}
    for position in reversed(range(len(starts))):
        ways = [
            (time_from[position + len(job.layers)] + choice.microseconds, (job, choice.tactic))
            for job in starts[position]
            if (choice := choose(job))
        ]
        if not ways:
            raise DeviceError(
                f"No kernel for '{starts[position][0].workload(at)}' can run on this GPU. Use device='cpu'."
            )
        time_from[position], first[position] = min(ways, key=lambda way: way[0])
    route, position = [], 0
    while position < len(starts):
        route.append(first[position])
        position += len(first[position][0].layers)
    return route
