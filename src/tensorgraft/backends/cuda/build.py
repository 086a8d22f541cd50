"""From programs to plans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tensorgraft.backends.concat_layout import with_concats_in_place
from tensorgraft.backends.cuda import autotune, lengths, targets
from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.assembly import Route, assemble, kernel_key
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.reuse import Earlier
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.non_finite import find_checks
from tensorgraft.errors import DeviceError
from tensorgraft.ir.family import Family
from tensorgraft.ir.program import Program
from tensorgraft.runtime.plan import Kernel, Plan

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu


def build(
    programs: Sequence[Program],
    *,
    target: str,
    gpu: "Gpu | None",
    batches: tuple[int, int, int],
    stock: Mapping[str, Kernel] | None = None,
    ends: Sequence[Sequence[Program]] = (),
) -> list[Plan]:
    """One plan for each program, tuned for the smallest, usual and largest batch and for sizes between.

    Given a `stock`, even an empty one, kernels take image sizes at run time and nothing is timed. The
    `Plan.kernels` of such plans are the stock from which other sizes are planned without compiling.
    `ends` is for `build_for_lengths`.
    """
    card = targets.find(target)
    if gpu:
        card = replace(card, sm_count=gpu.sm_count)
    earlier = Earlier(target)
    table, kernels = autotune.Table(card), {**earlier.kernels, **(stock or {})}
    storages = [storage_for(program, flexible=stock is not None) for program in programs]
    work = [
        (each, options(each, card), _ladder(*batches) if each.program.batched else [1]) for each in storages
    ]
    unfit: set[tuple[Job, Tactic]] = set()
    for (_, starts, _), others in zip(work, ends, strict=False):
        stored = (storage_for(program, flexible=False) for program in others)
        unfit |= lengths.unfit(starts, (options(each, card) for each in stored), card)
    jobs = (each for _, starts, sizes in work for each in autotune.candidates(starts, sizes, card, table))
    timed = (
        autotune.measure(jobs, card, table, gpu)
        if gpu and stock is None and not earlier
        else autotune.Timings()
    )
    unusable: set[str] = set()

    def choose(job: Job, batch: int) -> autotune.Choice | None:
        known = timed.best.get((job.timing_key, job.images * batch)) or table.lookup(job, batch)
        choices = partial(autotune.ranked, job, batch, card, known)
        if (again := earlier.choice(job, batch, choices())) and job.description(again.tactic) not in unusable:
            return again
        if stock:
            stocked = next((c for c in choices() if kernel_key(job.description(c.tactic)) in stock), None)
            if stocked or len(job.layers) > 1:  # fusing is not worth a compilation
                return stocked
        fitting = (
            c for c in choices() if (job, c.tactic) not in unfit and not timed.rules_out(job, c.tactic)
        )
        return next((c for c in fitting if job.description(c.tactic) not in unusable), None)

    # How much shared memory a kernel needs is only known for certain once it is compiled.
    while True:
        routes = [
            {batch: _fastest_route(starts, batch, choose) for batch in sizes} for _, starts, sizes in work
        ]
        needed = [
            job.description(tactic) for each in routes for route in each.values() for job, tactic in route
        ]
        missing = [text for text in needed if kernel_key(text) not in kernels]
        if not missing:
            return [assemble(*pair, kernels, target) for pair in zip(storages, routes, strict=True)]
        compiled = compile_all(missing, card)
        kernels |= {kernel_key(text): kernel for text, kernel in compiled.items()}
        unusable |= set(missing) - compiled.keys()


def build_for_lengths(
    families: Sequence[Family],
    served: range,
    usual: int,
    *,
    target: str,
    gpu: "Gpu | None",
    batches: tuple[int, int, int],
) -> list[Plan]:
    """As `build`, but each plan serves all those lengths. Its tactics are chosen at the usual one."""
    shortest = max([served.start, *(family.shortest_typical for family in families)])
    tuned, longest = max(usual, shortest), served[-1]
    # A batch of another length takes the tactics of the batch that has about as many tokens.
    batches = max(batches[0] * shortest // tuned, 1), batches[1], batches[2] * longest // tuned
    programs = [family.at(tuned, served) for family in families]
    ends = [[family.at(end, served) for end in {shortest, longest} - {tuned}] for family in families]
    plans = build(programs, target=target, gpu=gpu, batches=batches, ends=ends)
    return [lengths.tabulated(plan, served, tuned) for plan in plans]


def storage_for(program: Program, *, flexible: bool) -> Storage:
    program = with_concats_in_place(program)
    return Storage(program, flexible, find_checks(program))


def _ladder(smallest: int, usual: int, largest: int) -> list[int]:
    """The batch sizes to autotune for: the three given, and the powers of two between them."""
    powers = (1 << n for n in range(largest.bit_length()))
    return sorted({max(size, 1) for size in (smallest, usual, largest, *powers) if size >= smallest})


def _fastest_route(
    starts: Sequence[Sequence[Job]], batch: int, choose: Callable[[Job, int], autotune.Choice | None]
) -> Route:
    """The sequence of jobs that covers every layer once in the least time, by dynamic programming."""
    time_from, first = {len(starts): 0.0}, {}
    for position in reversed(range(len(starts))):
        ways = [
            (time_from[position + len(job.layers)] + choice.microseconds, (job, choice.tactic))
            for job in starts[position]
            if (choice := choose(job, batch))
        ]
        if not ways:
            raise DeviceError(
                f"No kernel for '{starts[position][0].workload}' can run on this GPU. Use device='cpu'."
            )
        time_from[position], first[position] = min(ways, key=lambda way: way[0])
    route, position = [], 0
    while position < len(starts):
        route.append(first[position])
        position += len(first[position][0].layers)
    return route
