"""Turns `y[mask] = values` and `y.masked_scatter(mask, values)` into a choice between `y` and the values.

Exporters write both as a `ScatterND` at the places that `NonZero` finds. A running sum of the mask gives each
place the number of its value instead, so no size depends on the data, and the work is linear. Values that
were themselves selected keep their scatter, in the one form that `masked_rows.py` and `bounding/` know.
"""

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import operand, standard_op, written_by
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.size_nodes import SizeNodes
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.shapes.dim import product, quotient


def with_masked_writes_as_choices(model: ir.Model) -> ir.Model | None:
    """A copy of a specialised model, which is yet to be specialised again, or None if nothing changes."""
    if not any(map(_scattered_under, model.graph)):
        return None
    model = model.clone()
    editor = Editor(model.graph)
    start = Rebuilder(model, editor, SizeNodes(editor), model.graph[0])
    changed = False
    for node in filter(_scattered_under, list(model.graph)):
        changed |= _count_by_non_zero(start.at(node))
        if found := _mask_and_values(node):
            _choose(start.at(node), *found)
            changed = True
    return model if changed else None


def _scattered_under(node: ir.Node) -> ir.Value | None:
    """The mask, if the node writes to its true places."""
    if standard_op(node) != "ScatterND" or node.attributes.get_string("reduction", "none") != "none":
        return None
    turn = written_by(node.inputs[1], "Transpose")
    return (
        _before(turn.inputs[0], "NonZero") if turn and turn.attributes.get_ints("perm", (1, 0))[0] else None
    )


def _before(value: ir.Value | None, *ops: str) -> ir.Value | None:
    """The first input of a chain of these operators, of which the first named writes the value."""
    for op in ops:
        node = written_by(value, op)
        value = node.inputs[0] if node else None
    return value


def _count_by_non_zero(builder: Rebuilder) -> bool:
    """Undoes PyTorch's newer form, which scatters single elements and counts rows by summing the mask."""
    data, _, updates = builder.node.inputs
    flatten = written_by(updates, "Reshape")
    if not (expand := written_by(flatten.inputs[0], "Expand") if flatten else None):
        return False
    joined, spread = written_by(expand.inputs[1], "Concat"), _scattered_under(builder.node)
    mask = _before(joined.inputs[0] if joined else expand.inputs[1], "ReduceSum", "Cast", "Reshape")
    shape, leading = known_shape(data), known_shape(mask)
    if not (mask and shape and leading) or mask.dtype != ir.DataType.BOOL:
        return False
    row, column = shape[len(leading) :], _before(spread, "Expand") or spread
    whole_rows = known_shape(column) == (*leading, *[1] * len(row)) and known_shape(spread) == shape
    while column is not mask and (source := _before(column, "Unsqueeze") or _before(column, "Reshape")):
        column = source
    rest = tuple(size for part in (joined.inputs[1:] if joined else ()) for size in sizes_in(part) or [-1])
    if not whole_rows or column is not mask or shape[: len(leading)] != leading or rest != row:
        return False
    places = builder.add("NonZero", mask)
    count = builder.add("Gather", builder.add("Shape", places), [1])
    sizes = builder.add("Concat", count, builder.sizes(row), axis=0) if row else count
    builder.node.replace_input_with(1, builder.add("Transpose", places))
    builder.node.replace_input_with(2, builder.add("Expand", expand.inputs[0], sizes))
    return True


def _mask_and_values(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The values hold one row for all the mask's places, or a row for each and perhaps more."""
    data, mask, values = node.inputs[0], _scattered_under(node), _uncounted(node.inputs[2])
    shape, leading, given = map(known_shape, (data, mask, values))
    if not (mask and values and shape and leading) or given is None or 0 in (*shape, *given):
        return None
    row, own = shape[len(leading) :], given[1:] if len(given) > len(shape) - len(leading) else given
    fits = len(own) <= len(row) and all(a in (1, b) for a, b in zip(own[::-1], row[::-1], strict=False))
    return (mask, values) if fits and shape[: len(leading)] == leading else None


def _uncounted(updates: ir.Value | None) -> ir.Value | None:
    """What the updates were before they were broadcast or cut to the number of places."""
    spread = False  # a slice that is then broadcast may be one row
    while updates and known_shape(updates) is None and (node := updates.producer()):
        op, source = standard_op(node), operand(node, 0)
        idle = op == "Reshape" and source and all(len(x.shape or ()) == 1 for x in (source, updates))
        if not (idle or op == "Expand" or (op == "Slice" and not spread and _takes_first_rows(node))):
            return None
        updates, spread = source, spread or op == "Expand"
    return updates


def _takes_first_rows(node: ir.Node) -> bool:
    given = ((operand(node, index), default) for index, default in ((1, 0), (3, 0), (4, 1)))
    return all(value is None or sizes_in(value) == [default] for value, default in given)


def _choose(builder: Rebuilder, mask: ir.Value, values: ir.Value) -> None:
    data = builder.node.inputs[0]
    rank, given = len(known_shape(data) or ()), known_shape(values) or ()
    if len(given) + len(known_shape(mask) or ()) > rank and given[0] != 1:
        if len(known_shape(mask) or ()) == rank:
            mask, values = _by_rows(builder, mask, values)
        values = builder.add("Gather", values, _numbered(builder, mask))
    leading = known_shape(mask) or ()
    chosen = builder.reshape(mask, [*leading, *[1] * (rank - len(leading))])
    chosen = builder.add("Cast", chosen, to=ir.DataType.BOOL)
    if values.dtype == ir.DataType.BOOL:  # ONNX Runtime has no such Where
        kept = builder.add("And", builder.add("Not", chosen), data)
        builder.editor.rewrite(builder.node, "Or", builder.add("And", chosen, values), kept)
    else:
        builder.editor.rewrite(builder.node, "Where", chosen, values, data)


def _by_rows(builder: Rebuilder, mask: ir.Value, values: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A mask of tokens that was expanded along the channels is summed once for each token."""
    expand, (*leading, width) = written_by(mask, "Expand"), known_shape(mask) or ()
    source = operand(expand, 0) if expand else None
    rows = quotient(product(known_shape(values) or ()), width)
    if not (source and leading and rows) or known_shape(source) != (*leading, 1):
        return mask, values
    return builder.reshape(source, leading), builder.reshape(values, [rows, width])


def _numbered(builder: Rebuilder, mask: ir.Value) -> ir.Value:
    """For each true element, how many come before it. The others have 0."""
    shape = known_shape(mask) or ()
    flat = builder.add("Cast", builder.reshape(mask, [product(shape)]), to=ir.DataType.BOOL)
    ones = builder.add("Cast", flat, to=ir.DataType.INT64)
    earlier = builder.add("CumSum", ones, np.int64(0), exclusive=1)
    return builder.reshape(builder.add("Mul", earlier, ones), shape)
