"""Finding the least work to raise to a higher precision, in few trials.

Rounding errors of different layers are independent, so their squares, called harm here, add up.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

T = TypeVar("T")

_LOPSIDED = 0.8  # the share of a run's harm in one half that points to a culprit
_CULPRIT = 0.25  # of all the harm, under which no run is taken to hold one
_TRIFLING = 0.01  # a share of the cost or of the harm that is not worth a trial
_MOST_ROLES, _REPEATED = 6, 8  # roles, and the layers that must have one
_MOST_GUESSES = 3  # before bisection takes over


def by_role(roles: Mapping[T, object]) -> list[list[T]]:
    """The layers of each of the commonest roles, and then the others, all in running order."""
    common = [role for role, count in Counter(roles.values()).most_common(_MOST_ROLES) if count >= _REPEATED]
    groups = [[layer for layer in roles if roles[layer] == role] for role in common]
    return list(filter(None, [*groups, [layer for layer in roles if roles[layer] not in common]]))


def harms(
    groups: Sequence[Sequence[T]],
    priors: Mapping[T, float],
    costs: Mapping[T, float],
    harm: Callable[[Sequence[T]], float],
    trials: float,
) -> Iterator[tuple[T, float]]:
    """Each layer's harm. `harm` measures that of some layers, and `priors` guess it.

    Each group starts as one run of layers, and the most harmful run is halved until it is one layer. So a
    culprit takes a number of trials that is logarithmic in the depth, and those are free. Once so many other
    `trials` are spent, each run's harm is shared out by the priors.
    """
    layers, largest = [layer for group in groups for layer in group], 0.0
    starts = accumulate(map(len, groups), initial=0)
    runs = sorted((-harm(group), len(group), start) for group, start in zip(groups, starts, strict=False))
    culpable = _CULPRIT * sum(-run[0] for run in runs if run[0] > -math.inf)
    while runs:
        negated, length, start = heapq.heappop(runs)
        whole, run = -negated, layers[start : start + length]
        settled = whole <= _TRIFLING * largest or trials <= 0 or _cost(run, costs) < _TRIFLING
        if length == 1 or (settled and whole < math.inf):
            total = sum(priors[layer] for layer in run)
            yield from ((x, whole * (priors[x] / total if priors[x] else 1 / length)) for x in run)
            largest = max(largest, whole / length if whole < math.inf else 0)
            continue
        half = length // 2
        first = harm(run[:half])
        # A difference is lost in the noise when the first half has most of the harm.
        second = whole - first if first < _LOPSIDED * whole < math.inf else harm(run[half:])
        trials -= whole < math.inf and max(first, second) <= max(_LOPSIDED * whole, culpable)
        heapq.heappush(runs, (-first, half, start))
        heapq.heappush(runs, (-second, length - half, start + half))


def cheapest(
    harm: Mapping[T, float],
    costs: Mapping[T, float],
    strain: Callable[[Sequence[T]], float],
    aim: float,
    sufficient: Sequence[T] = (),
) -> list[T] | None:
    """The layers to raise, by harm for their cost, to bring `strain` down to `aim`. None if all will not.

    The square of the strain follows the harm that is left, so each trial predicts where to try next. Strains
    are noisy, so if some layers are known to be `sufficient`, only those are searched.
    """
    ranked = list(dict.fromkeys([*sufficient, *by_worth(harm, costs)]))
    left = [*accumulate((harm[layer] for layer in reversed(ranked)), initial=0.0)][::-1]
    too_few, enough, last, guesses = 0, len(sufficient) or len(ranked) + 1, 0, 0
    while enough - too_few > 1 and (enough > len(ranked) or _cost(ranked[too_few:enough], costs) > _TRIFLING):
        count = (too_few + enough) // 2
        if guesses < _MOST_GUESSES and (seen := strain(ranked[:last])) > 0:
            wanted = left[last] * (aim / seen) ** 2 if left[last] < math.inf else math.nextafter(math.inf, 0)
            count = next(count for count, rest in enumerate(left) if rest <= wanted)
        last, guesses = min(max(count, too_few + 1), enough - 1), guesses + 1
        too_few, enough = (too_few, last) if strain(ranked[:last]) <= aim else (last, enough)
    if enough > len(ranked):
        return None
    # A layer may have come early only by being cheap.
    chosen = ranked[:enough]
    finite = sum(harm[layer] for layer in chosen if harm[layer] < math.inf)
    infinite = any(harm[layer] == math.inf for layer in chosen)
    needed = [x for x in chosen if harm[x] == math.inf or (not infinite and harm[x] > _TRIFLING * finite)]
    return needed if needed != chosen and strain(needed) <= aim else chosen


def by_worth(harm: Mapping[T, float], costs: Mapping[T, float]) -> list[T]:
    return sorted(harm, key=lambda layer: -harm[layer] / costs[layer])


def _cost(layers: Sequence[T], costs: Mapping[T, float]) -> float:
    return sum(costs[layer] for layer in layers)
