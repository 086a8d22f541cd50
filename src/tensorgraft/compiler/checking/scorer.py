"""Comparing an engine's answers on some samples with the float model's."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.compiler.checking.tasks import pictures
from tensorgraft.compiler.checking.tasks.recognition import MetricName, recognise
from tensorgraft.compiler.checking.tasks.task import Answer, Answers, Measure, Task, is_real
from tensorgraft.errors import InputError
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.quantize.recording.padding import mask_inputs, real_tokens
from tensorgraft.summary import Score

Metric = MetricName | Callable[[Any, Any], float]

_BROKEN = "overflow or wrong shape"
_UNSTEADY = 0.1  # an error of the float model against itself, beyond which an output cannot be judged
_OWN_ERRORS = 4  # how many times that error an engine is allowed besides


@dataclass(frozen=True)
class Tolerance:
    """What the caller asks of an engine."""

    metric: Metric = "auto"
    tolerance: float | None = None


@dataclass(frozen=True, eq=False)
class Scorer:
    model: ir.Model
    expected: Sequence[Batch]  # the float model's outputs, for each batch of samples
    tolerance: Tolerance
    samples: Sequence[Batch] = ()  # the inputs, which show where there is only padding
    varied: bool = True  # whether they are real data, as an example or noise is not
    # The float model's errors against itself, by output and metric.
    own_errors: Mapping[tuple[str, str], float] = field(default_factory=dict)

    def scores(self, actual: Sequence[Batch], bits: int, *, strict: bool = False) -> tuple[Score, ...]:
        """`bits` sets the default tolerances, which allow for the luck of a count unless `strict`."""
        answers = self._answers(actual)
        custom = callable(self.tolerance.metric)  # it may well expect a detector to find one box more
        judged = [task for task in self._tasks if _label(task) not in self.unsteady]
        broken = [task for task in judged if not _comparable(task, self._wanted, answers, any_shape=custom)]
        if broken:
            return tuple(Score(_label(task), _BROKEN, math.inf, 0) for task in broken)
        if callable(metric := self.tolerance.metric):
            return (self._custom(metric, actual),)
        return tuple(score for task in judged for score in self._scores(task, answers, bits, strict))

    def noise(self, actual: Mapping[int, Batch], outputs: Collection[str]) -> float:
        """A smooth squared error of these outputs, or else of all, on the batches with these indices."""
        wanted = [self._wanted[index] for index in actual]
        found = [replace(self._wanted[index], outputs=batch) for index, batch in actual.items()]
        tasks = [task for task in self._tasks if _label(task) in outputs] or self._tasks
        return sum(t.noise(wanted, found) if _comparable(t, wanted, found) else math.inf for t in tasks)

    def allowing_for(self, again: Sequence[Batch]) -> "Scorer":
        """A scorer that does not blame an engine for what the float model does `again`, as by a tie."""
        own = {(score.output, _kind(score)): score.error for score in self.scores(again, 8)}
        return replace(self, own_errors=own)

    @cached_property
    def unsteady(self) -> set[str]:
        """The outputs that the float model itself does not repeat, such as those with random numbers."""
        return {output for (output, _), error in self.own_errors.items() if error > _UNSTEADY}

    @cached_property
    def _tasks(self) -> list[Task]:
        metric = "auto" if callable(self.tolerance.metric) else self.tolerance.metric
        return recognise(self.model, self._wanted, metric, varied=self.varied)

    @cached_property
    def _wanted(self) -> Answers:
        if not self.samples:
            return [Answer(batch, count_samples(batch)) for batch in self.expected]
        masks = mask_inputs(self.model)
        pairs = zip(self.expected, self.samples, strict=True)
        return [Answer(found, count_samples(given), real_tokens(masks, given)) for found, given in pairs]

    def _answers(self, batches: Sequence[Batch]) -> Answers:
        return [replace(wanted, outputs=batch) for wanted, batch in zip(self._wanted, batches, strict=True)]

    def _scores(self, task: Task, actual: Answers, bits: int, strict: bool) -> Iterator[Score]:
        """The worst of each metric. A caller's tolerance sets the first, and loosens the others."""
        measures, given = list(task.measures(self._wanted, actual)), self.tolerance.tolerance
        if given is not None and self.tolerance.metric == "psnr" and isinstance(task, pictures.Pictures):
            given = pictures.error_at(given)

        def score(measure: Measure) -> Score:
            tolerance = measure.limits.at(bits)
            if given is not None:
                factor = given / measures[0].limits.at(bits)
                loosened = max(tolerance * factor, given) if factor > 1 else tolerance
                tolerance = given if measure.metric == measures[0].metric else loosened
            elif not strict:
                tolerance += math.sqrt(tolerance / measure.decisions) if measure.decisions else measure.luck
            tolerance += _OWN_ERRORS * self.own_errors.get((_label(task), measure.metric), 0)
            metric = f"{measure.metric} ({measure.where})" if measure.where else measure.metric
            return Score(_label(task), metric, float(measure.error), float(tolerance))

        for metric in dict.fromkeys(measure.metric for measure in measures):
            yield max((score(measure) for measure in measures if measure.metric == metric), key=strain)

    def _custom(self, metric: Callable[[Any, Any], float], actual: Sequence[Batch]) -> Score:
        try:
            pairs = [(_joined(self.expected), _joined(actual))]
        except ValueError:  # the shapes differ from batch to batch
            pairs = list(zip(self.expected, actual, strict=True))
        errors = [metric(_as_returned(expected), _as_returned(found)) for expected, found in pairs]
        if any(np.ndim(error) or np.asarray(error).dtype.kind not in "fiu" for error in errors):
            raise InputError(f"`metric` returned {errors[0]!r:.60}. It must return a number: less is better.")
        assert self.tolerance.tolerance is not None
        name = getattr(metric, "__name__", "metric")
        return Score(", ".join(self.expected[0]), name, float(np.mean(errors)), self.tolerance.tolerance)


