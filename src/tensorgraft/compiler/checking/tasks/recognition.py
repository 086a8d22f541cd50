"""Gives each output of a model a task, from its last operators and the float model's answers.

Names play no part. An output of no certain meaning is judged as plain values, the strictest reading.
"""

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
import onnx_ir as ir

from tensorgraft.compiler.checking.tasks import classes, detector_outputs, lineage
from tensorgraft.compiler.checking.tasks.detections import Detections
from tensorgraft.compiler.checking.tasks.embeddings import Embeddings
from tensorgraft.compiler.checking.tasks.labels import Labels, Masks, Selection
from tensorgraft.compiler.checking.tasks.pictures import Pictures, look_like_pictures
from tensorgraft.compiler.checking.tasks.task import Answers, Arrays, Task, is_real
from tensorgraft.compiler.checking.tasks.values import Ending, HiddenState, Values
from tensorgraft.errors import InputError

MetricName = Literal["auto", "top1", "detection", "segmentation", "embedding", "psnr", "relative"]

_FEATURES = 16  # the fewest channels of a hidden state
_PICTURE_CHANNELS = 4  # a map with no more is a picture, a depth or a flow, however large
_MOST_LABELS = 32  # an integer output with more values, and no decision behind it, is a quantity
_ACTIVATIONS = {"Relu", "Clip", "Gelu", "Erf", "HardSwish", "HardSigmoid", "LeakyRelu", "Softplus", "Mish"}

_WANTED = {
    "detection": "boxes of four numbers with their scores, for each anchor or in a list",
    "segmentation": "scores or labels for each pixel",
    "embedding": "a vector for each sample or token",
    "psnr": "numbers with two axes or more",
}


def recognise(model: ir.Model, expected: Answers, metric: MetricName, *, varied: bool) -> list[Task]:
    """`varied` says whether the samples are real data, as an example or noise is not."""
    outputs = {
        name: output
        for output in model.graph.outputs
        if isinstance(expected[0].outputs[name := str(output.name)], np.ndarray)
    }
    return list(_Recognition(outputs, expected, metric, varied).tasks())


