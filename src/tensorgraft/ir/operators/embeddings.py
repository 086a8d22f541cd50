"""Gather, which picks by constant places or looks rows up in a constant table."""

import numpy as np
import onnx_ir as ir

from tensorgraft.ir.layer import Lookup, Take
from tensorgraft.ir.operators import integers, selection
from tensorgraft.ir.operators.matcher import is_float
from tensorgraft.ir.operators.movement import write_reshaped
from tensorgraft.ir.operators.program_builder import ProgramBuilder, channels_last, natural
from tensorgraft.ir.operators.table import (
    Unsupported,
    axis_of,
    constant_array,
    dims,
    is_constant,
    lowers,
    operand,
)
from tensorgraft.shapes.dim import bounds


@lowers("Gather")
def gather(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant indices; or the rows of a constant table, as in an embedding."""
    if not is_constant(operand(node, 0)):
        selection.gather(builder, node)
        return
    table, ids, output = constant_array(operand(node, 0), "a table"), operand(node, 1), node.outputs[0]
    if node.attributes.get_int("axis", 0) % table.ndim:
        raise Unsupported("a table that is not read by rows")
    in_range = integers.bound(ids) < len(table)
    if not in_range and not is_float(output):
        raise Unsupported("a table of integers, whose indices may be out of range")
    if in_range and (ids in builder.repeated or (table == table[0]).all()):
        places = builder.repeated.get(ids, np.zeros((1,) * len(dims(ids)), np.int64))
        builder.fill(node, output, table[places])
        return
    rows = table.reshape(len(table), -1)
    shape = (*dims(ids), rows.shape[1])
    found = output if dims(output) == shape else builder.step(output, shape)
    layer = Lookup(
        nodes=(str(node.name),),
        indices=(builder.read(ids, natural(len(shape) - 1)),),
        tables=(rows if is_float(output) else rows.astype(np.float32),),
        output=builder.write(found, natural(len(shape))),
        in_range=in_range,
    )
    builder.add(layer)
    if found is not output:
        write_reshaped(builder, node, found, output)


@lowers("GatherElements")
def gather_elements(builder: ProgramBuilder, node: ir.Node) -> None:
    """Indices that are known to be in range, such as clipped ones, for every row of the data."""
    data, places, axis = operand(node, 0), operand(node, 1), axis_of(node, 0)
    order = channels_last(len(dims(data)), axis)
    if any(dims(data)[each] != dims(places)[each] for each in order[:-1]):
        raise Unsupported("indices for only a part of the data")
    if not integers.bound(places) < bounds(dims(data)[axis])[0]:
        raise Unsupported("indices that may be out of range")
    layer = Take(
        nodes=(str(node.name),),
        input=builder.read(data, order),
        places=builder.leaf(places, order),
        output=builder.write(node.outputs[0], order),
    )
    builder.add(layer)
