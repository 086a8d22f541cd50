"""Placing tensors in one block of memory. Those that are never alive together share it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Lifetime:
    first: int  # the launch that writes it
    last: int  # the last launch that reads it
    nbytes: int


def place(lifetimes: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Each tensor's offset, and the arena's size. The largest go first, into the lowest gap that fits."""
    offsets: dict[str, int] = {}
    for name, life in sorted(lifetimes.items(), key=lambda item: -item[1].nbytes):
        neighbours = [
            (start, start + other.nbytes)
            for placed, start in offsets.items()
            if (other := lifetimes[placed]).first <= life.last and life.first <= other.last
        ]
        offset = 0
        for start, end in sorted(neighbours):
            if offset + life.nbytes <= start:
                break
            offset = max(offset, end)
        offsets[name] = offset
    return offsets, max((offsets[name] + life.nbytes for name, life in lifetimes.items()), default=0)
