"""The memory planner: offsets in one arena, where tensors with disjoint lifetimes share space."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorgraft.shapes.dim import Dim, Values, evaluate, maximum


@dataclass(frozen=True)
class Lifetime:
    first: int  # the launch that writes it
    last: int  # the last launch that reads it
    nbytes: Dim


def place(lifetimes: Mapping[str, Lifetime], at: Values) -> tuple[dict[str, Dim], Dim]:
    """Each tensor's offset, and the arena's size, for any sizes.

    The tensors are packed for the sizes `at`. Those alive together keep that order at all others.
    """
    meets = _alive_together(lifetimes)
    order = _pack({name: evaluate(life.nbytes, at) for name, life in lifetimes.items()}, meets)
    offsets: dict[str, Dim] = {}
    under: dict[str, set[str]] = {}  # all that lie below a tensor, directly or not

    def top(names: Sequence[str]) -> Dim:
        covered = set().union(*(under[name] for name in names))
        ends = [offsets[name] + lifetimes[name].nbytes for name in names if name not in covered]
        return functools.reduce(maximum, ends or [0])

    for name in sorted(order, key=order.__getitem__):
        below = [other for other in meets[name] if other in offsets]
        offsets[name], under[name] = top(below), set(below).union(*(under[other] for other in below))
    return offsets, top(list(offsets))


def _alive_together(lifetimes: Mapping[str, Lifetime]) -> dict[str, list[str]]:
    meets: dict[str, list[str]] = {}
    alive: list[str] = []
    for name, life in sorted(lifetimes.items(), key=lambda item: item[1].first):
        meets[name] = [other for other in alive if lifetimes[other].last >= life.first]
        for other in meets[name]:
            meets[other].append(name)
        alive = [*meets[name], name]
    return meets


def _pack(sizes: Mapping[str, int], meets: Mapping[str, list[str]]) -> dict[str, int]:
    """Offsets for fixed sizes. The largest go first, into the lowest gap that fits."""
    offsets: dict[str, int] = {}
    for name, nbytes in sorted(sizes.items(), key=lambda item: -item[1]):
        neighbours = [
            (offsets[other], offsets[other] + sizes[other]) for other in meets[name] if other in offsets
        ]
        offset = 0
        for start, end in sorted(neighbours):
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        offsets[name] = offset
    return offsets
