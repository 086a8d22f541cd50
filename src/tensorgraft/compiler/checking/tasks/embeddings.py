"""Vectors that are compared with each other: their directions count, and which lie nearest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tensorgraft.compiler.checking.tasks.task import Answers, Limits, Measure, OfOneOutput, Reals, ratio, rows
from tensorgraft.compiler.checking.tasks.values import Errors

_DIRECTION = Limits(0.09, 0.01, 0.002)  # the first is a cosine of 0.996
_NEIGHBOURS = Limits(0.04, 0.02, 0.01)
_FEWEST_VECTORS, _MOST_VECTORS = 8, 512
_CROWD = 128  # vectors, among which neighbours are sought
_SMOOTHING = 8  # how many counted neighbours the estimate is worth for each vector
_NEAREST = 4  # of each vector, whose spacing stands for that of its nearest two


@dataclass(frozen=True)
class Embeddings(OfOneOutput):
    """A vector for each sample, or for each token. Tokens are pooled by their mean, as for retrieval."""

    # The float model's answers on real data. Among those for an example or noise, neighbours mean nothing.
    corpus: Answers = field(default=(), compare=False)

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        yield Measure("relative error", self._error(expected, actual), _DIRECTION)
        if (lost := self._lost(expected, actual)) is not None:
            samples = sum(answer.samples for answer in expected)
            yield Measure("nearest neighbours lost", lost, _NEIGHBOURS, _SMOOTHING * samples)

    def noise(self, expected: Answers, actual: Answers) -> float:
        """Only an error along the directions in which the vectors differ can change their neighbours.

        An early layer's error lies along them, as a change of input would, and a late one's mostly does not.
        """
        wanted, found, spread = self._pooled(expected), self._pooled(actual), self._spread
        if len(wanted) < 2 or spread.shape[1] != wanted.shape[1] or not (variance := np.square(spread).sum()):
            return self._error(expected, actual) ** 2
        along = (found - wanted) @ spread.T
        # A vector has only one neighbour to lose, so a few large errors count for less than their squares.
        typical = np.linalg.norm(along - along.mean(0), axis=1).mean()
        return float(wanted.shape[1] * (typical / variance) ** 2) + self._error(expected, actual) ** 2 / 4

    @cached_property
    def _spread(self) -> Reals:
        """A factor of the corpus's covariance."""
        vectors = self._pooled(self.corpus) if self.corpus else np.zeros((1, 1))
        vectors = vectors[np.isfinite(vectors).all(1)][:_MOST_VECTORS]
        return (vectors - vectors.mean(0)) / math.sqrt(len(vectors)) if len(vectors) else vectors

    def _error(self, expected: Answers, actual: Answers) -> float:
        return Errors(self.arrays(expected), self.arrays(actual)).whole()

    def _lost(self, expected: Answers, actual: Answers) -> float | None:
        wanted, found = self._pooled(expected), self._pooled(actual)
        _, distinct = np.unique(wanted.round(6), axis=0, return_index=True)
        distinct = distinct[np.isfinite(wanted[distinct]).all(1)][:_MOST_VECTORS]
        if not self.corpus or len(distinct) < _FEWEST_VECTORS:
            return None
        return neighbours_lost(wanted[distinct], found[distinct])

    def _pooled(self, answers: Answers) -> Reals:
        vectors = []
        for answer in answers:
            array = np.atleast_2d(answer.outputs[self.name]).astype(float)
            if answer.has_padding(self.name):
                array = np.where(np.expand_dims(np.asarray(answer.real_tokens), -1), array, 0)
            vectors.append(array.sum(1) if array.ndim == 3 else array.reshape(len(array), -1))
        if len({each.shape[1] for each in vectors}) > 1:
            return np.zeros((1, 1))
        pooled = rows(vectors, 1)
        pooled /= np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-300)
        return pooled


def neighbours_lost(expected: Reals, actual: Reals) -> float:
    """The share of unit vectors whose nearest neighbour would change among a hundred or so others.

    A count over a few dozen vectors would be mostly luck, so it is estimated. The gap between a vector's two
    highest similarities is about exponential, with the mean by which its nearest few exceed the next. Normal
    errors of deviation s in both then swap them with probability s / (gap * sqrt(pi)).
    """
    others = ~np.eye(len(expected), dtype=bool)
    wanted, found = ((v @ v.T)[others].reshape(len(v), -1) for v in (expected, actual))
    nearest = np.sort(wanted, axis=1)[:, -_NEAREST - 1 :]
    # Among more vectors the gaps are smaller, by this much if similarities are normal.
    crowding = math.sqrt(math.log(len(expected) / _NEAREST + 1) / math.log(_CROWD))
    gap = np.mean(nearest[:, 1:] - nearest[:, :1]) * crowding
    return min(1.0, ratio((found - wanted).std(1).mean(), gap * math.sqrt(math.pi)))
