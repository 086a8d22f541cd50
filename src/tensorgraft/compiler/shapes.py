"""Which input shapes to build for."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorgraft.builder.outline import Shapes, batched_inputs
from tensorgraft.errors import InputError
from tensorgraft.graph.names import require_known
from tensorgraft.runtime.inputs import check_shapes
from tensorgraft.runtime.variant import Spec

Shape = tuple[int, ...]

_LARGEST_BATCH = 128


class Range(NamedTuple):
    smallest: Shape
    usual: Shape
    largest: Shape


def declared_ranges(shapes: Any, inputs: Sequence[Spec]) -> dict[str, Range]:
    """The `shapes` argument, checked. A model with one input need not name it."""
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        if len(inputs) != 1:
            raise InputError(
                f"shapes is {shapes!r}; the model has {len(inputs)} inputs, so give a dict by name."
            )
        shapes = {inputs[0].name: shapes}
    require_known(shapes, [spec.name for spec in inputs], "input")
    ranges = {name: _range(name, given) for name, given in shapes.items()}
    for corner in zip(*ranges.values(), strict=True):
        check_shapes(dict(zip(ranges, corner, strict=True)), [spec for spec in inputs if spec.name in ranges])
    return ranges


def usual_shapes(
    inputs: Sequence[Spec], declared: Mapping[str, Range], example: Shapes | None, data: Shapes | None
) -> dict[str, Shape] | None:
    """What was declared, else the example's, else the data's, else the model's. None if any stays free."""
    named = {
        dim: size
        for spec in inputs
        if spec.name in declared and spec.shape
        for dim, size in zip(spec.shape, declared[spec.name].usual, strict=True)
        if isinstance(dim, str) and dim != "?"
    }
    shapes = {}
    for spec in inputs:
        seen = (example or data or {}).get(spec.name)
        if spec.name in declared:
            shapes[spec.name] = declared[spec.name].usual
        elif spec.shape is None and seen is None:
            return None
        else:
            dims = list(seen if spec.shape is None and seen is not None else spec.shape or ())
            for axis, dim in enumerate(dims):
                if dim in named:
                    dims[axis] = named[dim]
                elif isinstance(dim, str) and axis == 0:
                    # How the data happens to be batched says nothing of how the engine will be called.
                    dims[axis] = max(1, seen[0]) if example and seen else 1
                elif isinstance(dim, str):
                    if seen is None:
                        return None
                    dims[axis] = seen[axis]
            shapes[spec.name] = tuple(map(int, dims))
    return shapes


def batches_to_tune(
    inputs: Sequence[Spec], declared: Mapping[str, Range], usual: Shapes | None
) -> tuple[int, int, int]:
    batched = batched_inputs(inputs, usual) if usual else []
    for name in batched:
        if name in declared:
            smallest, size, largest = (shape[0] for shape in declared[name])
            return smallest, size, largest
    size = usual[batched[0]][0] if usual and batched else 1
    return 1, size, max(size, _LARGEST_BATCH)


def _range(name: str, given: Any) -> Range:
    three = isinstance(given, Sequence) and len(given) == 3 and all(isinstance(s, Sequence) for s in given)
    corners = list(given) if three else [given] * 3
    if not all(
        isinstance(shape, Sequence) and all(isinstance(n, numbers.Integral) and int(n) > 0 for n in shape)
        for shape in corners
    ):
        raise InputError(
            f"The shape of '{name}' is {given!r}; give sizes of 1 or more, as in (8, 3, 224, 224), "
            "or three shapes: the smallest, the usual and the largest."
        )
    found = Range(*(tuple(map(int, shape)) for shape in corners))
    if len(set(map(len, found))) > 1 or any(not a <= b <= c for a, b, c in zip(*found, strict=True)):
        raise InputError(
            f"The shapes of '{name}' are {tuple(found)}; "
            "they must have one rank, and run from the smallest to the largest in every dimension."
        )
    return found
