"""Finds boxes, scores and labels among a model's outputs, by their shapes and values.

Detectors return a row for each anchor or query, or a list after NMS or top-k. The columns come in one output
or in several, so all are first joined into one table for each image.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgraft.compiler.checking.tasks.classes import softmax, sums_to_one
from tensorgraft.compiler.checking.tasks.task import Answer, Answers, Reals, is_real

BoxFormat = Literal["corners", "centre", "offsets"]  # offsets from anchors, which the caller decodes
Scoring = Literal["probabilities", "objectness", "sigmoid", "softmax"]
Columns = NDArray[np.intp]

_FEWEST_ANCHORS = 16
_MOST_CANDIDATES = 500  # for each image
_MOST_ROWS = 1 << 17  # that recognition looks at
_CONFIDENT = 0.25
_SPARSE = 0.35  # the largest share of a raw detector's rows that are confident
_MOSTLY = 0.9


class Candidates(NamedTuple):
    """One image's, in falling order of score."""

    scores: Reals
    labels: NDArray[np.int64]
    boxes: Reals  # corners
    anchors: NDArray[np.intp]  # the row that each came from
    extras: Reals

    def take(self, chosen: NDArray[Any]) -> "Candidates":
        return Candidates(*(field[chosen] for field in self))


@dataclass(frozen=True)
class _Source:
    """An output that gives columns of the table."""

    name: str
    batched: bool  # whether its first axis is the image. If not, a batch has one list
    axis: int  # of the rows
    width: int

    def tables(self, answer: Answer) -> NDArray[Any]:
        array = np.moveaxis(answer.outputs[self.name], self.axis, int(self.batched))
        images = len(array) if self.batched else 1
        return array.reshape(images, array.shape[int(self.batched)], self.width)


@dataclass(frozen=True, eq=False)
class DetectorOutputs:
    sources: tuple[_Source, ...]
    boxes: Columns
    box_format: BoxFormat
    scores: Columns
    scoring: Scoring
    background: int | None  # among `scores`
    labels: Columns  # a class, and maybe the image's place in its batch
    extras: Columns
    is_list: bool  # whether NMS or top-k has chosen the rows
    counts: tuple[str, ...] = ()  # outputs that only say how long each list is
    top: float = 1  # the float model's highest score
    cut: float | None = 0  # the lowest in any list, or None if each is cut at a fixed length

    @property
    def names(self) -> tuple[str, ...]:
        return (*(source.name for source in self.sources), *self.counts)

    @property
    def predicts_a_set(self) -> bool:
        """Whether a softmax decides against a class for no object. Users then keep only sure detections."""
        return self.background is not None

    def floor(self, image: Candidates) -> float:
        """The score under which the model itself dropped detections."""
        return float(image.scores.min(initial=self.top)) if self.cut is None else self.cut

    def read(self, answers: Answers) -> list[Candidates]:
        return list(map(self._candidates, self.tables(answers)))

    def tables(self, answers: Answers) -> Iterator[Reals]:
        return (table for answer in answers for table in _tables(self.sources, answer))

    def probabilities(self, table: Reals) -> Reals:
        scores = table[:, self.scores]
        if self.scoring == "objectness":
            return scores[:, :1] * scores[:, 1:]
        if self.scoring != "probabilities":
            scores = softmax(scores) if self.scoring == "softmax" else (1 + np.tanh(scores / 2)) / 2
        return scores if self.background is None else np.delete(scores, self.background, 1)

    def _candidates(self, table: Reals) -> Candidates:
        scores = self.probabilities(table)
        anchors, classes = np.nonzero(scores > (0 if self.is_list else 0.02 * self.top))
        order = np.argsort(-scores[anchors, classes], kind="stable")[:_MOST_CANDIDATES]
        anchors, classes = anchors[order], classes[order]
        rows = table[anchors]
        labels = classes + (rows[:, self.labels] @ 1e4 ** np.arange(len(self.labels))[::-1]).astype(np.int64)
        first, second = np.split(rows[:, self.boxes], 2, axis=1)
        ends = (first - second / 2, first + second / 2) if self.box_format == "centre" else (first, second)
        boxes = np.hstack([np.minimum(*ends), np.maximum(*ends)])
        return Candidates(scores[anchors, classes], labels, boxes, anchors, rows[:, self.extras])


