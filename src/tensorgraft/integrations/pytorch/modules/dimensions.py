"""Telling from a module's example, and from `shapes`, which axes of its inputs are meant to vary."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from tensorgraft.compiler.shapes import declared_ranges
from tensorgraft.integrations.pytorch.exporting.regions import Tensors
from tensorgraft.runtime.variant import UNNAMED, Spec

Key = TypeVar("Key")
Place = tuple[int, int]  # an input's position, and an axis

_BATCHES = (2, 3, 4, 5, 8, 17)  # the sizes that a trace must hold for
_TOKENS = range(2, 513)  # the same for token ids, up to the longest that the module takes
_NEARBY = 16  # any other length must hold for this many sizes above the example's


@dataclass(frozen=True)
class Dimension:
    """Axes that grow together. Its size is that of the first."""

    places: Sequence[Place]
    probes: Sequence[int]  # the sizes that a trace must hold for, unless the module refuses them too
    is_guess: bool = False  # it may turn out to be a count of features, which is not worth reporting


def candidates(example: Tensors) -> Iterator[Dimension]:
    """The batch is the first axis of the first input, and of every input that is as long."""
    shapes = {index: tensor.shape for index, tensor in enumerate(example) if tensor.ndim}
    if not shapes:
        return
    first = next(iter(shapes))
    batched = {index: shape for index, shape in shapes.items() if shape[0] == shapes[first][0]}
    yield Dimension([(index, 0) for index in batched], _BATCHES)

    def as_long(index: int, axis: int) -> list[Place]:
        """With the same axis of other batched inputs, and the first of unbatched ones, such as positions."""
        others = (
            (i, axis if i in batched else 0) for i, shape in shapes.items() if i != index and len(shape) <= 3
        )
        return [(index, axis), *((i, a) for i, a in others if shapes[i][a : a + 1] == (shapes[index][axis],))]

    ids = [
        i
        for i, shape in batched.items()
        if len(shape) == 2 and example[i].dtype in (torch.int32, torch.int64)
    ]
    if ids and (first in ids or len(shapes[first]) > 3):
        yield from _token_lengths(batched, as_long(ids[0], 1))
    elif len(shapes[first]) <= 3:  # samples of audio, or steps of a series with its features on either side
        for axis, size in list(enumerate(shapes[first]))[1:]:
            if size > 1:
                yield Dimension(as_long(first, axis), range(size + 1, size + 1 + _NEARBY), is_guess=True)


def _token_lengths(shapes: Mapping[int, torch.Size], tokens: Sequence[Place]) -> Iterator[Dimension]:
    """That of the tokens, and those of a decoder's past keys and values and of any other sequence.

    Keys and values are inputs of four axes that come in pairs. A mask that covers both the past and the
    new tokens grows with either.
    """
    length = shapes[tokens[0][0]][1]
    every = list(shapes.values())
    others: dict[int, list[Place]] = {}
    for index, shape in shapes.items():
        if len(shape) == 4 and every.count(shape) > 1:
            others.setdefault(shape[2], []).append((index, 2))
    pasts, masks = set(others), []
    for index, shape in shapes.items():
        if len(shape) == 2 and shape[1] - length in pasts:
            others[shape[1] - length].append((index, 1))
            masks.append((index, 1))
        elif len(shape) in (2, 3) and (index, 1) not in tokens:
            others.setdefault(shape[1], []).append((index, 1))
    if length > 1 or not pasts:  # a decoder step takes one token
        yield Dimension([*tokens, *masks], _TOKENS)
    for size, places in others.items():
        if size > 1:
            yield Dimension(places, range(size + 1, size + 1 + _NEARBY), is_guess=True)


def ties(example: Mapping[Key, torch.Tensor]) -> Iterator[tuple[tuple[Key, int], tuple[Key, int], int]]:
    """Sizes that belong together though a trace may not show it: those of a mask, and of a decoder's cache.

    In each, the first size is the second plus the number.
    """
    keys, tensors = list(example), tuple(example.values())
    groups = [dimension.places for dimension in candidates(tensors)]
    if not any(axis == 2 and tensors[index].ndim == 4 for places in groups for index, axis in places):
        # Two sequences of tokens may be equally long by chance, and then nothing tells whose a mask is.
        matrices = [i for i, t in enumerate(tensors) if t.ndim == 2 and not t.is_floating_point()]
        masks = [i for i in matrices[1:] if ((tensors[i] == 0) | (tensors[i] == 1)).all()]
        alike = [i for i in matrices if tensors[i].shape == tensors[matrices[0]].shape]
        groups = [[(i, axis) for i in alike] for axis in (0, 1) if masks and masks == matrices[1:]]
    shared = Counter(place for places in groups for place in places)
    for (first, along), *others in groups:
        for index, axis in (place for place in others if shared[place] == 1):
            offset = tensors[index].shape[axis] - tensors[first].shape[along]
            yield (keys[index], axis), (keys[first], along), offset


def declared_axes(shapes: object, names: Sequence[str], example: Tensors) -> tuple[set[Place], set[Place]]:
    """The axes that `shapes` frees, and those that it fixes. A single shape says nothing of the batch."""
    specs = [Spec(name, (UNNAMED,) * tensor.ndim, "") for name, tensor in zip(names, example, strict=True)]
    free, pinned = set(), set()
    for name, bounds in declared_ranges(shapes, specs).items():
        index = names.index(name)
        for axis, sizes in enumerate(zip(example[index].shape, *bounds[:3], strict=True)):
            if len(set(sizes)) > 1:
                free.add((index, axis))
            elif axis or not bounds.bare:
                pinned.add((index, axis))
    return free, pinned