class _Recognition:
    def __init__(
        self, outputs: Mapping[str, ir.Value], expected: Answers, metric: MetricName, varied: bool
    ) -> None:
        self._outputs, self._expected, self._metric, self._varied = outputs, expected, metric, varied
        self._arrays = {name: [answer[name] for answer in expected] for name in outputs}
        self._tails = {name: lineage.tail(output) for name, output in outputs.items()}
        self._features = [name for name in outputs if self._is_wide(name) and len(outputs) > 1]

    def tasks(self) -> Iterator[Task]:
        detections = self._detections()
        rest = [name for name in self._outputs if not (detections and name in detections.outputs)]
        # A hidden state is known by the outputs that follow from it, so those are read first.
        inner = [n for n in rest if n in self._features and (self._depth(n) or self._is_token_states(n))]
        tasks = {name: self._task(name) for name in rest if name not in inner}
        decided = detections or any(
            isinstance(task, classes.ClassScores | Labels | Masks | Selection)
            and lineage.follows_product(self._outputs[name])
            for name, task in tasks.items()
        )
        for name in inner:
            hidden = (decided or self._depth(name) > 1) and not self._has_unit_rows(name)
            tasks[name] = HiddenState(name) if hidden and self._metric != "relative" else self._task(name)
        found: list[Task] = [*filter(None, [detections]), *(tasks[name] for name in rest)]
        if (
            self._varied
            and self._metric in _WANTED
            and all(isinstance(t, Values | HiddenState) for t in found)
        ):
            raise self._absent()
        yield from found

    def _absent(self) -> InputError:
        shapes = ", ".join(f"'{name}' {arrays[0].shape}" for name, arrays in self._arrays.items())
        return InputError(
            f"metric='{self._metric}' needs {_WANTED[self._metric]}, and the float model gave none on the "
            f"samples: its outputs are {shapes}. Give other samples, another metric, or a function."
        )

    def _detections(self) -> Detections | None:
        if self._metric not in ("auto", "detection"):
            return None
        names = [
            name
            for name, arrays in self._arrays.items()
            if arrays[0].dtype.kind not in "OUS"
            and not (name in self._features and (self._depth(name) or self._is_token_states(name)))
        ]
        selected = [name for name in names if self._tails[name] & lineage.SELECTING]
        assume = self._metric == "detection"
        layout = detector_outputs.recognise(self._expected, names, selected, assume=assume)
        if layout is None and assume and self._varied:
            raise self._absent()
        return Detections(layout) if layout else None

    def _task(self, name: str) -> Task:
        arrays, tail, head = self._arrays[name], self._tails[name], lineage.head(self._outputs[name])
        first = arrays[0]
        if first.dtype.kind in "OUSb" or head in lineage.DECIDING:
            return Labels(name)
        if not is_real(first) and head in lineage.SELECTING and self._metric != "relative":
            return Selection(name, str(head))
        if self._metric == "psnr" and first.ndim > 1:
            return Pictures(name, self._varied)
        if not is_real(first):
            if self._metric == "auto" and not tail & lineage.DECIDING and look_like_pictures(arrays):
                return Pictures(name, self._varied)
            decided = tail & (lineage.DECIDING | lineage.SELECTING) or first.dtype == np.int64
            many = len(np.unique(np.concatenate([array.ravel() for array in arrays]))) > _MOST_LABELS
            return Values(name, varied=self._varied) if many and not decided else Labels(name)
        return self._named(name, arrays) or self._guessed(name, head, arrays)

    def _named(self, name: str, arrays: Arrays) -> Task | None:
        if self._metric == "top1":
            return classes.assume(name, arrays)
        if self._metric == "embedding" and arrays[0].ndim > 1:
            return Embeddings(name, self._expected if self._varied else ())
        if self._metric == "segmentation" and arrays[0].ndim > 2:
            unit, scores = _in_unit_range(arrays), classes.assume(name, arrays)
            single = arrays[0].ndim == 3 or 1 in (arrays[0].shape[1], arrays[0].shape[-1])
            return Masks(name, not unit) if single or not scores or unit != scores.probabilities else scores
        return None

    def _guessed(self, name: str, head: str | None, arrays: Arrays) -> Task:
        tail = self._tails[name]
        if self._metric != "relative":
            if scores := classes.recognise(name, head, arrays):
                return scores
            if head == "Sigmoid" and _are_masks(arrays):
                return Masks(name)
            if lineage.is_embedding(self._outputs[name]) and arrays[0].ndim > 1:
                return Embeddings(name, self._expected if self._varied else ())
            if head == "Tanh" and self._is_wide(name) and self._pools_embedding(name):
                return HiddenState(name)
            if look_like_pictures(arrays):
                return Pictures(name, self._varied)
        ending: Ending = (
            "activation" if tail & _ACTIVATIONS or ("Sigmoid" in tail and "Mul" in tail) else "linear"
        )
        if tail & {"Sigmoid", "Softmax"} and (_in_unit_range(arrays) or "Concat" in tail):
            ending = "probability"
        return Values(name, ending, self._varied)

    def _is_wide(self, name: str) -> bool:
        first = self._arrays[name][0]
        if not is_real(first) or first.ndim < 2:
            return False
        narrow, wide = sorted((first.shape[1], first.shape[-1]))
        return bool(wide >= _FEATURES and (first.ndim < 4 or narrow > _PICTURE_CHANNELS))

    def _depth(self, name: str) -> int:
        """The most products that lie between this output and another that is computed from it."""
        source = self._outputs[name]
        return max(lineage.products_between(source, output) for output in self._outputs.values())

    def _is_token_states(self, name: str) -> bool:
        return self._arrays[name][0].ndim > 2 and lineage.is_embedding(self._outputs[name])

    def _has_unit_rows(self, name: str) -> bool:
        first = self._arrays[name][0]
        return first.ndim == 2 and np.allclose(np.linalg.norm(first.astype(float), axis=1), 1, atol=0.01)

    def _pools_embedding(self, name: str) -> bool:
        """Whether it is one layer on top of token states that are an output too, as BERT's pooler is."""
        states = (self._outputs[other] for other in self._features if self._is_token_states(other))
        return any(lineage.products_between(source, self._outputs[name]) == 1 for source in states)


def _in_unit_range(arrays: Arrays) -> bool:
    return all(((array >= 0) & (array <= 1)).all() for array in arrays)


def _are_masks(arrays: Arrays) -> bool:
    """Maps of probabilities that are nearly all sure, with whole regions on each side."""
    if arrays[0].ndim < 3 or not _in_unit_range(arrays):
        return False
    on, off, size = (
        sum(map(count, arrays)) for count in (lambda a: (a > 0.9).sum(), lambda a: (a < 0.1).sum(), np.size)
    )
    return bool(min(on, off) > 0 and on > size - on - off)
