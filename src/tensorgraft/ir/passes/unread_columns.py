"""Leaves out the columns of a product that the selection after it never picks.

A table of relative positions serves the longest sequence, and a shorter one reads only its middle. This pass
runs after quantization, and leaves alone what is in 8 bits.
"""

from dataclasses import replace

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Result, loads
from tensorgraft.ir.layer import Conv, Copy, Layer, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.verify import verified
from tensorgraft.shapes.dim import is_free

_TILE = 64  # columns; a part of one saves nothing


def with_unread_columns_dropped(program: Program) -> Program:
    tensors, writer = dict(program.tensors), dict(program.writer)
    for layer in program.layers:
        if not isinstance(layer, Resample) or not isinstance(taps := layer.axes[-1], Taps) or taps.fills:
            continue
        match chain := _moves_before(program, layer):
            case [*_, Conv() as conv] if conv.scale is None and not conv.supplied:
                old = len(conv.weight) // conv.groups
            case _:
                continue
        group, column = divmod(taps.index, old)
        new = -(-int(column.max() - column.min() + 1) // _TILE) * _TILE
        if new >= old or any(tensors[each.output].features % old for each in chain):
            continue
        first = min(int(column.min()), old - new)
        kept = [n * old + first + within for n in range(conv.groups) for within in range(new)]
        writer[conv.output] = replace(conv, weight=conv.weight[kept], bias=conv.bias[kept])
        index = group * new + column - first
        writer[layer.output] = replace(layer, axes=(*layer.axes[:-1], replace(taps, index=index)))
        for tensor, name in ((tensors[each.output], each.output) for each in chain):
            tensors[name] = replace(
                tensor, shape=(*tensor.shape[:-1], tensor.features // old * new), origin=None
            )
    if writer == program.writer:
        return program
    return verified(
        replace(program, tensors=tensors, layers=tuple(writer.values())), "dropping unread columns"
    )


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
