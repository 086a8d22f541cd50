import math

import pytest

from tensorgraft.compiler.checking.repair import fewest, most_harmful_first


def search(harms, budget):
    trials = []

    def harm(layers):
        trials.append(layers)
        return sum(harms[layer] for layer in layers)

    everything = range(len(harms))
    ranked = most_harmful_first(everything, harm)
    return sorted(fewest(ranked, lambda raised: harm(set(everything) - set(raised)) <= budget)), len(trials)


@pytest.mark.parametrize("damage", [100, math.inf])
@pytest.mark.parametrize("culprits", [[0], [37], [5, 6, 63]])
def test_culprits_among_many_layers_are_found_in_few_trials(culprits, damage):
    raised, trials = search([damage if layer in culprits else 0.1 for layer in range(64)], 10)
    assert raised == culprits
    assert trials <= (13 if len(culprits) == 1 else 64)


def test_a_spread_error_raises_the_worst_layers():
    assert search([3, 1, 4, 1, 5, 9, 2, 6], 11)[0] == [4, 5, 7]


def test_a_layer_that_was_ranked_too_high_is_lowered_again():
    assert fewest(iter("abcd"), lambda raised: "c" in raised) == ["c"]


def test_everything_is_raised_if_nothing_less_will_do():
    assert fewest(iter("abcde"), lambda raised: len(raised) == 5) == list("abcde")


def test_once_the_trials_are_spent_runs_come_by_their_harm_for_each_layer():
    harms, trials = [1, 1, 1, 1, 2, 2, 9, 2], []

    def harm(layers):
        trials.append(layers)
        return sum(harms[layer] for layer in layers)

    assert list(most_harmful_first(range(8), harm, trials=4)) == [6, 7, 4, 5, 0, 1, 2, 3]
    assert len(trials) == 4


def test_trials_that_close_in_on_a_culprit_are_not_counted():
    ranked = most_harmful_first(
        range(64), lambda run: sum(100 if x in (9, 50) else 0.1 for x in run), trials=4
    )
    assert sorted([next(ranked), next(ranked)]) == [9, 50]
