"""The one evaluator of sizes and conditions at run time.

A formula is arithmetic and logic in Python's syntax. It is checked to hold nothing else, and then compiled.
"""

import ast
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

_OPERATORS = {
    ast.Add, ast.Sub, ast.USub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.BitOr, ast.BitXor,
    ast.Not, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (abs, float, max, min, round, math.ceil, math.floor, math.log2, math.sqrt, math.trunc)
}
_POWER = "power"  # in floats, which overflow where integers would fill the memory
RESERVED = frozenset({*_FUNCTIONS, _POWER, "shape"})


def result_name(index: int) -> str:
    """How a formula refers to the result of an earlier one."""
    return f"_{index}"


@functools.lru_cache(1024)
def compiled(parameters: tuple[str, ...], formulas: tuple[str, ...]) -> Callable[..., tuple[Any, ...]]:
    """A function of the parameters that returns every formula's value. Raises ValueError for bad text.

    A parameter named `shape` is a mapping of shapes, to be read as in `shape['x'][2]`.
    """
    if not all(name.isidentifier() for name in parameters):
        raise ValueError(f"{parameters!r:.80} are not names of sizes")
    names, results = set(parameters), list(map(result_name, range(len(formulas))))
    lines = []
    for result, text in zip(results, formulas, strict=True):
        try:
            lines.append(f"    {result} = {_checked(ast.parse(text, mode='eval').body, names)}")
        except (SyntaxError, RecursionError, MemoryError):  # the last two are the parser's "too deep"
            raise ValueError(f"{text!r:.80} is not a formula of sizes") from None
        names.add(result)
    source = "\n".join(
        [
            f"def formulas({', '.join(parameters)}):",
            *lines,
            f"    return ({' '.join(f'{r},' for r in results)})",
        ]
    )
    scope: dict[str, Any] = {"__builtins__": {}, _POWER: math.pow, **_FUNCTIONS}
    try:
        exec(source, scope)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"the formulas of sizes are not valid: {error}") from None
    function: Callable[..., tuple[Any, ...]] = scope["formulas"]
    return function


def _checked(root: ast.expr, names: Collection[str]) -> str:
    def check(node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant(int() | float()):
                return node
            case ast.Name(name) if name in names and name != "shape":
                return node
            case ast.Subscript(ast.Subscript(ast.Name("shape"), ast.Constant(str())), ast.Constant(int())):
                if "shape" in names:
                    return node
            case ast.BoolOp(op, operands):
                return ast.BoolOp(op, list(map(check, operands)))
            case ast.IfExp(test, then, otherwise):
                return ast.IfExp(check(test), check(then), check(otherwise))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return ast.UnaryOp(op, check(operand))
            case ast.BinOp(left, ast.Pow(), right):
                return ast.Call(ast.Name(_POWER), [check(left), check(right)], [])
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return ast.BinOp(check(left), op, check(right))
            case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return ast.Compare(check(left), [op], [check(right)])
            case ast.Call(ast.Name(name) as function, operands, []) if name in _FUNCTIONS:
                return ast.Call(function, list(map(check, operands)), [])
        raise SyntaxError

    return ast.unparse(check(root))
