"""A detector's answers, compared as sets: which confident detections are kept, and which are gained."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgraft.compiler.checking.tasks.detector_outputs import Candidates, DetectorOutputs
from tensorgraft.compiler.checking.tasks.task import Answers, Limits, Measure, Reals, ratio
from tensorgraft.compiler.checking.tasks.values import Errors

_LUCK = 1.25  # standard errors. Few detections that vanish whole say less than many that slip a little
_BOXES = Limits(0.06, 0.02, 0.005)
_EXTRAS = Limits(0.15, 0.03, 0.005)
_CLASS, _LONE_CLASS = 0.1, 0.4  # the second is added for a class of one detection, and less for more
_SAME_OBJECT = 0.5  # IoU
_SUPPRESSED = 0.7


class _Standard(NamedTuple):
    thresholds: tuple[
        tuple[float, float], ...
    ]  # ranges that a user may choose from, as shares of the top score
    lost: Limits
    scores: Limits


_USUAL = _Standard(((0.15, 0.45), (0.45, 0.85)), Limits(0.022, 0.01, 0.005), Limits(0.05, 0.02, 0.005))
_FOR_SETS = _Standard(((0.45, 0.95),), Limits(0.03, 0.01, 0.005), Limits(0.07, 0.03, 0.005))
_LOWEST = _USUAL.thresholds[0][0]


class _Matches(NamedTuple):
    """One side's detections after NMS, each with the same object among the other side's candidates."""

    scores: Reals
    others: Reals  # 0 where the other side has no such object
    floors: Reals  # the score at which the model cut its own list, or 0
    labels: NDArray[np.int64]
    overlaps: Reals  # IoU with the nearest
    extras: Reals  # its other columns, such as a mask or keypoints
    other_extras: Reals
    images: NDArray[np.intp]  # the one that each is in

    def missing(self, low: float, high: float) -> tuple[Reals, Reals]:
        """The share of thresholds in a range that each passes alone, and the share that it passes."""
        start = np.maximum(low, np.minimum(self.floors, (low + 9 * high) / 10))
        own, other = (((s - start) / (high - start)).clip(0, 1) for s in (self.scores, self.others))
        return np.maximum(own - other, 0), own


@dataclass(frozen=True, eq=False)
class Detections:
    layout: DetectorOutputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def aligned(self) -> bool:
        return False

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        """Counts are averaged over the thresholds, so a score that barely crosses one costs little."""
        forward, backward = self._matches(expected, actual)
        top = self.layout.top
        thresholds, most_lost, score_limits = _FOR_SETS if self.layout.predicts_a_set else _USUAL
        for low, high in thresholds:
            lost, counted = forward.missing(low * top, high * top)
            gained, _ = backward.missing(low * top, high * top)
            where = f"at scores of {low * top:.2g} to {high * top:.2g}"
            # One more than were found, or a lone detection would decide.
            count = counted.sum() + 1
            for kind, side, changed, factor in (
                ("lost", forward, lost, 1),
                ("gained", backward, gained, 1.75),
            ):
                # The detections of one crowded image change together.
                luck = _LUCK * float(np.linalg.norm(np.bincount(side.images, changed))) / count
                limits = most_lost.times(factor)
                yield Measure(f"detections {kind}", changed.sum() / count, limits, where=where, luck=luck)

        lost, counted = forward.missing(thresholds[0][0] * top, thresholds[-1][1] * top)
        for label in np.unique(forward.labels):
            size = counted[forward.labels == label].sum() + 1
            error, allowed = lost[forward.labels == label].sum() / size, _CLASS + _LONE_CLASS / (size - 0.5)
            yield Measure("detections of a class lost", error, Limits(*[allowed] * 3), where=f"class {label}")

        matched = (counted > 0) & (forward.others > 0)
        if matched.any():
            if self.layout.box_format != "offsets":
                error = np.average(1 - forward.overlaps[matched], weights=counted[matched])
                yield Measure("1 - IoU of the boxes", float(error), _BOXES)
            wanted, found = forward.scores[matched], forward.others[matched]
            squares = np.square(found - wanted) / (wanted @ wanted)
            error = math.sqrt(squares.sum())
            luck = (
                _LUCK * ratio(float(np.linalg.norm(squares)), 2 * error) if self.layout.predicts_a_set else 0
            )
            yield Measure("relative error of the scores", error, score_limits, luck=luck)
            if forward.extras.size:
                error = Errors([forward.extras[matched]], [forward.other_extras[matched]]).whole()
                yield Measure("relative error of their other values", error, _EXTRAS)

    def noise(self, expected: Answers, actual: Answers) -> float:
        if not self.layout.is_list:
            return self._noise_by_row(expected, actual)
        noise = signal = 0.0
        for side in self._matches(expected, actual):
            weights = np.square(side.scores - side.floors)
            noise += np.square(side.scores - np.maximum(side.others, side.floors)).sum()
            noise += weights @ np.square((1 - side.overlaps) * (side.others > 0))
            signal += weights.sum()
            if side.extras.size and (found := side.others > 0).any():
                noise += (
                    weights.sum() * Errors([side.extras[found]], [side.other_extras[found]]).whole() ** 2 / 4
                )
        return ratio(noise, signal)

    def _noise_by_row(self, expected: Answers, actual: Answers) -> float:
        """Every anchor or query shows the noise, where a few detections would show it unevenly.

        Errors are averaged before they are squared, or two queries that swap an object would be all of it.
        """
        layout = self.layout
        wanted, found = (np.concatenate(list(layout.tables(answers))) for answers in (expected, actual))
        scores = [layout.probabilities(table).clip(1e-6, 1 - 1e-6) for table in (wanted, found)]
        before, after = (np.log(each / (1 - each)) for each in scores)
        weights = np.sqrt(scores[0]) if layout.predicts_a_set else np.maximum(*scores)
        noise = np.average(np.abs(after - before), weights=weights) ** 2 / 16
        for columns in (layout.boxes, layout.extras):
            if len(columns) and (spread := wanted[:, columns].var(axis=0).sum()):
                distances = np.linalg.norm(found[:, columns] - wanted[:, columns], axis=1)
                noise += np.average(distances, weights=weights.max(axis=1)) ** 2 / spread
        return float(noise)

    def _matches(self, expected: Answers, actual: Answers) -> tuple[_Matches, _Matches]:
        wanted, found = self.layout.read(expected), self.layout.read(actual)
        floors = [self.layout.floor(image) for image in wanted]
        return self._matched(wanted, found, floors), self._matched(found, wanted, floors)

    def _matched(
        self, ours: Sequence[Candidates], theirs: Sequence[Candidates], floors: Sequence[float]
    ) -> _Matches:
        images: list[tuple[NDArray[Any], ...]] = []
        for own, other, floor in zip(ours, theirs, floors, strict=True):
            own = own.take(own.scores >= _LOWEST * self.layout.top)
            if not self.layout.is_list:
                own = own.take(_survivors(self._overlaps(own, own)))
            # With a column of zeros for a detection that has no match.
            overlaps = np.pad(self._overlaps(own, other), ((0, 0), (0, 1)))
            scores, nearest = np.append(other.scores, 0), overlaps.argmax(1)
            others = np.where(overlaps >= _SAME_OBJECT, scores, 0)
            # NMS may keep a neighbour of the same object, but not a more confident object nearby.
            best = np.abs(others - own.scores[:, None]).argmin(1) if self.layout.is_list else None
            twin = np.where(overlaps >= np.minimum(_SUPPRESSED, overlaps.max(1, keepdims=True)), others, 0)
            found = twin.max(1) if best is None else others[np.arange(len(best)), best]
            extras = np.pad(other.extras, ((0, 1), (0, 0)))[nearest]
            cuts, image = np.full(len(found), floor), np.full(len(found), len(images))
            images.append((own.scores, found, cuts, own.labels, overlaps.max(1), own.extras, extras, image))
        return _Matches(*map(np.concatenate, zip(*images, strict=True)))

    def _overlaps(self, first: Candidates, second: Candidates) -> Reals:
        """IoU, and 0 between different classes. Boxes that are not decoded match by their anchor."""
        same: Reals = (first.labels[:, None] == second.labels).astype(float)
        if self.layout.box_format == "offsets":
            return np.asarray(same * (first.anchors[:, None] == second.anchors))
        a, b = first.boxes[:, None], second.boxes[None]
        shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
        union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
        # A box that was clipped to nothing at the image's edge has no area, and matches its like.
        empty = np.isclose(a, b, rtol=0.05).all(-1).astype(float)
        return np.asarray(same * np.divide(shared, union, out=empty, where=union > 0))


def _survivors(overlaps: Reals) -> NDArray[np.bool_]:
    """Greedy NMS over candidates in falling order of score."""
    kept = np.ones(len(overlaps), bool)
    for index in range(len(kept)):
        if kept[index]:
            kept[index + 1 :] &= overlaps[index, index + 1 :] < _SAME_OBJECT
    return kept
