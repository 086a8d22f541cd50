"""Finding the fewest layers to raise to a higher precision. All trials are simulated."""

import heapq
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tensorgraft.progress import track

T = TypeVar("T")

_MOST_RECONSIDERED = 8
_LOPSIDED = 0.9  # the share of a run's harm in one half that points to a culprit


def most_harmful_first(
    layers: Sequence[T], harm: Callable[[Sequence[T]], float], trials: float = math.inf
) -> Iterator[T]:
    """The layers in order of `harm`, the error when only the given ones have the low precision.

    The most harmful run of layers is halved until it is one layer, so finding a single culprit takes a
    number of trials logarithmic in the depth. An error that is spread over many layers would take far more:
    once so many `trials` have found harm in both halves, the runs come as they are.
    """
    runs = [(0.0, len(layers), 0)] if layers else []
    while runs and trials > 0:
        _, length, start = heapq.heappop(runs)
        if length == 1:
            yield layers[start]
            continue
        halves = (start, length // 2), (start + length // 2, length - length // 2)
        harms = [harm(layers[first : first + count]) for first, count in halves]
        for found, (first, count) in zip(harms, halves, strict=True):
            heapq.heappush(runs, (-found, count, first))
        if max(harms) <= _LOPSIDED * sum(harms) < math.inf:
            trials -= len(halves)
    for _, length, start in sorted(runs, key=lambda run: run[0] / run[1]):
        yield from layers[start : start + length]


def fewest(ranked: Iterator[T], passes: Callable[[Sequence[T]], bool]) -> list[T]:
    """A short start of `ranked` that passes, less any layer that it can do without; all if none passes."""
    chosen: list[T] = []
    too_few = 0
    ranked = iter(track(ranked, "Finding sensitive layers"))
    while more := list(itertools.islice(ranked, max(1, len(chosen) // 3))):
        too_few = len(chosen)
        chosen += more
        if passes(chosen):
            break
    counts = range(too_few + 1, len(chosen))
    chosen = chosen[: counts.start + bisect_left(counts, True, key=lambda count: passes(chosen[:count]))]
    if len(chosen) <= _MOST_RECONSIDERED:
        for layer in chosen[-2::-1]:
            if passes(others := [other for other in chosen if other != layer]):
                chosen = others
    return chosen