def recognise(
    expected: Answers, names: Sequence[str], selected: Collection[str], *, assume: bool
) -> DetectorOutputs | None:
    """How to read some of the `names` as detections. `selected` are those that come from NMS or top-k.

    A raw detector shows itself by a few confident rows among many. With `assume`, it need not.
    """
    shapes = {name: [answer.outputs[name].shape for answer in expected] for name in names}
    samples = [answer.samples for answer in expected]
    holders = (
        source
        for name in names
        if is_real(array := expected[0].outputs[name]) and not _is_a_distribution(array)
        for source in _holders(name, shapes[name], samples)
    )
    for holder in sorted(holders, key=lambda source: source.width):
        lengths = [shape[holder.axis] for shape in shapes[holder.name]]
        is_list = holder.name in selected or len(set(lengths)) > 1
        if not (is_list or assume or (holder.batched and lengths[0] >= _FEWEST_ANCHORS)):
            continue
        others = (_beside(holder, name, shapes) for name in names if name != holder.name)
        sources = (holder, *filter(None, others))
        for layout in _layouts(sources, expected, is_list):
            layout = _with_range(layout, expected, len(set(lengths)) == 1)
            if layout.top and (is_list or assume or _is_sparse(layout, expected)):
                spare = (name for name in names if name not in layout.names and name in selected)
                counts = (n for n in spare if all(a.outputs[n].size == a.samples for a in expected))
                return replace(layout, counts=tuple(n for n in counts if not is_real(expected[0].outputs[n])))
    return None


def _is_a_distribution(array: NDArray[Any]) -> bool:
    """Whether it is a softmax along some axis, and so holds no box, whichever way it is read."""
    axes = (axis for axis in range(1, array.ndim) if array.size and array.shape[axis] > 4)
    return any(sums_to_one(np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])) for axis in axes)


def _holders(name: str, shapes: Sequence[tuple[int, ...]], samples: Sequence[int]) -> Iterator[_Source]:
    """The ways in which an output could be rows of four or more columns."""
    if len(set(map(len, shapes))) > 1 or len(shapes[0]) < 2:
        return
    batched = len(shapes[0]) > 2
    if not batched and [shape[0] for shape in shapes] == list(samples) and len(set(samples)) > 1:
        return  # one box for each sample is a regression
    for axis in range(1, len(shapes[0])) if batched else (0,):
        widths = {_width(shape, batched, axis) for shape in shapes}
        if len(widths) == 1 and (width := widths.pop()) >= 4 and width in shapes[0][int(batched) :]:
            yield _Source(name, batched, axis, width)


def _beside(holder: _Source, name: str, shapes: Mapping[str, Sequence[tuple[int, ...]]]) -> _Source | None:
    """The output as further columns, if it has the holder's rows."""
    pairs = list(zip(shapes[holder.name], shapes[name], strict=True))
    for axis in sorted((1, 2), key=lambda axis: axis != holder.axis) if holder.batched else (0,):
        if all(
            len(other) > axis and other[axis] == own[holder.axis] and (not axis or other[0] == own[0])
            for own, other in pairs
        ):
            widths = {_width(other, holder.batched, axis) for _, other in pairs}
            return _Source(name, holder.batched, axis, widths.pop()) if len(widths) == 1 else None
    return None


def _width(shape: tuple[int, ...], batched: bool, axis: int) -> int:
    return math.prod(size for place, size in enumerate(shape) if place != axis and (place or not batched))


def _tables(sources: Sequence[_Source], answer: Answer) -> Reals:
    joined = np.concatenate([source.tables(answer) for source in sources], axis=2, dtype=float)
    return np.nan_to_num(joined, posinf=0, neginf=-1e4)


def _rows(sources: Sequence[_Source], expected: Answers) -> Reals:
    """The tables of the first images, one below the other."""
    found: list[Reals] = []
    for answer in expected:
        if sum(map(len, found)) < _MOST_ROWS:
            found.extend(_tables(sources, answer))
    return np.concatenate(found)


