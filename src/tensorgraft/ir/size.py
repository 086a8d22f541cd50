"""Sizes that depend on a length which is given at run time."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.int64]  # a number for each length


def size(column: Column, at: int) -> int:
    """A `Size`, or a plain int if the length makes no difference."""
    return Size(column, at) if (column != column[0]).any() else int(column[0])


def column_of(value: int) -> Column | int:
    return value.column if isinstance(value, Size) else value


def at_least(first: int, second: int) -> int:
    """The greater of the two at each length."""
    greater: int = _combine(np.maximum, first, second)
    return greater


def _combine(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    if not (isinstance(first, int) and isinstance(second, int)):
        return NotImplemented
    at = next((each.at for each in (first, second) if isinstance(each, Size)), None)
    return int(function(first, second)) if at is None else _columnwise(function, first, second, at)


@functools.lru_cache(4096)  # cost models ask the same again and again
def _columnwise(function: Callable[[Any, Any], Column], first: int, second: int, at: int) -> int:
    return size(function(column_of(first), column_of(second)), at)


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (lambda a, b: _combine(function, a, b)), (lambda a, b: _combine(function, b, a))


class Size(int):
    """An int for one length, which takes its value at every length through `+`, `-`, `*`, `//`, `%` and `&`.

    So code that was written for fixed sizes works out a formula. Two sizes are equal only if they are at
    every length, and a size is true if it is at any. All else, such as `<`, sees only the one length.
    """

    column: Column
    at: int  # the place in `column` of the length that it stands for
    _bytes: bytes

    def __new__(cls, column: Column, at: int) -> "Size":
        made = super().__new__(cls, column[at])
        made.column, made.at, made._bytes = column, at, column.tobytes()
        return made

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __and__, __rand__ = _both_ways(operator.and_)

    def __neg__(self) -> int:
        return size(-self.column, self.at)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._bytes == other._bytes

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._bytes)
