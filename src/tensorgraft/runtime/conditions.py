"""Conditions on the inputs' shapes, written as in `shape['x'][2] > shape['x'][3]`.

They are arithmetic and logic in Python's syntax. Python never runs them, so they can do nothing else.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

Shapes = Mapping[str, Sequence[int]]

_REMEMBERED = 1024
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.USub: operator.neg, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: math.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (abs, float, max, min, round, math.ceil, math.floor, math.log2, math.sqrt, math.trunc)
}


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
                if not test(shapes):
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


def _parse(text: str) -> Callable[[Shapes], Any]:
    try:
        return _evaluator(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):  # the last two are the parser's words for "too deep"
        raise ValueError(f"{text!r:.80} is not a condition on shapes") from None


def _evaluator(node: ast.expr) -> Callable[[Shapes], Any]:
    match node:
        case ast.Constant(int() | float() as number):
            return lambda shapes: number
        case ast.Subscript(
            ast.Subscript(ast.Name("shape"), ast.Constant(str(name))), ast.Constant(int(axis))
        ):
            return lambda shapes: shapes[name][axis]
        case ast.BoolOp(op, operands):
            join, parts = all if isinstance(op, ast.And) else any, list(map(_evaluator, operands))
            return lambda shapes: join(part(shapes) for part in parts)
        case ast.IfExp():
            test, then, otherwise = map(_evaluator, (node.test, node.body, node.orelse))
            return lambda shapes: (then if test(shapes) else otherwise)(shapes)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return partial(_apply, _OPERATORS[type(op)], [_evaluator(operand)])
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return partial(_apply, _OPERATORS[type(op)], [_evaluator(left), _evaluator(right)])
        case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
            return partial(_apply, _FUNCTIONS[name], list(map(_evaluator, operands)))
    raise SyntaxError


def _apply(function: Callable[..., Any], operands: Sequence[Callable[[Shapes], Any]], shapes: Shapes) -> Any:
    return function(*(operand(shapes) for operand in operands))
