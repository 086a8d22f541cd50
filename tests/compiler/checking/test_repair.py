import math

import pytest

from tensorgraft.compiler.checking.repair import by_role, cheapest, harms


def search(truth, budget, costs=None, allowed=math.inf):
    """The layers to raise so that the harm of the rest is within the budget, and the number of trials."""
    trials, everything = [], range(len(truth))
    costs = dict(enumerate(costs or [1 / len(truth)] * len(truth)))

    def harm(layers):
        trials.append(layers)
        return sum(truth[layer] for layer in layers)

    found = dict(harms([everything], dict.fromkeys(everything, 1.0), costs, harm, allowed))
    chosen = cheapest(found, costs, lambda raised: math.sqrt(harm(set(everything) - set(raised)) / budget), 1)
    return chosen and sorted(chosen), len({frozenset(layers) for layers in trials})


@pytest.mark.parametrize("damage", [100, math.inf])
@pytest.mark.parametrize("culprits", [[0], [37], [5, 6, 63]])
def test_culprits_among_many_layers_are_found_in_few_trials(culprits, damage):
    raised, trials = search([damage if layer in culprits else 0.1 for layer in range(64)], 10, allowed=4)
    assert raised == culprits
    assert trials <= 18 * len(culprits)


def test_a_spread_error_raises_the_worst_layers():
    assert search([3, 1, 4, 1, 5, 9, 2, 6], 11)[0] == [4, 5, 7]


def test_two_cheap_layers_are_raised_before_a_dear_one_that_does_more_harm():
    assert search([3, 5, 3], 5.5, costs=[0.1, 0.8, 0.1])[0] == [0, 2]


def test_a_harmless_layer_is_not_raised_for_being_cheap():
    assert search([0.01, 5, 0.1], 1, costs=[0.0001, 0.5, 0.5])[0] == [1]


def test_noisy_trials_never_lead_past_layers_that_are_known_to_be_enough():
    harm, costs = {layer: 20 - layer for layer in range(20)}, dict.fromkeys(range(20), 0.05)
    known = [0, 1, 2, 3, 5]

    def strain(raised):
        return 0.9 if list(raised) == known or len(raised) > 15 else 1.1

    assert len(cheapest(harm, costs, strain, 1)) == 16
    assert cheapest(harm, costs, strain, 1, known) == known


def test_there_is_no_repair_if_raising_everything_fails():
    assert cheapest({"a": 1, "b": 2}, {"a": 0.5, "b": 0.5}, lambda raised: 2, 1) is None


def test_once_the_trials_are_spent_a_runs_harm_is_shared_by_the_guesses():
    truth, costs = dict(zip("abcd", [1, 1, 2, 2], strict=True)), dict.fromkeys("abcd", 0.25)
    found = harms(["abcd"], {"a": 1, "b": 3, "c": 1, "d": 1}, costs, lambda run: sum(map(truth.get, run)), 1)
    assert dict(found) == {"a": 0.5, "b": 1.5, "c": 2, "d": 2}


def test_one_trial_for_each_role_shows_which_layer_of_a_block_is_sensitive():
    truth = [1, 9, 2] * 8
    roles = {layer: layer % 3 for layer in range(24)}
    priors, costs = dict.fromkeys(roles, 1.0), dict.fromkeys(roles, 1 / 24)
    found = harms(by_role(roles), priors, costs, lambda run: sum(truth[layer] for layer in run), 0)
    assert dict(found) == dict(enumerate(truth))
