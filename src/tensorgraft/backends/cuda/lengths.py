"""Plans for a range of lengths: which jobs are right throughout it, and the table of their sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import numpy as np

from tensorgraft.backends.cuda.arguments import Packed, Stored, Tactic, TmaMatrix, passed
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.graph.lengths import NotUniform
from tensorgraft.graph.probes import are_same
from tensorgraft.ir.size import Size
from tensorgraft.runtime.plan import Lengths, Plan

Starts = Sequence[Sequence[Job]]  # for each layer, the jobs that start with it


def unfit(starts: Starts, at_the_ends: Iterable[Starts], target: Target) -> set[tuple[Job, Tactic]]:
    """The jobs and tactics that would be otherwise if they were made for the shortest or the longest length.

    A `Size` carries sums and products to every length. Any choice that is made by comparing one, and any
    number that is taken from one, shows as a difference at an end of the range.
    """
    found = set()
    for others in at_the_ends:
        if len(others) != len(starts):
            raise NotUniform("its tensors share memory in one way when short and in another when long")
        for jobs, twins in zip(starts, others, strict=True):
            for job in jobs:
                twin = next((twin for twin in twins if _is_same_call(job, twin)), None)
                fitting = set(twin.tactics(target) if twin else ())
                for tactic in job.tactics(target):
                    if not (twin and tactic in fitting and job.grid(tactic) == twin.grid(tactic)):
                        found.add((job, tactic))
    for single, *_ in starts:
        if all((single, tactic) in found for tactic in single.tactics(target)):
            raise NotUniform(f"the kernel that computes '{single.layers[0].output}' depends on the length")
    return found


def _is_same_call(job: Job, twin: Job) -> bool:
    any_tactic = Tactic(1, 1)
    if len(job.layers) != len(twin.layers) or job.description(any_tactic) != twin.description(any_tactic):
        return False
    return all(map(_is_same, *(passed((each.arguments, each.rows)) for each in (job, twin))))


def _is_same(a: Stored | Packed | TmaMatrix | int, b: Stored | Packed | TmaMatrix | int) -> bool:
    if isinstance(a, TmaMatrix) and isinstance(b, TmaMatrix):
        fixed = not isinstance(a.pitch, Size) and not isinstance(a.width, Size)  # only its rows are looked up
        return fixed and a == replace(b, pointer=a.pointer) and _is_same(a.pointer, b.pointer)
    return are_same([a.array, b.array]) if isinstance(a, Packed) and isinstance(b, Packed) else a == b


def tabulated(plan: Plan, lengths: range, tuned: int) -> Plan:
    """The plan with a table in the place of each `Size`."""
    places: dict[Size, int] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Size):
            return places.setdefault(item, -1 - len(places))
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{field.name: visit(getattr(item, field.name)) for field in fields(item)})
        return tuple(map(visit, item)) if isinstance(item, tuple) else item

    plan = cast(Plan, visit(plan))
    if not places:
        return plan
    if not any(dim < 0 for port in plan.inputs for dim in port.shape[plan.batched :]):
        raise NotUniform(
            f"the shape of '{plan.inputs[0].name}', where a segment starts, does not tell the length"
        )
    rows = np.stack([size.column for size in reversed(places)], axis=1).tolist()
    return replace(plan, lengths=Lengths(lengths.start, tuned, tuple(map(tuple, rows))))
