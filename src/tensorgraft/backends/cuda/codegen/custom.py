"""A user's Triton kernel as text, since the worker that compiles it cannot import the user's module."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tensorgraft.errors import ModelError


def calling(kernel: Any, arguments: Sequence[str]) -> str:
    """A function `formula(operands)` that calls the kernel with these arguments, and all that it needs."""
    definitions: dict[str, str] = {}
    _define("user_kernel", kernel, definitions)
    caller = f"def formula(operands):\n    user_kernel({', '.join(arguments)})\n"
    return "\n".join([caller, *definitions.values()])


def literal(value: Any) -> str | None:
    """Python for a compile-time constant, or None if it has none."""
    if isinstance(value, float):
        return f"float('{float(value)}')"
    if isinstance(value, int | str | None):
        return repr(value)
    if isinstance(value, tuple | list):
        items = list(map(literal, value))
        return None if None in items else f"({''.join(f'{item}, ' for item in items)})"
    return (
        f"tl.dtype('{value.name}')" if type(value).__name__ == "dtype" and _is_tritons(type(value)) else None
    )


def _is_tritons(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "triton"


def _define(name: str, value: Any, definitions: dict[str, str]) -> None:
    function = getattr(value, "fn", None)
    if isinstance(value, ModuleType):
        definitions[name] = f"import {value.__name__} as {name}"
    elif type(value).__name__ == "constexpr" and (text := literal(value.value)):
        definitions[name] = f"{name} = tl.constexpr({text})"
    elif text := literal(value):
        definitions[name] = f"{name} = {text}"
    elif _is_tritons(named := function or value) and hasattr(named, "__name__"):
        definitions[name] = f"from {named.__module__} import {named.__name__} as {name}"
    elif inspect.isfunction(function):
        _define_function(name, function, definitions)
    else:
        raise ModelError(
            f"A custom kernel uses '{name}', a {type(value).__name__}. It may use modules, constants and "
            "other triton.jit functions."
        )


def _define_function(name: str, function: Callable[..., Any], definitions: dict[str, str]) -> None:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.name, tree.decorator_list = name, []
    definitions[name] = ""  # for now, in case it calls itself
    visible = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    local = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    for used in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - local):
        if used in visible and used not in definitions:
            _define(used, visible[used], definitions)
    del definitions[name]  # it goes after what its annotations and defaults need
    definitions[name] = f"@triton.jit\n{ast.unparse(tree)}\n"