def _layouts(sources: Sequence[_Source], expected: Answers, is_list: bool) -> Iterator[DetectorOutputs]:
    """The readings that the values allow, the likeliest first."""
    table = _rows(sources, expected)
    if not len(table):
        return
    spans = np.split(np.arange(table.shape[1]), np.cumsum([source.width for source in sources])[:-1])
    whole = np.asarray((table == table.round()).all(axis=0))
    unit = np.asarray(((table >= 0) & (table <= 1)).all(axis=0))
    if sources[0].width == 4:
        single = [span for span in spans[1:] if len(span) == 1]
        choices = [(spans[0], span) for span in spans[1:] if len(span) == 1 or unit[span].all()]
        choices += [(spans[0], span) for span in spans[1:] if len(span) > 1 and not unit[span].all()]
        labels = np.array([span[0] for span in single if whole[span[0]]], np.intp)
    else:
        # Whole numbers are a list's labels. A raw detector may have scores that are all 0 or 1.
        is_list = is_list or bool((whole & ~unit)[spans[0]].sum() == 1)
        labels, real = (spans[0][flags[spans[0]]] for flags in (whole & is_list, ~(whole & is_list)))
        after = real[4:][np.logical_and.accumulate(unit[real[4:]])]
        choices = [(real[:4], after[:1] if len(labels) else after)] if len(after) else []
        if len(real) == 5 and unit[real[0]]:
            choices.append((real[1:], real[:1]))
            choices.sort(key=lambda choice: _box_format(table[:, choice[0]]) != "corners")

    for boxes, scores in choices:
        if np.isin(scores, labels).any() or (reading := _scoring(table[:, scores], is_list)) is None:
            continue
        extras = np.setdiff1d(np.arange(table.shape[1]), [*boxes, *scores, *labels])
        layout = DetectorOutputs(tuple(sources), boxes, "offsets", scores, *reading, labels, extras, is_list)
        best = layout.probabilities(table).max(1)
        box_format = _box_format(table[best >= _CONFIDENT * best.max()][:, boxes])
        if box_format != "offsets":
            if sources[0].width > 4 and not is_list and _are_more_scores(layout, table, box_format):
                continue
            yield replace(layout, box_format=box_format)
        elif not is_list and sources[0].width == 4:
            yield replace(layout, extras=np.concatenate([boxes, extras]))


def _are_more_scores(layout: DetectorOutputs, table: Reals, box_format: BoxFormat) -> bool:
    """Whether the columns taken for boxes are classes like the rest, as in a recogniser's output by frame."""
    scores = layout.probabilities(table)
    best = scores.max(1)
    first, second = np.split(table[best >= _CONFIDENT * best.max()][:, layout.boxes], 2, axis=1)
    sides = second if box_format == "centre" else second - first
    return bool(np.median(sides) <= 2 * np.median(scores))


def _scoring(scores: Reals, is_list: bool) -> tuple[Scoring, int | None] | None:
    """How these columns become probabilities, and which of them means that there is no object."""
    wins = np.bincount(scores.argmax(1), minlength=scores.shape[1]) / len(scores)
    background = next((end for end in (len(wins) - 1, 0) if len(wins) > 1 and wins[end] > 0.5), None)
    if ((scores >= 0) & (scores <= 1)).all():
        if background is not None and sums_to_one(scores):
            return "probabilities", background
        gated = len(wins) > 1 and np.median(scores[:, 1:].max(1)) > max(0.05, np.median(scores[:, 0]))
        return "objectness" if gated else "probabilities", None
    if np.median(scores.max(1)) < 0 or (is_list and len(wins) == 1):
        return "sigmoid", None
    return None if background is None else ("softmax", background)


def _box_format(boxes: Reals) -> BoxFormat:
    if np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) > (1 + _MOSTLY) / 2:
        return "corners"
    return "centre" if np.mean((boxes[:, 2:] > 0).all(1)) > _MOSTLY else "offsets"


def _with_range(layout: DetectorOutputs, expected: Answers, fixed_length: bool) -> DetectorOutputs:
    scores = np.concatenate([layout.probabilities(table).max(1) for table in layout.tables(expected)])
    # A list of a fixed length is cut there, unless it is padded with zeros.
    cut = None if fixed_length and scores.all() else float(scores[scores > 0].min(initial=1))
    return replace(layout, top=float(scores.max(initial=0)), cut=cut if layout.is_list else 0)


def _is_sparse(layout: DetectorOutputs, expected: Answers) -> bool:
    best = layout.probabilities(_rows(layout.sources, expected)).max(1)
    return layout.top >= _CONFIDENT and bool(np.mean(best > _CONFIDENT) < _SPARSE and np.median(best) < 0.1)
