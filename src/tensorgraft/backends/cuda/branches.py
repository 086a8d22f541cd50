"""Which launches may run side by side in the CUDA graph.

Long launches fill the GPU, so they stay in order with the critical path: together they are the trunk. So
does a lone launch, whose fork and join would cost more than it hides. Any other launch is on a branch, and
waits only for those whose buffers it shares.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import Output, Stored, pointers
from tensorgraft.backends.cuda.jobs.job import Job

LONGEST_ON_A_BRANCH = 12.0  # microseconds


@dataclass(frozen=True)
class Order:
    after: list[tuple[int, ...]]  # for each launch, the fewest earlier ones that it has to wait for
    ancestors: list[int]  # all that it waits for, directly or not, as bits
    # The launches through which its buffers stay alive. Of two that may overlap, one's span holds the other.
    spans: list[tuple[int, int]]

    def precedes(self, first: int, second: int) -> bool:
        return bool(self.ancestors[second] >> first & 1)


def order(jobs: Sequence[Job], microseconds: Sequence[float]) -> Order:
    needs = _hazards(jobs)
    trunk = _critical_path(needs, microseconds)
    trunk |= {step for step, time in enumerate(microseconds) if time > LONGEST_ON_A_BRANCH}
    beside = [{step, earlier} for step, needed in enumerate(needs) for earlier in needed]
    trunk = set(range(len(jobs))).difference(*(pair for pair in beside if trunk.isdisjoint(pair)))
    after, ancestors, previous = list[tuple[int, ...]](), list[int](), list[int]()
    for step, needed in enumerate(needs):
        direct, reached = [], 0
        for earlier in sorted({*needed, *(previous if step in trunk else ())}, reverse=True):
            if not reached >> earlier & 1:
                direct.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        after.append(tuple(reversed(direct)))
        ancestors.append(reached)
        previous = [step] if step in trunk else previous

    descendants = [0] * len(jobs)
    for step in reversed(range(len(jobs))):
        for earlier in after[step]:
            descendants[earlier] |= descendants[step] | 1 << step

    on_trunk = sum(1 << step for step in trunk)

    def span(step: int) -> tuple[int, int]:
        unordered = ~(ancestors[step] | descendants[step])
        return (unordered & -unordered).bit_length() - 1, max((unordered & on_trunk).bit_length() - 1, step)

    return Order(after, ancestors, [(n, n) if n in trunk else span(n) for n in range(len(jobs))])


def _hazards(jobs: Sequence[Job]) -> list[set[int]]:
    """For each launch, the earlier ones that write what it uses, or read what it writes."""
    writer: dict[str, int] = {}
    readers, found = defaultdict[str, list[int]](list), []
    for step, job in enumerate(jobs):
        used = {leaf.buffer for leaf in pointers(job.arguments) if isinstance(leaf, Stored)}
        needed, read = {writer[name] for name in used if name in writer}, _only_read(job)
        for name in used:
            if name in read:
                readers[name].append(step)
            else:
                needed.update(readers.pop(name, ()))
                writer[name] = step
        found.append(needed)
    return found


def _only_read(job: Job) -> set[str]:
    """The buffers of its layers' operands. Any other may be written: scratch, flags or an extra output."""
    storage = job.storage
    operands = storage.sources(name for layer in job.layers for name in layer.reads)
    results = [storage.pointer(x.output) for x in job.layers if x.output not in storage.inlined]
    results += [each.pointer for each in job.arguments if isinstance(each, Output)]
    results += map(storage.pointer, storage.flags.values())
    return {storage.pointer(name).buffer for name in operands} - {each.buffer for each in results}


def _critical_path(needs: Sequence[set[int]], microseconds: Sequence[float]) -> set[int]:
    ends: list[float] = []
    for needed, time in zip(needs, microseconds, strict=True):
        ends.append(time + max((ends[earlier] for earlier in needed), default=0))
    path, choices = set(), set(range(len(needs)))
    while choices:
        path.add(step := max(sorted(choices), key=ends.__getitem__))
        choices = needs[step]
    return path