def strain(score: Score) -> float:
    """The share of its tolerance that a score uses."""
    if not math.isfinite(score.error):
        return math.inf
    return score.error / score.tolerance if score.tolerance else math.inf if score.error > 0 else 0.0


def without_numbers(expected: Sequence[Batch]) -> str | None:
    """An output that has no finite value. Only those are compared, so against it any engine would pass."""
    for name, first in expected[0].items():
        if isinstance(first, np.ndarray) and is_real(first):
            arrays = [batch[name] for batch in expected if batch[name].size]
            if arrays and not any(np.isfinite(array).any() for array in arrays):
                return name
    return None


def require_numbers(expected: Sequence[Batch]) -> None:
    if name := without_numbers(expected):
        raise InputError(
            f"The float model gives only NaN or infinities for '{name}' on the samples, so an engine "
            "cannot be judged by them. Look at the model's weights and the data's scaling, give real "
            "samples in place of a blank example, or compile with check=False."
        )


def _label(task: Task) -> str:
    return ", ".join(task.outputs)


def _kind(score: Score) -> str:
    return score.metric.partition(" (")[0]


def _comparable(task: Task, expected: Answers, actual: Answers, *, any_shape: bool = False) -> bool:
    """Whether the shapes agree as far as they must, and nothing that was finite has overflowed."""
    for name in task.outputs:
        for wanted, found in zip(expected, actual, strict=True):
            e, a = wanted.outputs[name], found.outputs[name]
            if e.shape != a.shape:
                if e.ndim != a.ndim or (task.aligned and not any_shape):
                    return False
                if is_real(e) and np.isfinite(e).all() and not np.isfinite(a).all():
                    return False
            elif is_real(e) and not (np.isfinite(found[name]) | ~np.isfinite(wanted[name])).all():
                return False
    return True


def _joined(batches: Sequence[Batch]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _as_returned(outputs: Batch) -> Any:
    """As `engine(x)` gives them."""
    values = tuple(outputs.values())
    return values[0] if len(values) == 1 else values
