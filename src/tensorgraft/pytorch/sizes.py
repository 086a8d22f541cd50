"""The free dimensions of a traced graph, and what the trace assumed of them."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import sympy
import torch

from tensorgraft.runtime.inputs import Shape

Dim: TypeAlias = int | torch.SymInt
Sizes = Mapping[sympy.Symbol, int]


def expression(dim: Dim) -> sympy.Expr:
    return dim.node.expr if isinstance(dim, torch.SymInt) else sympy.Integer(dim)


def is_free(dim: Dim) -> bool:
    return not expression(dim).is_number


def evaluate(shape: Sequence[Dim], sizes: Sizes) -> Shape:
    return tuple(int(_at(expression(dim), sizes)) for dim in shape)


def bind(traced: Sequence[Sequence[Dim]], shapes: Sequence[Shape]) -> Sizes | None:
    """The sizes of the symbols, if the trace holds for inputs of these shapes.

    A trace knows nothing of free sizes below 2, which are judged as 2. The caller must have seen to those.
    """
    if list(map(len, traced)) != list(map(len, shapes)):
        return None
    pairs = [pair for both in zip(traced, shapes, strict=True) for pair in zip(*both, strict=True)]
    pairs = [(dim, max(size, 2) if is_free(dim) else size) for dim, size in pairs]
    sizes = {expression(dim): size for dim, size in pairs if expression(dim).is_Symbol}
    conditions = [sympy.Eq(expression(dim), size) for dim, size in pairs]
    if tracer := next((dim.node.shape_env for dim, _ in pairs if isinstance(dim, torch.SymInt)), None):
        conditions += [tracer.replace(guard.expr) for guard in tracer.guards]
        checks = tracer.deferred_runtime_asserts.get(None, ())
        conditions += [tracer.replace(check.expr) for check in checks]
        if not all(size in tracer.var_to_range[symbol] for symbol, size in sizes.items()):
            return None
    return None if any(_at(condition, sizes) is sympy.false for condition in conditions) else sizes


def _at(formula: sympy.Basic, sizes: Sizes) -> sympy.Basic:
    """Many times quicker than `subs`."""
    return formula.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()})
