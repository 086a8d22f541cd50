"""Keeps the batch first where a model moves it away for a while, which would cost transpositions.

Attention does so to unpack (3, batch, heads, ...) into queries, keys and values, and PyTorch's own works on
(tokens, batch, channels). From such a Transpose on, values are followed as views. Work on single rows is done
before the move instead, and a view is written out only when some other node reads it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph import traits
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.names import stand_in
from tensorgraft.graph.nodes import are_constant, constant, operand, standard_op, writes
from tensorgraft.graph.shape_rules import slice_of
from tensorgraft.graph.shapes import held_sizes
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.graph.specialising.views import View, by_stride, has_batch, sizes_of
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import Dim, at_most

_RESHAPES = traits.operators(Trait.RESHAPES) - {"Identity"}
_PICKS = ("Gather", "Slice", "Split")
_ELEMENTWISE = traits.operators(Trait.ELEMENTWISE)


def keep_batch_first(builder: Rebuilder) -> None:
    model = builder.model
    views: dict[ir.Value | None, View] = {}
    plain: set[ir.Value] = set()  # views that cannot be written more simply than they are

    def write_out(value: ir.Value | None) -> None:
        if value in views and value not in plain and value and (node := value.producer()):
            new = builder.at(node).substitute(value, views[value].written)
            views[new] = views[value]
            plain.add(new)

    for node in [node for node in model.graph if held_sizes(node.outputs[0]) is None]:
        data = operand(node, 0)
        if data not in views and (start := _start(node)):
            found = _moved(node, start)
            plain.update(() if node.op_type in _PICKS else node.outputs)
        else:
            follows = data in views and not (node.op_type in _PICKS and _is_in_place(views[data]))
            found = _moved(node, views[data]) if follows else None
            found = found or _on_rows(builder.at(node), views)
        if found:
            views |= zip(node.outputs, found, strict=False)
        else:
            for value in node.inputs:
                write_out(value)
    for value in list(model.graph.outputs):
        write_out(value)


def _start(node: ir.Node) -> View | None:
    """If the node moves the first axis or unpacks heads, its input as a view of an earlier shape."""
    op, data = standard_op(node), operand(node, 0)
    if op not in (*_PICKS, *_RESHAPES, "Transpose") or not data or not (sizes := sizes_of(data)):
        return None
    if op == "Transpose":
        starts = node.attributes.get_ints("perm", [1])[0] != 0
    elif op in _RESHAPES:
        starts = has_batch(sizes[0]) and any(map(has_batch, (sizes_of(node.outputs[0]) or [])[1:]))
    else:
        reshaped = standard_op(data.producer()) == "Reshape"
        starts = reshaped and len(sizes) == 5 and node.attributes.get_int("axis") in (2, -3)
    if not starts:
        return None
    while (source := data.producer()) and standard_op(source) in _RESHAPES:
        if not (earlier := source.inputs[0]) or not sizes_of(earlier):
            break
        data = earlier
    return View.of(data).reshaped(sizes)


def _is_in_place(view: View) -> bool:
    """Whether the base's first axis still comes first. If its size is 1, it has no run."""
    return list(view.axes[0][:1]) == by_stride(view.runs)[: View.of(view.base).sizes[0] != 1]


