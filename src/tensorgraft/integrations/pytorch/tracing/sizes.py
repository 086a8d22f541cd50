"""The symbolic sizes of a trace, and its shape guards as `Conditions`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import sympy
import torch

from tensorgraft.integrations.pytorch import internals
from tensorgraft.runtime.conditions import is_readable, size_text
from tensorgraft.runtime.inputs import Shape

Dim: TypeAlias = int | torch.SymInt
Sizes = Mapping[sympy.Symbol, int]
ShapeTexts = Sequence[Sequence[str]]  # shapes in the syntax of `runtime/conditions.py`

_PREFIXES = re.compile(r"\b(math\.|torch\._?sym_)(?=\w+\()")


def expression(dim: Dim) -> sympy.Expr:
    return internals.symbolic(dim, "expr") if isinstance(dim, torch.SymInt) else sympy.Integer(dim)


def is_free(dim: Dim) -> bool:
    return not expression(dim).is_number


def free_axes(shape: Sequence[Dim]) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if is_free(dim)]


def evaluate(shape: Sequence[Dim], sizes: Sizes) -> Shape:
    numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    return tuple(int(expression(dim).xreplace(numbers)) for dim in shape)


def resized(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """The tensor cropped or tiled to a shape. An empty one gives zeros."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def traced_sizes(traced: Sequence[Sequence[Dim]]) -> dict[sympy.Symbol, int]:
    """The size that each symbol had while it was traced."""
    symbols = (dim for dim in _symbolic(traced) if expression(dim).is_Symbol)
    return {expression(dim): internals.symbolic(dim, "hint") for dim in symbols}


def shape_text(name: str, shape: Sequence[Dim]) -> list[str]:
    """An input's shape in the syntax of conditions."""
    return [size_text(name, axis) if is_free(dim) else str(expression(dim)) for axis, dim in enumerate(shape)]


def at_least_two(text: str) -> str:
    """PyTorch assumes that free sizes are at least 2. `small_sizes.py` covers the smaller ones."""
    return f"max(2, {text})"


def plain(text: str) -> str:
    """PyTorch's text of a formula, with the functions under their bare names."""
    return _PREFIXES.sub("", text)


class GuardPrinter(internals.PythonPrinter):
    """Prints a trace's guards as conditions, given its inputs' shapes as symbols and as text."""

    def __init__(self, traced: Sequence[Sequence[Dim]], texts: ShapeTexts) -> None:
        super().__init__()
        self._traced = traced
        self._dims = [
            (expression(dim), at_least_two(text) if is_free(dim) else text)
            for both in zip(traced, texts, strict=True)
            for dim, text in zip(*both, strict=True)
        ]
        self._unraised = {at_least_two(text): f"({text})" for shape in texts for text in shape}
        self._symbols = {dim: text for dim, text in reversed(self._dims) if dim.is_Symbol}

    def shape(self, shape: Sequence[Dim]) -> list[str]:
        return [self._text(expression(dim)) for dim in shape]

    def assumptions(self) -> Iterator[str]:
        """The conditions under which the trace holds. One that cannot be written fixes its sizes instead."""
        sizes = traced_sizes(self._traced)
        for dim, text in self._dims:
            if dim.free_symbols <= sizes.keys() and (own := self._text(dim)) != text:
                yield (
                    f"{text} == {own}" if dim.is_Symbol or dim.is_number else self._exact(f"{text} == {own}")
                )
        for guard in self._guards():
            if guard.free_symbols and guard.free_symbols <= sizes.keys():  # others are on strides or data
                if is_readable(text := self._text(guard)):
                    yield text
                else:
                    yield from sorted(f"{self._symbols[s]} == {sizes[s]}" for s in guard.free_symbols)

    def _exact(self, text: str) -> str:
        """A size that is a formula of others, as a mask's is of a past length, is so below 2 as well."""
        for raised, own in self._unraised.items():
            text = text.replace(raised, own)
        return text

    def _guards(self) -> Iterator[sympy.Basic]:
        if not (dims := _symbolic(self._traced)):
            return
        shape_env = internals.symbolic(dims[0], "shape_env")
        for symbol in self._symbols:
            bounds = internals.value_range(shape_env, symbol)
            if bounds.lower > 2:
                yield sympy.Ge(symbol, bounds.lower)
            if bounds.upper.is_Integer:
                yield sympy.Le(symbol, bounds.upper)
        yield from internals.guards(shape_env)

    def _text(self, formula: sympy.Basic) -> str:
        return plain(self.doprint(formula))

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self._symbols[symbol]


def _symbolic(shapes: Sequence[Sequence[Dim]]) -> list[torch.SymInt]:
    return [dim for shape in shapes for dim in shape if isinstance(dim, torch.SymInt)]
