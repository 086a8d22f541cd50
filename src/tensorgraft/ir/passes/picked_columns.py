"""Gives a product the columns that the selection after it picks, in the order that is cheapest to read.

A table of relative positions serves the longest sequence, and a shorter one reads only its middle. Where each
row picks by its distance to another token, the product gets a column for each distance. The selection is then
a skewed view, which attention reads in place. This pass runs after quantization, and leaves alone tensors in
8 bits.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Result, loads
from tensorgraft.ir.layer import Conv, Copy, Layer, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.verify import verified
from tensorgraft.shapes.dim import is_free

_TILE = 64  # columns; a part of one saves nothing

# The old number of each new column, and the new column of each pick.
Columns = tuple[NDArray[np.integer], NDArray[np.integer]]


def with_columns_picked(program: Program) -> Program:
    tensors, writer = dict(program.tensors), dict(program.writer)
    for layer in program.layers:
        if not isinstance(layer, Resample) or not isinstance(taps := layer.axes[-1], Taps) or taps.fills:
            continue
        match chain := _moves_before(program, layer):
            case [*_, Conv() as conv] if not conv.supplied:
                old = len(conv.weight) // conv.groups
            case _:
                continue
        row, column = divmod(taps.index, old)
        found = _by_distance(row, column) or _middle(column, old)
        if not found or any(tensors[each.output].features % old for each in chain):
            continue
        new, kept = len(found[0]), np.ravel(np.arange(conv.groups)[:, None] * old + found[0])
        scale = None if conv.scale is None else conv.scale[kept]
        writer[conv.output] = replace(conv, weight=conv.weight[kept], bias=conv.bias[kept], scale=scale)
        index = (row * new + found[1]).astype(np.int32)
        writer[layer.output] = replace(layer, axes=(*layer.axes[:-1], replace(taps, index=index)))
        for tensor, name in ((tensors[each.output], each.output) for each in chain):
            tensors[name] = replace(
                tensor, shape=(*tensor.shape[:-1], tensor.features // old * new), origin=None
            )
    if writer == program.writer:
        return program
    return verified(replace(program, tensors=tensors, layers=tuple(writer.values())), "picking columns")


def _middle(column: NDArray[np.int32], old: int) -> Columns | None:
    new = -(-int(column.max() - column.min() + 1) // _TILE) * _TILE
    first = min(int(column.min()), old - new)
    return (np.arange(first, first + new), column - first) if new < old else None


def _by_distance(row: NDArray[np.int32], column: NDArray[np.int32]) -> Columns | None:
    """If the picks are a Toeplitz matrix, whose rows are the product's."""
    height = int(row.max()) + 1
    width = len(row) // height
    if not 1 < height <= 2 * width or not np.array_equal(row, np.arange(height).repeat(width)[:, None]):
        return None
    matrix = column.reshape(height, width)
    if not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    distance = np.arange(width) - np.arange(height)[:, None] + height - 1
    return np.pad(diagonals, (0, -len(diagonals) % _TILE)), distance.reshape(-1, 1)


def _moves_before(program: Program, reader: Resample | Copy) -> list[Layer]:
    """Back from the reader, the copies that keep the last axis last and then the layer that they copy."""
    name = reader.input
    layer, tensor = program.writer.get(name), program.tensors[name]
    private = program.readers[name] == [reader] and name not in (*program.outputs, *loads(reader.epilogue))
    if (
        not layer
        or not private
        or not isinstance(layer.epilogue, Result)
        or tensor.encoding
        or is_free(tensor.channels)
    ):
        return []
    moves = isinstance(layer, Copy) and layer.order[-1] == len(layer.order) - 1
    return [layer, *_moves_before(program, layer)] if isinstance(layer, Copy) and moves else [layer]
