"""The memory planner: offsets in one arena, where tensors with disjoint lifetimes share space."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from tensorgraft.ir.size import at_least


@dataclass(frozen=True)
class Lifetime:
    first: int  # the launch that writes it
    last: int  # the last launch that reads it
    nbytes: int


def place(lifetimes: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Each tensor's offset, and the arena's size. Those alive together keep their order at any length."""
    meets = _alive_together(lifetimes)
    order, offsets = _pack(lifetimes, meets), dict[str, int]()
    for name in sorted(order, key=order.__getitem__):
        below = (offsets[other] + lifetimes[other].nbytes for other in meets[name] if other in offsets)
        offsets[name] = functools.reduce(at_least, below, 0)
    return offsets, functools.reduce(at_least, (offsets[n] + life.nbytes for n, life in lifetimes.items()), 0)


def _alive_together(lifetimes: Mapping[str, Lifetime]) -> dict[str, list[str]]:
    meets: dict[str, list[str]] = {}
    alive: list[str] = []
    for name, life in sorted(lifetimes.items(), key=lambda item: item[1].first):
        meets[name] = [other for other in alive if lifetimes[other].last >= life.first]
        for other in meets[name]:
            meets[other].append(name)
        alive = [*meets[name], name]
    return meets


def _pack(lifetimes: Mapping[str, Lifetime], meets: Mapping[str, list[str]]) -> dict[str, int]:
    """Offsets for one length. The largest go first, into the lowest gap that fits."""
    offsets: dict[str, int] = {}
    for name, life in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        neighbours = [
            (offsets[other], offsets[other] + int(lifetimes[other].nbytes))
            for other in meets[name]
            if other in offsets
        ]
        offset = 0
        for start, end in sorted(neighbours):
            if offset + int(life.nbytes) <= start:
                break
            offset = max(offset, end)
        offsets[name] = offset
    return offsets
