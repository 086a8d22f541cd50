"""Choosing the input dimensions to trace as free: the batch, a length, and those that `shapes` frees."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from tensorgraft.errors import ModelError
from tensorgraft.integrations.pytorch.exporting.exporter import NEEDS_FIXED_SIZES
from tensorgraft.integrations.pytorch.exporting.regions import PartitionedTrace, Tensors
from tensorgraft.integrations.pytorch.modules.dimensions import Dimension, candidates, declared_axes
from tensorgraft.integrations.pytorch.modules.small_sizes import runs_alike
from tensorgraft.integrations.pytorch.tracing.sizes import (
    GuardPrinter,
    expression,
    is_free,
    resized,
    shape_text,
)
from tensorgraft.integrations.pytorch.tracing.trace import (
    FlatModule,
    Trace,
    TraceError,
    input_shapes,
    trace,
    value,
)
from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.inputs import Shape


class _Fixed(Exception):
    """The model must be traced again. It carries the reason for each dimension to fix, by index."""


class FreeSizes:
    """Traces a function with as many free dimensions as it computes the same for.

    `settled` is the function `traced`, but fails if its results are nested otherwise than in the trace.
    """

    def __init__(
        self, traced: FlatModule, settled: FlatModule, names: Sequence[str], example: Tensors, shapes: object
    ) -> None:
        self._traced, self._settled, self._names, self._example = traced, settled, names, example
        self._declared, pinned = declared_axes(shapes, names, example)
        found = list(candidates(example))
        free = [d for d in found if pinned.isdisjoint(d.places)]
        self._dimensions = [d for d in free if self._declared.isdisjoint(d.places)]  # those that may be fixed
        self._declared.update(*(d.places for d in free if d not in self._dimensions))
        asked = (d.places[0] for d in found if d not in free and not d.is_guess)
        self._reasons = dict.fromkeys(asked, "`shapes` gives it equal bounds")

    def partition(
        self, partition: Callable[[Trace], PartitionedTrace]
    ) -> tuple[PartitionedTrace, dict[str, str]]:
        """The partitioned trace, and why each dimension that could have been free is not."""
        while True:
            try:
                partitioned = self._attempt(partition)
                break
            except _Fixed as retry:
                self._give_up(*retry.args)
        shapes = [value(node).shape for node in partitioned.inputs.values()]
        fixed = {
            place: why for place, why in self._reasons.items() if not is_free(shapes[place[0]][place[1]])
        }
        return partitioned, {f"{self._names[index]}[{axis}]": why for (index, axis), why in fixed.items()}

    def _attempt(self, partition: Callable[[Trace], PartitionedTrace]) -> PartitionedTrace:
        try:
            traced = self._trace(self._dimensions)
        except TraceError as error:
            if not self._dimensions:
                raise
            raise _Fixed({-1: f"torch.export fails when it is free: {error.reason}"}) from None
        shapes = [value(node).shape for node in traced.arguments[: len(self._example)]]
        if not self._drop_specialised(shapes):
            raise _Fixed({})
        texts = [shape_text(*pair) for pair in zip(self._names, shapes, strict=True)]
        conditions = Conditions(list(GuardPrinter(shapes, texts).assumptions()))
        if faults := self._faults(conditions) or self._faults_at_one(traced):
            raise _Fixed(faults)
        try:
            partitioned = partition(traced)
        except ModelError as error:
            if not self._dimensions:
                raise
            raise _Fixed({-1: str(error)}) from None
        if partitioned.conditions.texts != conditions.texts and (
            faults := self._faults(partitioned.conditions)
        ):
            raise _Fixed(faults)
        costly = self._dimensions and NEEDS_FIXED_SIZES in partitioned.misexported.values()
        if costly and (lost := self._lost(partitioned, partition)):
            raise _Fixed({-1: f"with it free, {lost} more operations stay in PyTorch"})
        return partitioned

    def _trace(self, dimensions: Sequence[Dimension]) -> Trace:
        places = self._declared.union(*(dimension.places for dimension in dimensions))
        free = [{axis for index, axis in places if index == own} for own in range(len(self._example))]
        return trace_free(self._traced, self._example, free)

    def _lost(self, partitioned: PartitionedTrace, partition: Callable[[Trace], PartitionedTrace]) -> int:
        """How many operations the last dimension costs, since the exporter writes some only at fixed sizes.

        A fixed batch refuses calls, so it is kept free unless it costs multiply-accumulates.
        """
        other = partition(self._trace(self._dimensions[:-1]))
        index, axis = self._dimensions[-1].places[0]
        if axis == 0:
            batch = expression(value(partitioned.trace.arguments[index]).shape[0])
            macs = partitioned.host_macs(partitioned.sizes | {batch: self._example[index].shape[0]})
            if macs.total() <= other.host_macs(other.sizes).total():
                return 0
        return max(len(partitioned.left()) - len(other.left()), 0)

    def _give_up(self, faults: Mapping[int, str]) -> None:
        dropped = {index % len(self._dimensions): why for index, why in faults.items()}
        for index, why in dropped.items():
            dimension = self._dimensions[index]
            if not dimension.is_guess or self._takes(dimension, self._size(dimension) + 1):
                self._reasons[dimension.places[0]] = why
        self._dimensions = [d for index, d in enumerate(self._dimensions) if index not in dropped]

    def _drop_specialised(self, shapes: Sequence[torch.Size]) -> bool:
        """Forget the axes that the trace has fixed. False if it fixed a size of 1 at 2."""
        static = {
            (index, axis): size
            for dimension in self._dimensions
            for index, axis in dimension.places
            if not is_free(size := shapes[index][axis])
        }
        why = "the model's code fixes it when it is traced"
        self._give_up(
            {i: why for i, dimension in enumerate(self._dimensions) if dimension.places[0] in static}
        )
        self._dimensions = [
            replace(d, places=[place for place in d.places if place not in static]) for d in self._dimensions
        ]
        return all(size == self._example[index].shape[axis] for (index, axis), size in static.items())

    def _faults(self, conditions: Conditions) -> dict[int, str]:
        """The dimensions along which the trace stops holding, while the module goes on."""
        faults = {}
        for index, dimension in enumerate(self._dimensions):
            for size in dimension.probes:
                shapes = dict(zip(self._names, self._shapes_at(dimension, size), strict=True))
                if broken := conditions.broken_by(shapes):
                    if size < self._size(dimension) or self._takes(dimension, size):
                        faults[index] = (
                            f"the model takes another path at size {size}, which breaks {broken:.100}"
                        )
                    break
        return faults

    def _faults_at_one(self, traced: Trace) -> dict[int, str]:
        """PyTorch does not trace branches on a size of 1, so the trace is run beside the module."""
        return {
            index: "the model computes something else at size 1"
            for index, dimension in enumerate(self._dimensions)
            if not dimension.is_guess
            and not runs_alike(
                traced, self._settled, list(map(resized, self._example, self._shapes_at(dimension, 1)))
            )
        }

    def _takes(self, dimension: Dimension, size: int) -> bool:
        """Whether the module runs at this size. It is traced, as a bad index would crash a GPU."""
        blank = list(map(torch.Tensor.new_empty, self._example, self._shapes_at(dimension, size)))
        with suppress(ModelError):
            return bool(input_shapes(self._settled, blank, [()] * len(blank)))
        return False

    def _size(self, dimension: Dimension) -> int:
        index, axis = dimension.places[0]
        return self._example[index].shape[axis]

    def _shapes_at(self, dimension: Dimension, size: int) -> list[Shape]:
        growth = size - self._size(dimension)
        return [
            tuple(n + growth * ((index, axis) in dimension.places) for axis, n in enumerate(tensor.shape))
            for index, tensor in enumerate(self._example)
        ]


def trace_free(function: FlatModule, example: Tensors, free: Sequence[Collection[int]]) -> Trace:
    """PyTorch never leaves a size of 1 free, so those are traced at 2."""
    blank = [
        tensor.new_empty([max(size, 2) if axis in axes else size for axis, size in enumerate(tensor.shape)])
        for tensor, axes in zip(example, free, strict=True)
    ]
    return trace(function, blank, free)
