"""Gather, which picks by constant places or looks rows up in a constant table."""

import numpy as np
import onnx_ir as ir

from tensorgraft.ir.layer import Lookup
from tensorgraft.ir.operators import integers, selection
from tensorgraft.ir.operators.matcher import is_float
from tensorgraft.ir.operators.movement import write_reshaped
from tensorgraft.ir.operators.program_builder import ProgramBuilder, natural
from tensorgraft.ir.operators.table import Unsupported, constant_array, dims, is_constant, lowers, operand


@lowers("Gather")
def gather(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant indices, not along a free batch; or the rows of a constant table, as in an embedding."""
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
    )
    builder.add(layer)
    if found is not output:
        write_reshaped(builder, node, found, output)
