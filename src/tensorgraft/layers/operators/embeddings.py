"""Gather, which picks by constant places or looks rows up in a constant table."""

import numpy as np
import onnx_ir as ir

from tensorgraft.layers.layer import Lookup
from tensorgraft.layers.operators import integers, selection
from tensorgraft.layers.operators.draft import Draft, natural
from tensorgraft.layers.operators.movement import write_reshaped
from tensorgraft.layers.operators.pieces import is_float
from tensorgraft.layers.operators.table import Unsupported, constant_array, dims, is_constant, lowers, operand


@lowers("Gather")
def gather(draft: Draft, node: ir.Node) -> None:
    """Constant indices, not along a free batch; or the rows of a constant table, as in an embedding."""
    if not is_constant(operand(node, 0)):
        selection.gather(draft, node)
        return
    table, ids, output = constant_array(operand(node, 0), "a table"), operand(node, 1), node.outputs[0]
    if node.attributes.get_int("axis", 0) % table.ndim:
        raise Unsupported("a table that is not read by rows")
    in_range = integers.bound(ids) < len(table)
    if not in_range and not is_float(output):
        raise Unsupported("a table of integers, whose indices may be out of range")
    if in_range and (ids in draft.repeated or (table == table[0]).all()):
        places = draft.repeated.get(ids, np.zeros((1,) * len(dims(ids)), np.int64))
        draft.fill(node, output, table[places])
        return
    rows = table.reshape(len(table), -1)
    shape = (*dims(ids), rows.shape[1])
    found = output if dims(output) == shape else draft.step(output, shape)
    layer = Lookup(
        nodes=(str(node.name),),
        indices=(draft.read(ids, natural(len(shape) - 1)),),
        tables=(rows if is_float(output) else rows.astype(np.float32),),
        output=draft.write(found, natural(len(shape))),
    )
    draft.add(layer)
    if found is not output:
        write_reshaped(draft, node, found, output)
