"""Guards: facts about free sizes that a build assumes, because the example has them and nothing proves them.

A guard on one symbol narrows its range where it can. Any other is checked at each call's shapes.
"""

import bisect
from collections.abc import Iterable

from tensorgraft.shapes.dim import (
    Atom,
    Dim,
    Expr,
    Guard,
    Operation,
    Symbol,
    applied,
    at_most,
    bounds,
    content,
    evaluate,
    is_free,
    quotient,
    substituted,
    symbols_of,
    terms_of,
    upper,
    usual,
)

_ROUNDS = 3


def simplified(dim: Dim) -> Dim:
    """The size in the one form that the guards so far give to all sizes that they make equal."""
    if not isinstance(dim, Expr):
        return dim
    known = dim.scope.simplified
    if dim not in known:
        known[dim] = _replaced(dim, frozenset(), _ROUNDS)
    return known[dim]


def with_fixed_symbols(dim: Dim) -> Dim:
    """The size with numbers for the symbols that are fixed. Unlike `simplified`, it relies on no guard."""

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return atom.low if atom.low == atom.high else atom.dim
        left, right = with_fixed_symbols(atom.left), with_fixed_symbols(atom.right)
        return (
            atom.scope.operation(atom.operator, left, right)
            if is_free(left, right)
            else applied(atom.operator, left, right)
        )

    return substituted(dim, value)


def _replaced(dim: Dim, expanding: frozenset[Atom], rounds: int) -> Dim:
    """An atom may occur in its own replacement, as in `height = 16*(height//16)`.

    New operations that this makes are replaced in turn, for so many `rounds`.
    """

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol) and atom.low == atom.high:
            return atom.low
        if atom in expanding:
            return Expr({(atom,): 1})
        if atom in atom.scope.replacements:
            return _replaced(atom.scope.replacements[atom], expanding | {atom}, rounds)
        if isinstance(atom, Symbol):
            return Expr({(atom,): 1})
        inner = expanding | {atom}
        left, right = _replaced(atom.left, inner, rounds), _replaced(atom.right, inner, rounds)
        rebuilt = applied(atom.operator, left, right)
        done = not rounds or (left, right) == (atom.left, atom.right)
        return rebuilt if done else _replaced(rebuilt, inner, rounds - 1)

    return substituted(dim, value)


def assume_at_most(first: Dim, second: Dim, reason: str) -> bool:
    """Whether `first <= second` is proved, or holds for the example and is now guarded."""
    slack = simplified(second - first)
    if at_most(0, slack):
        return True
    if not isinstance(slack, Expr) or not slack.scope.guarding or usual(slack) < 0:
        return False
    if not _narrow(slack, reason):
        slack.scope.guards.append(Guard(slack, False, reason))
    slack.scope.changed()
    return True


def decide_at_most(first: Dim, second: Dim, reason: str) -> bool | None:
    """The answer for the example, guarded either way. None if that would take a guard and none is allowed."""
    if assume_at_most(first, second, reason):
        return True
    return False if assume_at_most(second + 1, first, reason) else None


def assume_equal(first: Dim, second: Dim, reason: str) -> bool:
    """Whether the sizes are equal, or are for the example and are now guarded to be.

    From then on `simplified` gives both the same form.
    """
    difference = simplified(first - second)
    if not isinstance(difference, Expr) or not difference.scope.guarding or usual(difference):
        return difference == 0
    for part in _atoms(difference):
        is_choice = isinstance(part, Operation) and part.operator != "//"
        if isinstance(part, Operation) and is_choice and not assume_at_most(part.left, part.right, reason):
            assume_at_most(part.right, part.left, reason)
    if not isinstance(difference := _without_common_factor(simplified(difference)), Expr):
        return True
    scope, atom = difference.scope, _solvable(difference)
    if atom is None:
        fix(symbols_of(difference), reason)
        return True
    if not (_narrow(difference, reason) and _narrow(-difference, reason)):
        scope.guards.append(Guard(difference, True, reason))
    scope.replacements[atom] = value = _solved(difference, atom)
    if isinstance(atom, Symbol):  # its bounds now hold for what replaces it
        _narrow(value - atom.low, reason)
        _narrow(atom.high - value, reason)
    scope.changed()
    return True