def _moved(node: ir.Node, view: View) -> list[View] | None:
    """The outputs of a node that only moves or picks elements."""
    op, shapes = standard_op(node), [sizes_of(value) or [] for value in node.outputs]
    axis, found = node.attributes.get_int("axis", 0), list[View | None]()
    if not all(shapes):
        return None
    if op in _RESHAPES:
        found = [view.reshaped(shapes[0])]
    elif op == "Transpose":
        found = [view.transposed(node.attributes.get_ints("perm") or range(len(view.axes))[::-1])]
    elif op == "Split":
        sizes = [shape[axis] for shape in shapes]
        found = [view.sliced(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    elif op == "Gather" and (index := constant(node.inputs[1])) is not None and index.size == 1:
        place, size = int(index.item()), view.sizes[axis]
        inside = at_most(max(place + 1, -place), size)
        picked = view.sliced(axis, place + size * (place < 0), 1) if inside else None
        found = [picked and picked.reshaped(shapes[0])]
    elif op == "Slice":
        found = [_sliced(node, view, shapes[0])]
    regular = [each for each in found if each and each.is_regular]
    return regular if len(regular) == len(shapes) else None


def _sliced(node: ir.Node, view: View, sizes: list[Dim]) -> View | None:
    starts, ends, axes, steps = (sizes_in(operand(node, index)) for index in range(1, 5))
    if (
        not are_constant(node.inputs[3:])
        or not starts
        or not ends
        or len(starts) != 1
        or steps not in (None, [1])
    ):
        return None
    axis = int(axes[0]) if axes else 0
    taken = slice_of(node, starts[0], ends[0], 1, view.sizes[axis])
    return taken and view.sliced(axis, taken[0], sizes[axis])


def _on_rows(builder: Rebuilder, views: dict[ir.Value | None, View]) -> list[View] | None:
    """The output of a node that treats each row alike, computed on the rows in their stored order."""
    node = builder.node
    moving = [value for value in node.inputs if value and value.const_value is None]
    if not moving or any(value not in views for value in moving) or not _treats_rows_alike(node, moving):
        return None
    first = views[moving[0]]
    rows = replace(first, axes=first.axes[:-1]).runs
    single = [()] if View.of(first.base).sizes[0] == 1 else []
    if not rows or _is_in_place(first) or len({_row_order(views[x]) for x in moving}) > 1:
        return None
    if rows != by_stride(rows) if single else by_stride(first.runs)[0] not in rows:
        return None  # the rows were not moved just to get at the batch
    given: dict[ir.Value | None, Any] = {}
    for value in dict.fromkeys(moving):
        view = views[value]
        leading = by_stride(run for axis in view.axes[:-1] for run in axis)
        given[value] = replace(view, axes=(*single, *((run,) for run in leading), view.axes[-1])).written(
            builder
        )
        if given[value] is not view.base:
            stand_in(given[value], value)
    for fixed in node.inputs if node.op_type in _ELEMENTWISE else ():
        if (array := constant(fixed)) is not None and array.ndim > 1:
            given[fixed] = builder.editor.constant(f"{node.name}/rows", _in_stored_order(array, first))
    result = _repeated_on(builder, [given.get(value, value) for value in node.inputs])
    stand_in(result, node.outputs[0])
    *stored, last = View.of(result).axes[len(single) :]
    runs = dict(zip(by_stride(rows), (run for (run,) in stored), strict=True))
    return [View(result, (*(tuple(runs[run] for run in axis) for axis in first.axes[:-1]), last))]


def _in_stored_order(array: NDArray[Any], view: View) -> NDArray[Any]:
    """A constant that broadcasts to the view, made to broadcast to its rows as they are stored."""
    *leading, channels = (1,) * (len(view.axes) - array.ndim) + array.shape
    sizes = {
        run: int(run.size) if size > 1 else 1
        for size, axis in zip(leading, view.axes, strict=False)
        for run in axis
    }
    order = [list(sizes).index(run) for run in by_stride(sizes)]
    return array.reshape(*sizes.values(), channels).transpose(*order, len(order)).copy()


def _row_order(view: View) -> object:
    rows = by_stride(run for axis in view.axes[:-1] for run in axis)
    return tuple(tuple((run.size, rows.index(run)) for run in axis) for axis in view.axes[:-1])


def _treats_rows_alike(node: ir.Node, moving: list[ir.Value]) -> bool:
    op, attributes = standard_op(node), node.attributes
    ranks = [len(value.shape or ()) for value in node.inputs if value and value not in moving]
    if len(writes(node)) > 1 or not sizes_of(node.outputs[0]):
        return False
    if op in _ELEMENTWISE:
        return all((sizes_of(x) or [])[:-1] == (sizes_of(node.outputs[0]) or [])[:-1] for x in moving)
    if moving != [node.inputs[0]]:
        return False
    last = (-1, len(moving[0].shape or ()) - 1)
    if op == "ReduceMean":
        given = constant(operand(node, 1))
        axes = attributes.get_ints("axes", ()) if given is None else given.ravel().tolist()
        return len(axes) == 1 and axes[0] in last and attributes.get_int("keepdims", 1) == 1
    if op in ("LayerNormalization", "RMSNormalization"):
        return attributes.get_int("axis", -1) in last and all(rank <= 1 for rank in ranks)
    unscaled = attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
    return (
        op in ("Gemm", "MatMul")
        and ranks in ([2], [2, 1])
        and unscaled
        and not attributes.get_int("transA", 0)
    )


def _repeated_on(builder: Rebuilder, inputs: list[Any]) -> ir.Value:
    """The node's work on inputs that may have another rank."""
    node = builder.node
    if node.op_type == "Gemm":
        weights = inputs[1].const_value.numpy().T if node.attributes.get_int("transB", 0) else inputs[1]
        product = builder.add("MatMul", inputs[0], weights)
        return builder.add("Add", product, inputs[2]) if any(inputs[2:]) else product
    attributes: dict[str, Any] = dict(node.attributes)
    attributes |= {name: last for name, last in (("axis", -1), ("axes", [-1])) if name in attributes}
    if node.op_type == "ReduceMean" and len(inputs) > 1:
        inputs[1] = np.array([-1], np.int64)
    return builder.add(node.op_type, *inputs, **attributes)
