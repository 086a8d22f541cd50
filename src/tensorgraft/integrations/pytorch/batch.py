"""Tracing a module with a free batch and length, if it really does the same for all of them."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import torch

from tensorgraft.errors import InputError, ModelError
from tensorgraft.integrations.pytorch.calls import Convention
from tensorgraft.integrations.pytorch.domain import runs_alike
from tensorgraft.integrations.pytorch.regions import Division, Tensors
from tensorgraft.integrations.pytorch.trace import Function, Trace, input_shapes, trace

log = logging.getLogger(__name__)

_PROBES = (2, 3, 4, 5, 8, 17, 64, 129)  # the batch sizes that a trace must hold for
_LONGEST = 512  # it must hold for every length up to this, or up to the longest that the module takes


def divide_with_length(
    convention: Convention, example: Tensors, divide: Callable[[Trace], Division]
) -> Division | None:
    """If the first input looks like token ids, its length is free too, as is every second axis as long."""
    ids = example[0]
    if ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        return None
    free = [{axis for axis in (0, 1) if t.shape[axis : axis + 1] == (ids.shape[axis],)} for t in example]

    def shapes_at(*sizes: int) -> list[tuple[int, ...]]:
        pairs = zip(example, free, strict=True)
        return [
            tuple(sizes[axis] if axis in own else n for axis, n in enumerate(t.shape)) for t, own in pairs
        ]

    def cut(*sizes: int) -> list[torch.Tensor]:
        return [t[tuple(map(slice, shape))] for t, shape in zip(example, shapes_at(*sizes), strict=True)]

    def takes(length: int) -> bool:
        with suppress(ModelError):
            blank = list(map(torch.Tensor.new_empty, example, shapes_at(2, length)))
            return bool(input_shapes(convention.function(), blank, [()] * len(blank)))
        return False

    with suppress(ModelError, InputError):
        traced = trace_free(convention.function(), example, free)
        batch, length = ids.shape
        if all(runs_alike(traced, convention.trial(), cut(*sizes)) for sizes in ((1, length), (batch, 1))):
            division = divide(traced)
            if not division.cut.fallbacks and all(division.holds(shapes_at(n, length)) for n in _PROBES):
                refused = (n for n in range(2, _LONGEST + 1) if not division.holds(shapes_at(2, n)))
                if (first := next(refused, None)) is None or (first > length and not takes(first)):
                    return division
    log.info("The model depends on its length, which is fixed at the example's.")
    return None


def divide_with_batch(
    convention: Convention,
    example: Tensors,
    free: Sequence[Collection[int]],
    divide: Callable[[Trace], Division],
) -> Division:
    """The batch is the first axis of the first input, and of every other input that is as long."""
    sizes = [tensor.shape[0] for tensor in example if tensor.ndim]
    batched = [bool(sizes) and tensor.shape[:1] == (sizes[0],) for tensor in example]

    def shapes_at(size: int) -> list[tuple[int, ...]]:
        return [(size, *t.shape[1:]) if b else tuple(t.shape) for t, b in zip(example, batched, strict=True)]

    with suppress(ModelError, InputError):
        axes = [{*own, 0} if b else own for own, b in zip(free, batched, strict=True)]
        traced = trace_free(convention.function(), example, axes)
        single = [t[:1] if b else t for t, b in zip(example, batched, strict=True)]
        if runs_alike(traced, convention.trial(), single):
            division = divide(traced)
            if all(division.holds(shapes_at(size)) for size in _PROBES):
                return division
    log.info("The model depends on its batch size, which is fixed at the example's.")
    return divide(trace_free(convention.function(), example, free))


def trace_free(function: Function, example: Tensors, free: Sequence[Collection[int]]) -> Trace:
    """PyTorch never leaves a size of 1 free, so those are traced at 2."""
    return trace(function, list(map(_at_least_two, example, free)), free)


def _at_least_two(tensor: torch.Tensor, axes: Collection[int]) -> torch.Tensor:
    return tensor.new_empty(
        [max(size, 2) if axis in axes else size for axis, size in enumerate(tensor.shape)]
    )
