"""Finds the mean and the variance of a group or instance normalisation, which one read can give together.

`ir/operators/normalization.py` lowers them to two passes over the image, each followed by a mean over the
channels of each group.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tensorgraft.ir.expression import Apply, Constant, Count, Expression, Load, Result, loads, walk
from tensorgraft.ir.layer import Copy, Layer, Reduce
from tensorgraft.ir.passes.reshaping import only_reshapes
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.shapes.dim import Dim, is_free, product

LARGEST_GROUP = 2048  # channels


@dataclass(frozen=True, eq=False)
class Moments:
    layers: tuple[Layer, ...]  # all that it stands for, in running order
    first: Reduce  # the sum over the pixels
    size: int  # channels in a group
    mean: str
    # Its epilogue, of the sum of the squared deviations over `divisor`, gives the last layer's output.
    spread: Reduce
    divisor: Dim


def find(program: Program) -> Iterator[Moments]:
    position = {layer: index for index, layer in enumerate(program.layers)}
    for layer in program.layers:
        if isinstance(layer, Reduce) and (found := _ending_in(program, layer)):
            others = set(program.readers[found.mean]) - {layer}
            if all(position[reader] > position[found.layers[-1]] for reader in others):
                yield found


def _ending_in(program: Program, squares: Reduce) -> Moments | None:
    match squares.operand:
        case Apply("Mul", (Apply("Sub", (Load(image), Load(mean))) as deviation, same)) if same is deviation:
            pass
        case _:
            return None
    pixels, channels = product(squares.shape[axis] for axis in squares.axes), squares.shape[-1]
    whole = program.tensors[image].shape == squares.shape and not is_free(channels)
    if not whole or squares.kind != "sum" or squares.axes.stop != len(squares.shape) - 1:
        return None
    for first in program.readers[image]:
        if not isinstance(first, Reduce) or not _is_mean(first, pixels):
            continue
        if (first.shape, first.axes, loads(first.operand)) != (squares.shape, squares.axes, (image,)):
            continue
        if first.output == mean:
            found = Moments((first, squares), first, 1, mean, squares, 1)
        elif (means := _over_groups(program, first)) and (spreads := _over_groups(program, squares)):
            size = means[1].shape[-1]
            same_groups = isinstance(size, int) and spreads[1].shape == means[1].shape
            if not (same_groups and _is_mean(means[1], size) and _divides(squares.epilogue, pixels)):
                continue
            layers = first, *means[0], squares, *spreads[0]
            spread = replace(spreads[1], output=layers[-1].output)
            found = Moments(layers, first, int(size), means[0][-1].output, spread, pixels)
        else:
            continue
        if found.mean == mean and _is_plain(program, found, squares):
            return found
    return None


def _over_groups(program: Program, sums: Reduce) -> tuple[list[Layer], Reduce] | None:
    """The layers that give each channel a sum over its group, and the one among them that adds."""

    def after(layer: Layer) -> Layer | None:
        readers = program.readers[layer.output]
        return readers[0] if len(readers) == 1 and layer.output not in program.outputs else None

    split = after(sums)
    before = [split] if isinstance(split, Copy) and only_reshapes(split) else []  # one group needs none
    adding = after(before[0]) if before else split
    match adding, adding and after(adding):
        case Reduce(operand=Load(source), kind="sum", shape=(_, groups, n, size)) as each, Copy() as join:
            fits = program.tensors[source].shape[1:] == (groups, 1, size) and each.axes == range(3, 4)
            fits &= n == size and groups * size == sums.shape[-1] and each.reads == (source,)
            return ([*before, each, join], each) if fits and only_reshapes(join) else None
    return None


def _is_mean(layer: Reduce, count: Dim) -> bool:
    return layer.kind == "sum" and isinstance(layer.operand, Load) and _divides(layer.epilogue, count)


def _divides(epilogue: Expression, count: Dim) -> bool:
    match epilogue:
        case Apply("Div", (Result(), Count(size))):
            return size == count
        case Apply("Div", (Result(), Constant(value))):
            return isinstance(count, int) and not value.ndim and bool(value == np.float32(count))
    return False


def _is_plain(program: Program, found: Moments, squares: Reduce) -> bool:
    """Whether nothing is rounded on the way, and the last epilogue is the same for every channel."""
    leaves = walk(found.spread.epilogue)
    uniform = not any(isinstance(x, Load) or (isinstance(x, Constant) and x.value.ndim) for x in leaves)
    steps = [layer.output for layer in found.layers[:-1] if layer.output != found.mean]
    kept = (*squares.shape[: squares.axes.start], *[1] * len(squares.axes), squares.shape[-1])
    return (
        uniform
        and found.size <= LARGEST_GROUP
        and program.tensors[found.mean].shape == kept
        and all(program.tensors[name].dtype == FLOAT32 for name in (*steps, found.mean))
    )
