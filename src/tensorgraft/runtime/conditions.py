"""Conditions on the inputs' shapes, written as in `shape['x'][2] > shape['x'][3]`.

They are formulas of `shapes/evaluator.py`, so they can do nothing but arithmetic and logic.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tensorgraft.shapes.evaluator import compiled

_REMEMBERED = 1024


class Conditions:
    """Raises ValueError for a text that is not a condition."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = tuple(dict.fromkeys(texts))
        self._tests = list(map(_parse, self.texts))
        self._first_broken = lru_cache(_REMEMBERED)(self._search)

    def __reduce__(self) -> tuple[Any, ...]:
        return Conditions, (self.texts,)

    def broken_by(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """The first that does not hold."""
        return self._first_broken(tuple(shapes.items()))

    def _search(self, items: tuple[tuple[str, tuple[int, ...]], ...]) -> str | None:
        shapes = dict(items)
        for text, test in zip(self.texts, self._tests, strict=True):
            try:
                if not test(shapes)[0]:
                    return text
            except (ArithmeticError, LookupError, TypeError, ValueError):
                return text
        return None


def size_text(name: str, axis: int) -> str:
    return f"shape[{name!r}][{axis}]"


def is_readable(text: str) -> bool:
    try:
        _parse(text)
    except ValueError:
        return False
    return True


def _parse(text: str) -> Callable[..., tuple[Any, ...]]:
    try:
        return compiled(("shape",), (text,))
    except ValueError:
        raise ValueError(f"{text!r:.80} is not a condition on shapes") from None
