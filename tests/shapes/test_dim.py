"""Random expressions of sizes, against the same arithmetic on integers."""

import itertools
import operator
import random

import pytest

from tensorgraft.ir.terms import INT32, Position, Term
from tensorgraft.shapes.dim import NotFixed, Scope, at_most, bounds, evaluate, is_free, maximum, minimum
from tensorgraft.shapes.evaluator import compiled
from tensorgraft.shapes.formulas import Formulas
from tensorgraft.shapes.guards import assume_at_most, assume_equal, limit, simplified

POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(1, 13), range(7))]
PAIRS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (minimum, min), (maximum, max)]


def expressions(seed, count=10):
    """A scope, and sizes in it, each with its value at every point."""
    rng, scope = random.Random(seed), Scope()
    a, b = (
        scope.symbol("a", 1, 12, usual=rng.randint(1, 12)),
        scope.symbol("b", 0, 6, usual=rng.randint(0, 6)),
    )
    made = [(a, [p["a"] for p in POINTS]), (b, [p["b"] for p in POINTS])]
    for _ in range(count):
        number = rng.randint(1, 4)
        constant = number, [number] * len(POINTS)
        if rng.random() < 0.4:
            ours = theirs = rng.choice([operator.floordiv, operator.mod])
            right = rng.choice([constant, constant, made[0]])
        else:
            (ours, theirs), right = rng.choice(PAIRS), rng.choice([constant, rng.choice(made)])
        left = rng.choice(made)
        made.append((ours(left[0], right[0]), list(map(theirs, left[1], right[1]))))
    return scope, made


@pytest.mark.parametrize("seed", range(40))
def test_values_bounds_proofs_and_formulas_agree_with_integers(seed):
    made = expressions(seed)[1]
    for dim, values in made:
        assert [evaluate(dim, point) for point in POINTS] == values
        assert bounds(dim)[0] <= min(values) <= max(values) <= bounds(dim)[1]
        if is_free(dim):
            formulas = Formulas()
            index, function = formulas.index(dim), compiled(("a", "b"), tuple(formulas.texts))
            assert [function(**point)[index] for point in POINTS] == values
    for (first, smaller), (second, larger) in itertools.permutations(made, 2):
        assert not at_most(first, second) or all(map(operator.le, smaller, larger))


@pytest.mark.parametrize("seed", range(40))
def test_what_is_assumed_holds_wherever_the_ranges_and_guards_do(seed):
    (scope, made), rng = expressions(seed), random.Random(seed)
    assumed = []
    for assume, holds in [(assume_equal, operator.eq), (assume_at_most, operator.le)] * 2:
        (first, left), (second, right) = rng.sample(made, 2)
        gap = evaluate(first - second, {})
        assert assume(first, second + gap, "a test")
        assumed.append([holds(x, y + gap) for x, y in zip(left, right, strict=True)])
    for index, point in enumerate(POINTS):
        slacks = ((evaluate(guard.value, point), guard.equality) for guard in scope.guards)
        inside = all(symbol.low <= point[symbol.name] <= symbol.high for symbol in scope.symbols)
        served = inside and all(slack == 0 if equality else slack >= 0 for slack, equality in slacks)
        assert served or point != scope.usual
        if served:
            assert all(truths[index] for truths in assumed)
            assert all(evaluate(simplified(dim), point) == values[index] for dim, values in made)


def test_strides_compose_and_a_guard_makes_a_skip_connection_fit():
    height = Scope().symbol("height", usual=32)
    assert ((height + 1) // 2 + 1) // 2 == (height + 3) // 4
    assert assume_equal(height // 2 * 2, height, "a skip connection")
    assert simplified(height // 2 * 2) == simplified(height)


def test_a_free_size_is_no_python_number():
    length = Scope().symbol("length", usual=9)
    assert length > 0
    for use in (range, lambda size: size > 5):
        with pytest.raises(NotFixed, match="length"):
            use(length)
    assert limit(3 * length, 100, "a table")
    assert bounds(length) == (1, 33)


@pytest.mark.parametrize("text", ["a.real", "open(a)", "c", "[a]", "a +", "shape['x'][0]"])
def test_the_evaluator_takes_nothing_but_arithmetic_on_its_parameters(text):
    with pytest.raises(ValueError, match="not a formula"):
        compiled(("a",), (text,))


def test_another_kind_of_operand_does_the_arithmetic_itself():
    length, index = Scope().symbol("length"), Position(INT32, 4)
    assert all(isinstance(term, Term) for term in (length + index, length - index, length * index))
