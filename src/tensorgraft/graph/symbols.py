"""A symbol for each size that a model's inputs leave free, and what a build has come to assume of them."""

import itertools
import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tensorgraft.runtime.inputs import Shape, Shapes
from tensorgraft.runtime.variant import UNNAMED, Spec, Variant
from tensorgraft.shapes.dim import BATCH, Dim, Dims, Guard, Scope, Symbol, from_terms, symbols_of, terms_of
from tensorgraft.shapes.evaluator import RESERVED
from tensorgraft.shapes.guards import with_fixed_symbols

Ranges = Mapping[str, tuple[Shape, Shape]]  # the smallest and largest shapes of each input that declares them


def batched_inputs(inputs: Sequence[Spec], shapes: Shapes) -> list[str]:
    """The inputs whose first dimension is the free batch: the first that has one, and those as long."""
    if len(inputs) == 1 and inputs[0].shape is None:  # a dense network takes samples of any rank
        return [inputs[0].name] if len(shapes.get(inputs[0].name, ())) > 1 else []
    inner = {dim for spec in inputs for dim in (spec.shape or ())[1:]} - {UNNAMED}
    free = [
        spec.name
        for spec in inputs
        if spec.shape and isinstance(spec.shape[0], str) and spec.shape[0] not in inner
    ]
    return [name for name in free if shapes[name][0] == shapes[free[0]][0]]


@dataclass(frozen=True, eq=False)
class SymbolicInputs:
    specs: tuple[Spec, ...]  # as the model declares them
    scope: Scope
    shapes: Mapping[str, Dims]

    @classmethod
    def of(
        cls,
        specs: Sequence[Spec],
        example: Shapes,
        ranges: Ranges | None = None,
        *,
        fixed_batch: bool = False,
    ) -> "SymbolicInputs":
        """Sizes of different inputs share a symbol if they have one name in the file and one size here.

        Those of one input never do: an image's height and width often have one name. A declared range that
        the example lies outside of is ignored, and so is the batch's, unless it is a `fixed_batch`.
        """
        scope, batched = Scope(), batched_inputs(specs, example)
        groups: dict[object, list[tuple[str, int]]] = {}
        shapes: dict[str, list[Dim]] = {
            s.name: list(example[s.name]) for s in specs if s.dtype != "object" or s.shape
        }
        for spec in (spec for spec in specs if spec.name in shapes):
            given = example[spec.name]
            declared = (UNNAMED,) * len(given) if spec.shape is None else spec.shape
            for axis, dim in enumerate(declared[: len(given)]):
                if isinstance(dim, str):
                    shared = (dim, given[axis], declared[:axis].count(dim)) if dim != UNNAMED else None
                    key: object = (
                        BATCH if not axis and spec.name in batched else shared or (None, spec.name, axis)
                    )
                    groups.setdefault(key, []).append((spec.name, axis))
        for key, places in groups.items():
            (name, axis), known = places[0], ranges or {}
            size = example[name][axis]
            bounds = [
                (known[n][0][a], known[n][1][a])
                for n, a in places
                if n in known and len(known[n][0]) > a and known[n][0][a] <= size <= known[n][1][a]
            ]
            if key == BATCH and not fixed_batch:
                bounds = []
            limits = {"low": min(bounds)[0], "high": max(high for _, high in bounds)} if bounds else {}
            if limits and limits["low"] == limits["high"]:
                continue
            stem = key[0] or f"{name}_{axis}" if isinstance(key, tuple) else None
            symbol = scope.symbol(
                BATCH if stem is None else _identifier(stem, scope),
                usual=size,
                source=places[0],
                holder=None,
                **({"low": int(key == BATCH)} | limits),
            )
            for name, axis in places:
                shapes[name][axis] = symbol
        return cls(tuple(specs), scope, {name: tuple(shape) for name, shape in shapes.items()})

    @property
    def free(self) -> list[Symbol]:
        """The inputs' symbols that no guard has fixed."""
        return [symbol for symbol in self.scope.symbols if symbol.low < symbol.high and not symbol.holder]

    def served(self) -> Variant:
        """A variant with no steps, which tells the shapes that the guards so far allow."""
        symbols = {symbol.name: symbol for symbol in self.free}

        def named(dim: Dim) -> int | str:
            (symbol,) = symbols_of(dim) or (None,)
            return int(dim) if symbol is None else symbol.name if symbol.name in symbols else symbol.low

        inputs = (
            replace(spec, shape=tuple(map(named, self.shapes[spec.name])))
            if spec.name in self.shapes
            else spec
            for spec in self.specs
        )
        ranges = {name: (symbol.low, symbol.high) for name, symbol in symbols.items()}
        return Variant(tuple(inputs), (), ranges, tuple(dict.fromkeys(map(_condition, self.scope.guards))))

    def reasons_fixed(self) -> dict[str, str]:
        """Why each free size that is now fixed had to be, by input and axis."""
        return {
            "{}[{}]".format(*symbol.source): self.scope.reasons.get(symbol.name, "the model needs it")
            for symbol in self.scope.symbols
            if symbol.low == symbol.high and symbol.source
        }


def _identifier(stem: str, scope: Scope) -> str:
    name = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")
    name = name if name[:1].isalpha() else f"size_{name}"
    taken = {BATCH, *RESERVED, *keyword.kwlist, *(symbol.name for symbol in scope.symbols)}
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _condition(guard: Guard) -> str:
    """The guard as a comparison of two sums."""
    terms = terms_of(with_fixed_symbols(guard.value)).items()
    left = from_terms({monomial: factor for monomial, factor in terms if factor > 0})
    right = from_terms({monomial: -factor for monomial, factor in terms if factor < 0})
    return f"{left} {'==' if guard.equality else '>='} {right}"