def fix(symbols: Iterable[Symbol], reason: str) -> None:
    """Give these symbols the example's values."""
    for symbol in symbols:
        _set_range(symbol, symbol.usual, symbol.usual, reason)


def limit(dim: Dim, most: int, reason: str) -> bool:
    """Lower the symbols' upper bounds until the size cannot exceed `most`. False if the example's does."""
    can_help = isinstance(dim, Expr) and dim.scope.guarding and usual(dim) <= most < upper(dim)
    if can_help and not _narrow(most - dim, reason):
        symbols = sorted(symbols_of(dim), key=lambda symbol: symbol.number)
        while upper(dim) > most and (roomy := [each for each in symbols if each.high > each.usual]):
            widest = max(roomy, key=lambda symbol: symbol.high)
            _set_range(widest, widest.low, max(widest.high // 2, widest.usual), reason)
    return upper(dim) <= most


def _atoms(dim: Dim) -> list[Atom]:
    return [atom for monomial in terms_of(dim) for atom in monomial]


def _without_common_factor(difference: Dim) -> Dim:
    """A polynomial with the same zeros."""
    for atom in _atoms(difference):
        factor = Expr({(atom,): 1})
        if at_most(1, factor) and (rest := quotient(difference, factor)) is not None:
            difference = rest
    return difference // (content(difference) or 1)


def _solvable(difference: Expr) -> Atom | None:
    """The atom to solve `difference == 0` for: a sum before its parts, a symbol, and the latest made."""
    atoms, terms = _atoms(difference), difference.terms
    unsolved = (atom for atom in atoms if atom not in difference.scope.replacements)
    alone = [atom for atom in unsolved if atoms.count(atom) == 1 and abs(terms.get((atom,), 0)) == 1]

    def preference(atom: Atom) -> tuple[bool, bool, int]:
        same_sign = sum(bool(monomial) and factor * terms[atom,] > 0 for monomial, factor in terms.items())
        return same_sign == 1, isinstance(atom, Symbol), atom.number

    def is_stable(atom: Atom) -> bool:
        """False for `a = a//3 + 2`, which would be rewritten without end."""
        atom.scope.replacements[atom] = value = _solved(difference, atom)
        stable = _replaced(value, frozenset(), 0) == value
        del atom.scope.replacements[atom]
        return stable

    return next(filter(is_stable, sorted(alone, key=preference, reverse=True)), None)


def _solved(difference: Expr, atom: Atom) -> Dim:
    return Expr({(atom,): 1}) - difference * difference.terms[atom,]


def _narrow(slack: Dim, reason: str) -> bool:
    """Make `slack >= 0` a bound of its one symbol, if it only rises or only falls with that."""
    symbols = symbols_of(slack)
    direction = _direction(slack) if len(symbols) == 1 else 0
    if not direction:
        return False
    (symbol,) = symbols
    sizes = range(symbol.low, symbol.high + 1)[::direction]
    sizes = sizes[bisect.bisect_left(sizes, 0, key=lambda size: evaluate(slack, {symbol.name: size})) :]
    _set_range(symbol, min(sizes[0], sizes[-1]), max(sizes[0], sizes[-1]), reason)
    return True


def _direction(dim: Dim) -> int:
    """1 if the size never falls as a symbol grows, -1 if it never rises, and 0 if neither is evident."""

    def rises(atom: Atom) -> bool:
        if isinstance(atom, Symbol):
            return True
        parts = [part for part in (atom.left, atom.right) if isinstance(part, Expr)]
        by_number = atom.operator != "//" or not isinstance(atom.right, Expr)
        return by_number and all(_direction(part) == 1 for part in parts)

    signs = {1 if factor > 0 else -1 for monomial, factor in terms_of(dim).items() if monomial}
    factors = (atom for monomial in terms_of(dim) if len(monomial) > 1 for atom in monomial)
    positive = all(bounds(Expr({(atom,): 1}))[0] >= 0 for atom in factors)
    return signs.pop() if len(signs) == 1 and positive and all(map(rises, _atoms(dim))) else 0


def _set_range(symbol: Symbol, low: int, high: int, reason: str) -> None:
    if high < symbol.high or low > max(symbol.low, 1):
        symbol.scope.reasons[symbol.name] = reason
    symbol.low, symbol.high = low, high
    symbol.scope.changed()
