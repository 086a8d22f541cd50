"""Gathers by indices that only count positions, as slices or as plain Gathers by constant places.

`mask[arange(batch)[:, None], arange(keys)]` is how Hugging Face models read their attention masks, and
`table[arange(length)]` their position embeddings. A comparison of positions that cannot fail is folded too.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph import traits
from tensorgraft.graph.nodes import constant, operand, standard_op, written_by
from tensorgraft.graph.shapes import held_sizes, known_shape, set_triangle
from tensorgraft.graph.specialising.positions import PositionAnalysis, Positions
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import Dim, Dims, all_fixed, at_most, is_free, product
from tensorgraft.shapes.guards import assume_at_most


def settle_indices(start: Rebuilder) -> None:
    positions, highest = PositionAnalysis(), dict[ir.Value | None, Dim]()
    pending = list(reversed(start.model.graph))
    while pending:
        builder, known = start.at(node := pending.pop()), len(start.editor.added)
        op = standard_op(node)
        if op in ("Gather", "GatherND", "GatherElements") and held_sizes(node.outputs[0]) is None:
            data, indices = node.inputs
            assert data is not None and indices is not None
            if op == "GatherElements":
                _from_one_row(builder, data, indices)
                _from_each_matrix(builder, data, indices)
            elif op == "GatherND":
                _by_coordinates(builder, data, indices, positions)
            elif indices.const_value is None and (found := positions(indices)):
                _by_positions(builder, data, found)
            elif indices in highest and data.shape and isinstance(rows := data.shape[0], int):
                assume_at_most(highest[indices] + 1, rows, _table_ends(node, rows))
        elif traits.has(node, Trait.COMPARES):
            _fold_comparison(builder, *map(positions, node.inputs))
        pending += reversed(start.editor.added[known:])
        if node.graph is not None:
            positions.follow(node)
            _follow_counts(node, highest)


def _table_ends(node: ir.Node, rows: Dim) -> str:
    return f"{node.op_type} node '{node.name}' has {rows} entries to take"


def _follow_counts(node: ir.Node, highest: dict[ir.Value | None, Dim]) -> None:
    """The largest position of a model that counts its tokens. A mistake only costs another build."""
    op, first, second = standard_op(node), operand(node, 0), constant(operand(node, 1))
    if op == "CumSum" and second is not None and (shape := known_shape(first)):
        highest[node.outputs[0]] = shape[int(second.item())]
    elif first in highest and (op in ("Add", "Cast", "Mul") or traits.has(node, Trait.RESHAPES)):
        added = int(second.max()) if op == "Add" and second is not None else 0
        highest[node.outputs[0]] = highest[first] + added


def _fold_comparison(builder: Rebuilder, left: Positions | None, right: Positions | None) -> None:
    node = builder.node
    shape, negated = known_shape(node.outputs[0]), right and right.times(-1)
    if not left or not negated or not shape or not is_free(*shape) or node.op_type == "Equal":
        return
    difference = left.broadcast(shape).plus(negated.broadcast(shape))
    slack = difference.times(-1 if node.op_type.startswith("Less") else 1)
    assert slack
    (low, high), needed = slack.ends, 0 if node.op_type.endswith("OrEqual") else 1
    if (holds := at_most(needed, low)) or at_most(high + 1, needed):
        builder.finish(builder.add("Expand", np.array(holds), builder.sizes(shape)))
    elif slack.table is None and not any(slack.steps[:-2]) and shape[-2:-1] == shape[-1:]:
        test = *slack.steps[-2:], slack.offset - needed
        if test in ((1, -1, 0), (-1, 1, -1)):  # `row - column >= 0`, or its opposite
            set_triangle(node.outputs[0], below=test[0] == 1)


def _by_positions(builder: Rebuilder, data: ir.Value, places: Positions) -> None:
    shape = known_shape(data)
    if not shape or builder.node.attributes.get_int("axis", 0) % len(shape):
        return
    if data.const_value is not None:
        assume_at_most(places.ends[1] + 1, shape[0], _table_ends(builder.node, shape[0]))
        if is_free(places.offset) or places.table is not None:
            return  # it stays a look-up
    flattening = data.producer()
    source = flattening.inputs[0] if flattening and traits.has(flattening, Trait.RESHAPES) else None
    whole = known_shape(source) or ()
    count = next((n for n in range(len(whole), 1, -1) if product(whole[:n]) == shape[0]), 0)
    if not (source and count and _pick(builder, source, whole[:count], shape[1:], places)):
        _pick(builder, data, shape[:1], shape[1:], places)


def _by_coordinates(
    builder: Rebuilder, data: ir.Value, indices: ir.Value, positions: PositionAnalysis
) -> None:
    shape, wanted = known_shape(data), known_shape(indices)
    if not shape or not wanted or builder.node.attributes.get_int("batch_dims", 0) != 0:
        return
    if (places := constant(indices)) is not None:
        _by_constant(builder, data, shape, places)
        return
    if wanted[-1] == 1:
        builder.finish(builder.add("Gather", data, builder.reshape(indices, wanted[:-1]), axis=0))
        return
    concat = written_by(indices, "Concat")
    parts = list(map(positions, concat.inputs if concat else [indices]))
    if len(parts) != wanted[-1]:
        return
    flat: Positions | None = Positions(wanted[:-1], 0, (0,) * (len(wanted) - 1))
    for part, size in zip(parts, shape, strict=False):
        part, flat = part and part.reshaped(wanted[:-1]), flat and flat.times(size)
        if not part or not flat or not _is_inside(builder.node, part, size):
            return
        flat = flat.plus(part)
    assert flat
    _pick(builder, data, shape[: len(parts)], shape[len(parts) :], flat)


def _is_inside(node: ir.Node, places: Positions, size: Dim) -> bool:
    low, high = places.ends
    return at_most(0, low) and assume_at_most(high + 1, size, f"{node.op_type} node '{node.name}' needs it")


def _pick(builder: Rebuilder, data: ir.Value, picked: Dims, rest: Dims, places: Positions) -> bool:
    """Rewrites a Gather of rows of shape `rest`, by their flat places among the axes `picked`."""
    strides = [product(picked[axis + 1 :]) for axis in range(len(picked))]
    walks = [
        (step, size) for step, size in zip(places.steps, places.shape, strict=True) if step and size != 1
    ]
    counts: list[Dim] = [1] * len(picked)
    for axis in (axis for axis, size in enumerate(picked) if size != 1):
        if walks and walks[0][0] == strides[axis]:
            counts[axis] = walks.pop(0)[1]
    if walks or places.table is not None:
        return _within_samples(builder, data, picked, rest, places)
    starts: list[Dim] = [*[0] * (len(picked) - 1), places.offset]
    ends = [start + count for start, count in zip(starts, counts, strict=True)]
    inside = (Positions((n,), start, (1,)) for start, n in zip(starts, counts, strict=True))
    if not all(_is_inside(builder.node, each, size) for each, size in zip(inside, picked, strict=True)):
        return False
    kept = [size if step else 1 for step, size in zip(places.steps, places.shape, strict=True)]
    value = builder.reshape(data, [*picked, *rest])
    if value.const_value is not None and not is_free(*starts, *ends):
        cut: Any = tuple(map(slice, starts, ends))
        value = builder.editor.constant(f"{builder.node.name}/rows", value.const_value.numpy()[cut])
    elif value.const_value is not None:  # a table is reshaped before it is cut, so that it stays a constant
        kept_axis = next((axis for axis, size in enumerate(kept) if size != 1), 0)
        table = value.const_value.numpy()
        if kept:
            table = table.reshape(
                [1] * kept_axis + [-1] + [1] * (len(kept) - kept_axis - 1) + list(all_fixed(rest))
            )
        value = builder.add("Slice", table, builder.sizes(starts), builder.sizes(ends), [kept_axis])
    elif tuple(counts) != picked:
        value = builder.add("Slice", value, builder.sizes(starts), builder.sizes(ends))
    value = builder.reshape(value, [*kept, *rest])
    if tuple(kept) != places.shape or value.const_value is not None:
        value = builder.add("Expand", value, builder.sizes([*places.shape, *rest]))
    builder.finish(value)
    return True


def _within_samples(builder: Rebuilder, data: ir.Value, picked: Dims, rest: Dims, places: Positions) -> bool:
    """The same constant places in each sample."""
    each, inner = product(picked[1:]), places.shape[1:]
    if places.shape[:1] != picked[:1] or places.steps[0] != each:
        return False
    if is_free(*inner, *places.steps[1:], places.offset):
        return False
    steps, counts = all_fixed(places.steps[1:]), np.indices(all_fixed(inner), sparse=True)
    table = np.zeros((1, *all_fixed(inner)), np.int64) + (0 if places.table is None else places.table)
    flat = table[0] + int(places.offset) + sum(map(np.multiply, steps, counts))
    if len(table) > 1 or not _is_inside(builder.node, Positions.of(flat), each):
        return False
    builder.finish(builder.add("Gather", builder.reshape(data, [picked[0], each, *rest]), flat, axis=1))
    return True


def _by_constant(builder: Rebuilder, data: ir.Value, shape: Dims, places: NDArray[Any]) -> None:
    """Gather by coordinates, which lie along the last axis of `places`."""
    if is_free(*shape[: places.shape[-1]]):
        return
    picked, rest = all_fixed(shape[: places.shape[-1]]), shape[places.shape[-1] :]
    if ((places >= np.negative(picked)) & (places < picked)).all() and places.size and 0 not in rest:
        flat = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), picked, mode="wrap")
        rows = builder.reshape(data, [math.prod(picked), *rest])
        builder.finish(builder.add("Gather", rows, np.asarray(flat, np.int64), axis=0))


def _from_one_row(builder: Rebuilder, data: ir.Value, indices: ir.Value) -> None:
    """GatherElements from a constant whose rows are all alike is a look-up in that row."""
    rows = _unexpanded(data)
    if rows is None or not rows.ndim or not rows.size or not data.shape or data.shape[-1] != rows.shape[-1]:
        return
    rows = rows.reshape(-1, rows.shape[-1])
    if builder.node.attributes.get_int("axis", 0) in (-1, len(data.shape) - 1) and (rows == rows[0]).all():
        builder.finish(builder.add("Gather", rows[0], indices))


def _from_each_matrix(builder: Rebuilder, data: ir.Value, indices: ir.Value) -> None:
    """GatherElements along the rows of a stack of matrices, by the same constant places in each."""
    places, shape, wanted = _unexpanded(indices), known_shape(data), known_shape(indices)
    if not builder.node.graph or places is None or not shape or not wanted or len(shape) != 3:
        return
    if is_free(*shape[1:], *wanted[1:]) or shape[:2] != wanted[:2] or places.shape[-2:] != wanted[1:]:
        return
    (height, width), matrices = all_fixed(shape[1:]), places.reshape(-1, *places.shape[-2:])
    along_rows = builder.node.attributes.get_int("axis", 0) in (2, -1)
    if (
        along_rows
        and places.size
        and (places == matrices[0]).all()
        and -width <= places.min() <= places.max() < width
    ):
        flat = matrices[0] % width + np.arange(height)[:, None] * width
        builder.finish(builder.add("Gather", builder.reshape(data, [shape[0], height * width]), flat, axis=1))


def _unexpanded(value: ir.Value) -> NDArray[Any] | None:
    """The constant that the value is, or broadcasts."""
    expand = written_by(value, "Expand")
    return constant(expand.inputs[0] if expand else value)
