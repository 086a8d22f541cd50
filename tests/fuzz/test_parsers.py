"""A short, seeded walk through each fuzz target. `python -m tests.fuzz` is the long one."""

import random
from functools import partial

import pytest

from tests.fuzz.mutation import mutate, scramble
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_mutated_file_is_read_or_refused(name, tmp_path):
    target, chance = TARGETS[name], random.Random(0)
    accepted = target.seeds(tmp_path)
    assert all(target.check(seed, tmp_path) for seed in accepted)
    outcomes = set()
    for _ in range(400):
        data = mutate(chance.choice(accepted), chance, partial(scramble, random=chance), target.words)
        outcomes.add(outcome := target.check(data, tmp_path))
        accepted += [data] * outcome
    assert outcomes == {True, False}
