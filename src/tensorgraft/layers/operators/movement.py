"""Operators that move elements and compute nothing."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from tensorgraft.layers.operators.draft import Draft, Order, natural
from tensorgraft.layers.operators.table import (
    Unsupported,
    constant_array,
    dims,
    lowers,
    operand,
    optional_operand,
)


@lowers("Identity")
def identity(draft: Draft, node: ir.Node) -> None:
    source = operand(node, 0)
    draft.alias(node.outputs[0], source, natural(len(dims(source))))


@lowers("Dropout")
def dropout(draft: Draft, node: ir.Node) -> None:
    training = optional_operand(node, 2)
    if training is not None and constant_array(training, "training mode").any():
        raise Unsupported("training mode")
    identity(draft, node)


@lowers("Transpose")
def transpose(draft: Draft, node: ir.Node) -> None:
    source = operand(node, 0)
    permutation = node.attributes.get_ints("perm") or natural(len(dims(source)))[::-1]
    draft.alias(node.outputs[0], source, tuple(permutation))


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(draft: Draft, node: ir.Node) -> None:
    source, output = operand(node, 0), node.outputs[0]
    if math.prod(dims(source)) != math.prod(dims(output)):
        raise Unsupported("shapes that differ in size")
    view = draft.view(source)
    before, after = _reshape_orders(dims(source), dims(output), view.order)
    draft.copy((str(node.name),), view.tensor, view.moves(before), draft.write(output, after))


def _reshape_orders(old: Sequence[int], new: Sequence[int], held: Order) -> tuple[Order, Order]:
    """Orders of the old and the new shape that list the same elements, as near as can be to `held`.

    A reshape merges and splits axes only within runs, and the runs can stay where they are: (N, C, H, W)
    held channels-last becomes (N, C, H * W) held channels-last. The first axis is kept first.
    """
    cuts = set(_starts(old)) & set(_starts(new))

    def runs(shape: Sequence[int]) -> dict[int, int]:
        starts = _starts(shape)
        return {a: max(cut for cut in cuts if cut <= starts[a]) for a, size in enumerate(shape) if size > 1}

    old_runs, new_runs = runs(old), runs(new)
    place = {old_runs[axis]: held.index(axis) for axis in reversed(held) if axis in old_runs}
    if 0 in new_runs:
        place[new_runs[0]] = 0

    def order(rank: int, run_of: dict[int, int]) -> Order:
        return tuple(sorted(range(rank), key=lambda axis: place[run_of[axis]] if axis in run_of else 0))

    return order(len(old), old_runs), order(len(new), new_runs)


def _starts(shape: Sequence[int]) -> list[int]:
    """For each axis, the number of elements in the axes before it."""
    return [math.prod(shape[:axis]) for axis in range(len(shape))]
