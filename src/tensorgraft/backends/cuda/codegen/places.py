"""Coordinates as mixed-radix digits of a kernel's indices.

Reshapes and transpositions only regroup digits. So after any chain of them an address is still a sum of
terms in the row and terms in the channel, and the compiler can see which elements lie side by side.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorgraft.shapes.dim import Dim, product


class Digit(NamedTuple):
    """`code // inner % size`."""

    code: str  # of an index
    inner: Dim
    size: Dim
    leads: bool  # whether it is the most significant, and so needs no remainder


Coordinate = tuple[Digit, ...]  # the most significant first
Place = tuple[Coordinate, ...]  # one for each axis
Strided = list[tuple[Digit, Dim]]  # a sum of digits, each times its stride


def whole(index: str, size: Dim) -> Digit:
    return Digit(index, 1, size, True)


def split(digit: Digit, sizes: Sequence[Dim]) -> Place:
    """The digit as a coordinate along each of several axes, which have as many elements together."""

    def along(axis: int) -> Digit:
        leads = digit.leads and product(sizes[:axis]) == 1
        return Digit(digit.code, digit.inner * product(sizes[axis + 1 :]), sizes[axis], leads)

    return tuple(() if size == 1 else (along(axis),) for axis, size in enumerate(sizes))


def strided(place: Iterable[Coordinate], strides: Iterable[Dim]) -> Strided:
    """The sum of each coordinate times its stride, in as few digits as can be."""
    found: Strided = []
    for coordinate, stride in zip(place, strides, strict=True):
        for position, digit in enumerate(coordinate):
            step = stride * product(later.size for later in coordinate[position + 1 :])
            if found and found[-1][1] == digit.size * step and _adjoins(last := found[-1][0], digit):
                found[-1] = digit._replace(size=last.size * digit.size, leads=last.leads), step
            else:
                found.append((digit, step))
    return found


def _adjoins(outer: Digit, inner: Digit) -> bool:
    return outer.code == inner.code and outer.inner == inner.inner * inner.size and not inner.leads
