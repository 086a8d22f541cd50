"""A convolution whose weights are computed or given in each call, as im2col and a batched GEMM."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.ir.expression import RESULT
from tensorgraft.ir.layer import Window
from tensorgraft.ir.operators.movement import reshaped, write_reshaped
from tensorgraft.ir.operators.products import multiply
from tensorgraft.ir.operators.program_builder import Order, ProgramBuilder, permute
from tensorgraft.ir.operators.selection import select
from tensorgraft.ir.operators.table import Unsupported, dims, operand
from tensorgraft.shapes.dim import all_fixed, is_free, product

_FEWEST_FILTERS = 8  # in a group; with fewer, most of an MMA would be padding


def convolve(builder: ProgramBuilder, node: ir.Node, window: Window, output: ir.Value) -> None:
    """Write the node's result, without its bias."""
    source, weight, groups = operand(node, 0), operand(node, 1), node.attributes.get_int("group", 1)
    (images, channels, *image), (_, filters, *steps) = dims(source), dims(output)
    if is_free(channels, filters, *image) or int(filters) // groups < _FEWEST_FILTERS:
        raise Unsupported("non-constant weights, with a free image size or narrow groups")
    rank, depth, width = len(image), channels // groups, filters // groups
    size, transposed = window.size[-rank:], node.op_type == "ConvTranspose"

    def moved(value: ir.Value, order: Order) -> ir.Value:
        builder.alias(result := builder.step(value, permute(dims(value), order)), value, order)
        return result

    places = {}
    for axis, (old, new) in enumerate(zip(all_fixed(image), all_fixed(steps), strict=True)):
        taps = _taps(window, axis - rank, old, new)
        places[2 + axis] = np.ravel(taps[:, ::-1] if transposed else taps)
    patches = builder.step(source, (images, channels, *map(len, places.values())))
    select(builder, node, source, patches, places)
    split = images, groups, depth, *(n for pair in zip(steps, size, strict=True) for n in pair)
    order = 1, 0, *range(3, len(split), 2), *range(4, len(split), 2), 2
    rows = groups, images * product(steps), window.taps * depth
    left = reshaped(builder, node, moved(reshaped(builder, node, patches, split), order), rows)
    by_group = (groups, depth, width, window.taps) if transposed else (groups, width, depth, window.taps)
    right = moved(reshaped(builder, node, weight, by_group), (0, 2, 3, 1) if transposed else (0, 1, 3, 2))
    right = moved(reshaped(builder, node, right, (groups, width, rows[2])), (0, 2, 1))
    sums = builder.step(output, (*rows[:2], width))
    multiply(builder, node, left, right, sums, lambda order: RESULT)
    sums = reshaped(builder, node, sums, (groups, images, product(steps), width))
    write_reshaped(builder, node, moved(sums, (1, 0, 3, 2)), output)


def _taps(window: Window, axis: int, size: int, steps: int) -> NDArray[Any]:
    """For each step along an axis, the input's place under each tap, or -1 for a zero."""
    place, between = np.divmod(window.places(axis, steps), window.spread[axis])
    return np.where((between == 0) & (place >= 0) & (place < size), place, -1)
