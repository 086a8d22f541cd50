"""Placing tensors in one block of memory. Those that are never alive together share it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from tensorgraft.layers.size import at_least


@dataclass(frozen=True)
class Lifetime:
    first: int  # the launch that writes it
    last: int  # the last launch that reads it
    nbytes: int

    def meets(self, other: "Lifetime") -> bool:
        return other.first <= self.last and self.first <= other.last


def place(lifetimes: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Each tensor's offset, and the arena's size. Those alive together keep their order at any length."""
    order, offsets = _pack(lifetimes), dict[str, int]()
    for name in sorted(order, key=order.__getitem__):
        below = (
            start + lifetimes[other].nbytes
            for other, start in offsets.items()
            if lifetimes[name].meets(lifetimes[other])
        )
        offsets[name] = functools.reduce(at_least, below, 0)
    return offsets, functools.reduce(at_least, (offsets[n] + life.nbytes for n, life in lifetimes.items()), 0)


def _pack(lifetimes: Mapping[str, Lifetime]) -> dict[str, int]:
    """Offsets for one length. The largest go first, into the lowest gap that fits."""
    offsets: dict[str, int] = {}
    for name, life in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        neighbours = [
            (start, start + int(lifetimes[placed].nbytes))
            for placed, start in offsets.items()
            if life.meets(lifetimes[placed])
        ]
        offset = 0
        for start, end in sorted(neighbours):
            if offset + int(life.nbytes) <= start:
                break
            offset = max(offset, end)
        offsets[name] = offset
    return offsets
