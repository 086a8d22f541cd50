"""`Dim`: a size that is an integer, or an integer expression of bounded symbols.

An expression is a polynomial with integer coefficients. Its variables, called atoms, are symbols and floor
divisions, minima and maxima of other expressions. Arithmetic gives a canonical form, and an `int` if no
atom is left, so fixed sizes never see this module.

`==` compares those forms: equal expressions have equal values, and unequal ones may still agree at some
sizes. `<` and its kin answer only what the bounds and guards prove, and otherwise raise `NotFixed`, as does
any use as a Python index. `guards.py` turns such a question into a guard.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, Union, overload

Dim = Union[int, "Expr"]
Dims = tuple[Dim, ...]
Atom = Union["Symbol", "Operation"]
Monomial = tuple[Atom, ...]  # in the order in which the atoms were made
Values = Mapping[str, int]  # of symbols, by name
Operator = Literal["//", "min", "max"]

BATCH = "batch"
UNBOUNDED = 1 << 24  # the upper bound of a symbol that has no declared range

_FUNCTIONS: Mapping[Operator, Callable[[int, int], int]] = {"//": int.__floordiv__, "min": min, "max": max}


class NotFixed(Exception):
    """A free size was used where only a number will do."""

    def __init__(self, dim: "Expr") -> None:
        super().__init__(f"it needs a fixed size in place of {dim}")
        self.dim = dim


@dataclass(eq=False)
class Symbol:
    """A free size of an input. Guards may narrow its bounds, which keeps every earlier proof valid."""

    scope: "Scope"
    number: int
    name: str
    low: int
    high: int
    usual: int  # the size of the example, by which guards are decided
    source: tuple[str, int] | None  # an input and its axis that have this size
    holder: str | None = None  # or the int64 scalar that holds it, if the model computes it from the data

    @property
    def dim(self) -> "Expr":
        return Expr({(self,): 1})


@dataclass(eq=False)
class Operation:
    scope: "Scope"
    number: int
    operator: Operator
    left: Dim
    right: Dim
    bounds: tuple[int, int] | None = None  # as they were when first asked for since the last guard
    values: dict[tuple[tuple[str, int], ...], int] = field(default_factory=dict)  # wherever it was evaluated

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left, self.right)


@dataclass(frozen=True)
class Guard:
    """`value >= 0`, or `value == 0` if it is an `equality`."""

    value: "Expr"
    equality: bool
    reason: str


@dataclass(eq=False)
class Scope:
    """The symbols of one build, and all that is assumed about them."""

    guarding: bool = True  # if not, what cannot be proved stays unknown
    symbols: list[Symbol] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    replacements: dict[Atom, Dim] = field(default_factory=dict)  # solved from the equalities
    reasons: dict[str, str] = field(default_factory=dict)  # why each symbol's range was last narrowed
    operations: dict[tuple[Operator, Dim, Dim], Operation] = field(default_factory=dict)
    simplified: dict["Expr", Dim] = field(default_factory=dict)

    def symbol(
        self, name: str, low: int = 1, high: int = UNBOUNDED, usual: int = 1,
        source: tuple[str, int] | None = None, holder: str | None = None,
    ) -> "Expr":  # fmt: skip
        self.symbols.append(Symbol(self, self._next(), name, low, max(high, usual), usual, source, holder))
        return self.symbols[-1].dim

    def operation(self, operator: Operator, left: Dim, right: Dim) -> "Expr":
        key = operator, left, right
        if key not in self.operations:
            self.operations[key] = Operation(self, self._next(), *key)
        return Expr({(self.operations[key],): 1})

    def changed(self) -> None:
        """Forget what was worked out under weaker assumptions."""
        self.simplified.clear()
        for operation in self.operations.values():
            operation.bounds = None

    @property
    def usual(self) -> dict[str, int]:
        return {symbol.name: symbol.usual for symbol in self.symbols}

    def _next(self) -> int:
        return len(self.symbols) + len(self.operations)


class Expr:
    __slots__ = "_hash", "terms"
    __array_ufunc__ = None  # NumPy's integers leave the arithmetic to this class

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0]), reverse=True))
        self._hash = hash(tuple(self.terms.items()))

    @property
    def scope(self) -> Scope:
        return next(iter(self.terms))[0].scope

    @property
    def atom(self) -> "Atom | None":
        """The atom that is the whole expression, if one is."""
        (monomial, coefficient), *others = self.terms.items()
        return monomial[0] if (len(monomial), coefficient, len(others)) == (1, 1, 0) else None

    def __add__(self, other: Dim) -> Dim:
        if not _is_size(other):
            return NotImplemented
        total = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if not _is_size(other):
            return NotImplemented
        total: dict[Monomial, int] = {}
        for ours, a in self.terms.items():
            for theirs, b in terms_of(other).items():
                monomial = tuple(sorted(ours + theirs, key=lambda atom: atom.number)) if theirs else ours
                total[monomial] = total.get(monomial, 0) + a * b
        return from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __le__(self, other: Dim) -> bool:
        return _proved(other - self)

    def __ge__(self, other: Dim) -> bool:
        return _proved(self - other)

    def __lt__(self, other: Dim) -> bool:
        return _proved(other - self - 1)

    def __gt__(self, other: Dim) -> bool:
        return _proved(self - other - 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __index__(self) -> int:
        raise NotFixed(self)

    def __repr__(self) -> str:
        return spelled(self)


def _is_size(operand: object) -> bool:
    """Any other operand, such as an index in a kernel, does the arithmetic itself."""
    return isinstance(operand, Expr) or hasattr(operand, "__int__")


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def fixed(dim: Dim) -> int:
    """The size as a number. Raises `NotFixed` if it is free."""
    if isinstance(dim, Expr):
        raise NotFixed(dim)
    return dim


def all_fixed(dims: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(fixed, dims))


def is_free(*dims: Dim) -> bool:
    return any(isinstance(dim, Expr) for dim in dims)


def symbols_of(*dims: Dim) -> frozenset[Symbol]:
    atoms = {atom for dim in dims for monomial in terms_of(dim) for atom in monomial}
    return frozenset().union(*(atom.symbols if isinstance(atom, Operation) else {atom} for atom in atoms))


def substituted(dim: Dim, value: Callable[[Atom], Dim]) -> Dim:
    """The polynomial with `value(atom)` in place of each of its atoms."""
    total: Dim = 0
    for monomial, coefficient in terms_of(dim).items():
        total = total + product(map(value, monomial)) * coefficient
    return total


def applied(operator: Operator, left: Dim, right: Dim) -> Dim:
    return left // right if operator == "//" else (minimum if operator == "min" else maximum)(left, right)


def evaluate(dim: Dim, values: Values) -> int:
    """The size for these values of the symbols. A symbol that is left out has its usual value."""
    if not isinstance(dim, Expr):
        return dim
    total, point = 0, tuple(values.items())
    for monomial, term in dim.terms.items():
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values.get(atom.name, atom.usual)
                continue
            if point not in atom.values:
                operands = evaluate(atom.left, values), evaluate(atom.right, values)
                atom.values[point] = _FUNCTIONS[atom.operator](*operands)
            term *= atom.values[point]
        total += term
    return total


def shape_at(shape: Iterable[Dim], values: Values) -> tuple[int, ...]:
    return tuple(evaluate(dim, values) for dim in shape)


def usual(dim: Dim) -> int:
    return evaluate(dim, {})


def per_sample(dim: Dim) -> int:
    """The size at batch 1, with every other symbol at its usual value."""
    return evaluate(dim, {BATCH: 1})


def spelled(dim: Dim, name: Callable[[Atom], str] | None = None) -> str:
    """The size in Python's syntax. `name` gives the text of each atom."""
    text = ""
    for monomial, coefficient in terms_of(dim).items():
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
        factors += map(name or _spelled_atom, monomial)
        text += ((" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)) + "*".join(
            factors
        )
    return text


def spelled_operation(operation: Operation, name: Callable[[Atom], str] | None = None) -> str:
    left, right = spelled(operation.left, name), spelled(operation.right, name)
    if operation.operator != "//":
        return f"{operation.operator}({left}, {right})"
    return "({}//{})".format(*(text if text.isalnum() else f"({text})" for text in (left, right)))


def _spelled_atom(atom: Atom) -> str:
    return atom.name if isinstance(atom, Symbol) else spelled_operation(atom)


def _rank(monomial: Monomial) -> tuple[int, list[int]]:
    """A monomial order, as polynomial division needs: by degree, then by the atoms."""
    return len(monomial), [atom.number for atom in reversed(monomial)]


# Division


def quotient(dividend: Dim, divisor: Dim) -> "Dim | None":
    """The exact quotient, if the one polynomial divides the other."""
    if divisor == 0:
        return None
    (leading, factor), *_ = terms_of(divisor).items()
    total: Dim = 0
    while dividend != 0:
        (monomial, coefficient), *_ = terms_of(dividend).items()
        rest = list(monomial)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % factor:
            return None
        term = from_terms({tuple(rest): coefficient // factor})
        total, dividend = total + term, dividend - term * divisor
    return total


def content(dim: Dim) -> int:
    """The largest integer that divides the size as a polynomial."""
    return math.gcd(*terms_of(dim).values())


@overload
def ceil_divide(dividend: int, divisor: int) -> int: ...
@overload
def ceil_divide(dividend: Dim, divisor: Dim) -> Dim: ...
def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        if (exact := quotient(dividend, divisor)) is not None:
            return exact
        if at_most(0, dividend) and at_most(dividend + 1, divisor):
            return 0
        return divisor.scope.operation("//", dividend, divisor)
    divisor = int(divisor)
    if not isinstance(dividend, Expr):
        return dividend // divisor
    if divisor < 0:
        return -dividend // -divisor
    if all(coefficient < 0 for monomial, coefficient in dividend.terms.items() if monomial):
        return -ceil_divide(-dividend, divisor)
    whole = from_terms({monomial: factor // divisor for monomial, factor in dividend.terms.items()})
    rest = {monomial: factor % divisor for monomial, factor in dividend.terms.items()}
    common = math.gcd(divisor, *(factor for monomial, factor in rest.items() if monomial))
    remainder, divisor = from_terms({m: factor // common for m, factor in rest.items()}), divisor // common
    if not isinstance(remainder, Expr):
        return whole
    for monomial, factor in remainder.terms.items():
        match monomial, factor:
            case (Operation(operator="//", right=int(inner)) as atom,), 1:  # two strides make one
                others = remainder - Expr({monomial: 1})
                return whole + (atom.left + others * inner) // (inner * divisor)
    low, high = (end // divisor for end in bounds(remainder))
    return whole + (low if low == high else remainder.scope.operation("//", remainder, divisor))


# Bounds and proofs


def minimum(first: Dim, second: Dim) -> Dim:
    return _extreme("min", first, second)


def maximum(first: Dim, second: Dim) -> Dim:
    return _extreme("max", first, second)


def _extreme(operator: Operator, first: Dim, second: Dim) -> Dim:
    if at_most(first, second):
        return first if operator == "min" else second
    if at_most(second, first):
        return second if operator == "min" else first
    difference = first - second
    assert isinstance(difference, Expr)
    ordered = (first, second) if next(iter(difference.terms.values())) > 0 else (second, first)
    return difference.scope.operation(operator, *ordered)


def bounds(dim: Dim) -> tuple[int, int]:
    """A lower and an upper bound, by interval arithmetic."""
    low = high = 0
    for monomial, coefficient in terms_of(dim).items():
        ends = coefficient, coefficient
        for atom in monomial:
            corners = [a * b for a in ends for b in _atom_bounds(atom)]
            ends = min(corners), max(corners)
        low, high = low + ends[0], high + ends[1]
    return low, high


def upper(dim: Dim) -> int:
    return bounds(dim)[1]


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if atom.bounds is None:
        left, right = bounds(atom.left), bounds(atom.right)
        if atom.operator == "//":  # a divisor is positive wherever the build applies
            right = max(right[0], 1), max(right[1], 1)
        corners = [_FUNCTIONS[atom.operator](a, b) for a in left for b in right]
        atom.bounds = min(corners), max(corners)
    return atom.bounds


def at_most(first: Dim, second: Dim) -> bool:
    """Whether `first <= second` is proved for all sizes within the bounds and guards."""
    slack = second - first
    if not isinstance(slack, Expr):
        return slack >= 0
    guards = slack.scope.guards
    return _never_negative(slack) or any(_never_negative(slack - guard.value) for guard in guards)


def _proved(slack: Dim) -> bool:
    if at_most(0, slack):
        return True
    if at_most(slack, -1):
        return False
    assert isinstance(slack, Expr)
    raise NotFixed(slack)


def _never_negative(dim: Dim) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or usual(dim) < 0:
        return low >= 0
    # Intervals forget that an atom has one value in all terms. Two ways to remember it:
    from_lowest = substituted(dim, lambda atom: Expr({(atom,): 1}) + _atom_bounds(atom)[0])
    return min(terms_of(from_lowest).values()) >= 0 or _lowest_without_floors(dim) > -1


def _lowest_without_floors(dim: Dim) -> Fraction:
    """A lower bound that writes each term `x // d` as `(x - r) / d`, with `0 <= r < d`."""
    scale, slack = 1, Fraction(0)
    for monomial, coefficient in terms_of(dim).items():
        match monomial:
            case (Operation(operator="//", right=int(divisor)) as atom,):
                dim = (
                    dim - Expr({monomial: coefficient * scale})
                ) * divisor + atom.left * coefficient * scale
                scale, slack = scale * divisor, slack + Fraction(max(coefficient, 0) * (divisor - 1), divisor)
    return Fraction(bounds(dim)[0], scale) - slack
