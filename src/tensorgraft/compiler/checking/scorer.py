"""Comparing an engine's answers on some samples with the float model's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.compiler.checking import classes, metrics
from tensorgraft.compiler.checking.metrics import Arrays
from tensorgraft.errors import InputError
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.precision import Precisions
from tensorgraft.quantize.recording.padding import Flags, mask_inputs, real_tokens
from tensorgraft.summary import Score

MetricName = Literal["auto", "top1", "relative"]
Metric = MetricName | Callable[[Any, Any], float]

# By the number of bits in the engine's narrowest type.
_RELATIVE_ERROR = {8: 0.05, 16: 0.01}
_EMBEDDING_ERROR = {8: 0.09, 16: 0.01}  # the first is a cosine of 0.996
_TOP1_LOSS = {8: 0.015, 16: 0.005}


@dataclass(frozen=True)
class Tolerance:
    """What the caller asks of an engine."""

    metric: Metric = "auto"
    tolerance: float | None = None


@dataclass(frozen=True, eq=False)
class Scorer:
    model: ir.Model
    expected: Sequence[Batch]  # the float model's outputs, for each batch of samples
    standard: Tolerance
    samples: Sequence[Batch] = ()  # the inputs, which show where there is only padding

    def scores(
        self, actual: Sequence[Batch], precisions: Precisions, *, strict: bool = False
    ) -> tuple[Score, ...]:
        """`precisions` sets the default tolerance, which allows for the luck of a count unless `strict`."""
        broken = tuple(
            Score(name, "overflow or wrong shape", math.inf, 0)
            for name in self._outputs
            if not self._comparable(name, actual)
        )
        if broken:
            return broken
        if callable(metric := self.standard.metric):
            return (self._custom(metric, actual),)
        return tuple(
            self._score(name, self._column(actual, name), precisions.bits, strict) for name in self._outputs
        )

    def noise(self, index: int, actual: Batch, outputs: Sequence[str]) -> float:
        """A smooth measure of one batch's errors, in which those of separate layers add up."""
        total = 0.0
        for name in set(outputs) & set(self._outputs) or self._outputs:
            pair = [self._unpadded(index, self.expected[index][name])], [self._unpadded(index, actual[name])]
            if not metrics.comparable(*pair):
                return math.inf
            total += (
                metrics.relative_error(*pair) ** 2
                if metrics.is_real(actual[name])
                else metrics.mismatch(*pair)
            )
        return total

    @cached_property
    def _outputs(self) -> dict[str, classes.ClassScores | None]:
        """The outputs that are arrays, and how to read those that are class scores."""

        def reading(output: ir.Value, expected: Arrays) -> classes.ClassScores | None:
            if metrics.is_real(expected[0]) and self.standard.metric == "auto":
                return classes.recognise(output, expected)
            if metrics.is_real(expected[0]) and self.standard.metric == "top1":
                return classes.assume(expected)
            return None

        return {
            name: reading(output, self._column(self.expected, name))
            for output in self.model.graph.outputs
            if isinstance(self.expected[0][name := str(output.name)], np.ndarray)
        }

    @cached_property
    def _real_tokens(self) -> dict[int, Flags | None]:
        masks = mask_inputs(self.model)
        return {index: real_tokens(masks, batch) for index, batch in enumerate(self.samples)}

    @cached_property
    def _embeddings(self) -> set[str | None]:
        return {output.name for output in self.model.graph.outputs if classes.is_embedding(output)}

    def _column(self, batches: Sequence[Batch], name: str) -> Arrays:
        return [self._unpadded(index, batch[name]) for index, batch in enumerate(batches)]

    def _unpadded(self, index: int, array: NDArray[Any]) -> NDArray[Any]:
        """An output with a vector for each token, as one sequence of the tokens that count."""
        real = self._real_tokens.get(index)
        return (
            array[real][None]
            if real is not None and array.ndim == 3 and array.shape[:2] == real.shape
            else array
        )

    def _comparable(self, name: str, actual: Sequence[Batch]) -> bool:
        expected, found = self._column(self.expected, name), self._column(actual, name)
        if callable(self.standard.metric):  # it may well expect a detector to find one box more
            return all(
                e.shape != a.shape or metrics.comparable([e], [a])
                for e, a in zip(expected, found, strict=True)
            )
        return metrics.comparable(expected, found)

    def _score(self, name: str, actual: Arrays, bits: int, strict: bool) -> Score:
        expected = self._column(self.expected, name)
        if reading := self._outputs[name]:
            logits = reading.logits(expected)
            metric, error = "top-1 loss", metrics.top1_loss(logits, reading.logits(actual))
            tolerance, decisions = _TOP1_LOSS[bits], len(logits)
        elif metrics.is_real(expected[0]):
            metric, error = "relative error", metrics.relative_error(expected, actual)
            tolerance, decisions = (
                (_EMBEDDING_ERROR if name in self._embeddings else _RELATIVE_ERROR)[bits],
                0,
            )
        else:
            metric, error = "changed labels", metrics.mismatch(expected, actual)
            tolerance, decisions = _RELATIVE_ERROR[bits], sum(e.size for e in expected)
        if decisions and not strict:
            tolerance += math.sqrt(tolerance / decisions)  # the count's standard error
        given = self.standard.tolerance
        return Score(name, metric, error, tolerance if given is None else given)

    def _custom(self, metric: Callable[[Any, Any], float], actual: Sequence[Batch]) -> Score:
        try:
            pairs = [(_joined(self.expected), _joined(actual))]
        except ValueError:  # the shapes differ from batch to batch
            pairs = list(zip(self.expected, actual, strict=True))
        errors = [metric(_as_returned(expected), _as_returned(found)) for expected, found in pairs]
        if any(np.ndim(error) or np.asarray(error).dtype.kind not in "fiu" for error in errors):
            raise InputError(f"`metric` returned {errors[0]!r:.60}. It must return a number: less is better.")
        assert self.standard.tolerance is not None
        name = getattr(metric, "__name__", "metric")
        return Score(", ".join(self.expected[0]), name, float(np.mean(errors)), self.standard.tolerance)


def require_numbers(expected: Sequence[Batch]) -> None:
    """Only finite values are compared, so against an output that has none, any engine would pass."""
    for name, first in expected[0].items():
        if isinstance(first, np.ndarray) and metrics.is_real(first):
            arrays = [batch[name] for batch in expected if batch[name].size]
            if arrays and not any(np.isfinite(array).any() for array in arrays):
                raise InputError(
                    f"The float model gives only NaN or infinities for '{name}' on the samples, so an engine "
                    "cannot be judged by them. Look at the model's weights and the data's scaling, give real "
                    "samples in place of a blank example, or compile with check=False."
                )


def _joined(batches: Sequence[Batch]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _as_returned(outputs: Batch) -> Any:
    """As `engine(x)` gives them."""
    values = tuple(outputs.values())
    return values[0] if len(values) == 1 else values
