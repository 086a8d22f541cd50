"""Which input shapes to build for."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorgraft.errors import InputError
from tensorgraft.graph.names import require_known
from tensorgraft.graph.symbols import batched_inputs
from tensorgraft.runtime.inputs import Shape, Shapes, check_shapes
from tensorgraft.runtime.variant import UNNAMED, Spec

_GUESSED_SIZE = 64  # which the strides of most networks divide
_LARGEST_BATCH = 128


class Range(NamedTuple):
    smallest: Shape
    usual: Shape
    largest: Shape
    bare: bool = False  # whether one shape was given for all three


def declared_ranges(shapes: Any, inputs: Sequence[Spec]) -> dict[str, Range]:
    """The `shapes` argument, checked. It is by name, in the model's order, or bare for an only input."""
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        if _holds_shapes(shapes, len(inputs)):
            shapes = {spec.name: given for spec, given in zip(inputs, shapes, strict=True)}
        elif len(inputs) == 1:
            shapes = {inputs[0].name: shapes}
        else:
            raise InputError(
                f"shapes is {shapes!r}; the model has {len(inputs)} inputs, so give a dict by name."
            )
    require_known(shapes, [spec.name for spec in inputs], "input")
    ranges = {name: _range(name, given) for name, given in shapes.items()}
    for corner in zip(*(each[:3] for each in ranges.values()), strict=True):
        check_shapes(dict(zip(ranges, corner, strict=True)), [spec for spec in inputs if spec.name in ranges])
    return ranges


def usual_shapes(
    inputs: Sequence[Spec], declared: Mapping[str, Range], example: Shapes | None, data: Shapes | None
) -> Shapes | None:
    """The shapes of all inputs to build and tune for, or None if a size is not known.

    A size is what was declared, else the example's, else the data's, else the model's.
    """
    seen = dict(example or data or {})
    # How the data happens to be batched says nothing of how the engine will be called.
    for name in batched_inputs(inputs, seen) if seen else ():
        seen[name] = (max(1, seen[name][0]) if example else 1, *seen[name][1:])
    return _completed(inputs, {name: each.usual for name, each in declared.items()}, seen)


def guessed_shapes(inputs: Sequence[Spec]) -> Shapes | None:
    """Shapes to check a model at when nothing states its free sizes. None if a rank is not known."""
    guesses = {spec.name: (1, *[_GUESSED_SIZE] * (len(spec.shape) - 1)) for spec in inputs if spec.shape}
    return _completed(inputs, {}, guesses)


def fixes_batch(inputs: Sequence[Spec], declared: Mapping[str, Range], usual: Shapes | None) -> bool:
    """Equal bounds do. A single shape only says which batch to tune for."""
    ranges = [declared[name] for name in (batched_inputs(inputs, usual) if usual else ()) if name in declared]
    return any(not each.bare and each.smallest[0] == each.largest[0] for each in ranges)


def _completed(inputs: Sequence[Spec], declared: Shapes, seen: Shapes) -> Shapes | None:
    by_name = {
        dim: size
        for spec in inputs
        for dim, size in zip(spec.shape or (), declared.get(spec.name, ()), strict=False)
        if dim != UNNAMED
    }

    def completed(spec: Spec) -> Shape | None:
        if spec.name in declared or spec.shape is None:
            return declared.get(spec.name, seen.get(spec.name))
        guess = seen.get(spec.name, (1, *spec.shape[1:]))
        dims = [
            by_name.get(d, size) if isinstance(d, str) else d
            for d, size in zip(spec.shape, guess, strict=False)
        ]
        sizes = tuple(dim for dim in dims if isinstance(dim, int))
        return sizes if len(sizes) == len(dims) else None

    shapes = {spec.name: shape for spec in inputs if (shape := completed(spec)) is not None}
    return shapes if len(shapes) == len(inputs) else None


def batches_to_tune(
    inputs: Sequence[Spec], declared: Mapping[str, Range], usual: Shapes | None
) -> tuple[int, int, int]:
    batched = batched_inputs(inputs, usual) if usual else []
    for name in batched:
        if name in declared:
            smallest, size, largest = (shape[0] for shape in declared[name][:3])
            return smallest, size, largest
    size = usual[batched[0]][0] if usual and batched else 1
    return 1, size, max(size, _LARGEST_BATCH)


def _holds_shapes(given: object, count: int) -> bool:
    return isinstance(given, Sequence) and len(given) == count and all(isinstance(s, Sequence) for s in given)


def _range(name: str, given: Any) -> Range:
    corners = list(given) if _holds_shapes(given, 3) else [given] * 3
    if not all(
        isinstance(shape, Sequence) and all(isinstance(n, numbers.Integral) and int(n) > 0 for n in shape)
        for shape in corners
    ):
        raise InputError(
            f"The shape of '{name}' is {given!r}; give sizes of 1 or more, as in (8, 3, 224, 224), "
            "or three shapes: the smallest, the usual and the largest."
        )
    found = smallest, usual, largest = tuple(tuple(map(int, shape)) for shape in corners)
    if len(set(map(len, found))) > 1 or any(not a <= b <= c for a, b, c in zip(*found, strict=True)):
        raise InputError(
            f"The shapes of '{name}' are {tuple(found)}; "
            "they must have one rank, and run from the smallest to the largest in every dimension."
        )
    return Range(smallest, usual, largest, bare=not _holds_shapes(given, 3))
