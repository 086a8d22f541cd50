"""The operators that make a size from the data. Each becomes a padded result and its count."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tensorgraft.custom import detection
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.bounding.counts import Counts, int64, padded_axes, require, shape_of
from tensorgraft.graph.nodes import are_constant, constant, operand, standard_op
from tensorgraft.shapes.dim import Expr, product, usual

SHORTENS = "tensorgraft.shortens"  # in the `meta` of a Slice that takes all of its input or nothing

_FOUND = "tensorgraft.non_zero"
_FLOATS = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def source_of(node: ir.Node) -> Callable[[Counts, ir.Node], None] | None:
    """The rewrite for a node that makes such a size."""
    op = standard_op(node)
    if op == "Slice":
        return first_elements if _ends_on_data(node) else None
    return {"NonZero": non_zero, "Compress": compress, "NonMaxSuppression": non_max_suppression}.get(op or "")


def _ends_on_data(node: ir.Node) -> bool:
    """Whether it is `x[:n]` along one axis, for an `n` that is computed from the data."""
    if node.meta.get(SHORTENS) or sizes_in(operand(node, 2)) is not None or sizes_in(operand(node, 1)) != [0]:
        return False
    return are_constant(node.inputs[3:]) and (not operand(node, 4) or sizes_in(operand(node, 4)) == [1])


def first_elements(counts: Counts, node: ir.Node) -> None:
    data, (axis,) = node.inputs[0], sizes_in(operand(node, 3)) or [0]
    shape, end = list(shape_of(data)), counts.add("Cast", node.inputs[2], to=ir.DataType.INT64)
    size, bound = counts.vector([shape[int(axis)]]), usual(shape[int(axis)])
    end = counts.add("Where", counts.add("Less", end, int64(0)), counts.add("Add", end, size), end)
    require(all(map(usual, shape)))
    shape[int(axis)] = counts.new(counts.add("Min", counts.add("Max", end, int64(0)), size), bound)
    assert data is not None
    node.outputs[0].type = data.type
    counts.give(data, shape)


def non_zero(counts: Counts, node: ir.Node) -> None:
    indices, count = _places(counts, node.inputs[0])
    counts.places.add(counts.give(indices, (len(shape_of(node.inputs[0])), count)))


def compress(counts: Counts, node: ir.Node) -> None:
    data, condition = node.inputs
    shape, axis = list(shape_of(data)), node.attributes.get_int("axis", 0)
    if "axis" not in node.attributes:
        require(not padded_axes(data))
        data, shape = counts.add("Reshape", data, int64(-1)), [product(shape)]
    require(shape_of(condition) == (shape[axis],))
    indices, shape[axis] = _places(counts, condition)
    counts.give(counts.add("Gather", data, counts.add("Reshape", indices, int64(-1)), axis=axis), shape)


def _places(counts: Counts, x: ir.Value | None) -> tuple[ir.Value, Expr]:
    """Exporters repeat NonZero for each use of a mask. All of them get one count."""
    size = usual(product(shape_of(x)))
    require(shape_of(x) and size)
    assert x is not None
    if _FOUND not in x.meta:
        mask = counts.filled(x, 0)
        mask = mask if x.dtype == ir.DataType.BOOL else counts.add("Cast", mask, to=ir.DataType.BOOL)
        indices, count = counts.add_custom(detection.NON_ZERO, mask)
        x.meta[_FOUND] = indices, counts.new(count, size)
    found: tuple[ir.Value, Expr] = x.meta[_FOUND]
    return found


def non_max_suppression(counts: Counts, node: ir.Node) -> None:
    boxes, scores, most, iou, threshold = (operand(node, index) for index in range(5))
    images, classes, length = shape_of(scores)
    require(shape_of(boxes) == (images, length, 4) and boxes and boxes.dtype in _FLOATS)
    require(isinstance(images * classes, int) and most is not None)
    rows, limit = usual(images * classes), constant(most)
    bound = usual(length) if limit is None else min(usual(length), int(limit.item()))
    if rows == 1:
        bound = int(min(bound, _rows_read(node.outputs[0])))
    require(bound > 0 and rows > 0)
    settings = most, iou or np.float32(0), threshold or np.float32("nan")
    selected, found = counts.add_custom(
        detection.NMS,
        boxes,
        scores,
        *(counts.add("Reshape", setting, int64(1)) for setting in settings),
        counts.vector([length]),
        bound=bound,
        center_point_box=node.attributes.get_int("center_point_box", 0),
    )
    if rows > 1:  # the rows of each image and class are moved up to those of the one before
        used = counts.add(
            "Less", np.arange(bound, dtype=np.int64), counts.add("Reshape", found, int64(-1, 1))
        )
        places, found = counts.add_custom(detection.NON_ZERO, counts.add("Reshape", used, int64(-1)))
        selected = counts.add("Gather", selected, counts.add("Reshape", places, int64(-1)))
    counts.places.add(counts.give(selected, (counts.new(found, rows * bound), 3)))


def _rows_read(value: ir.Value) -> float:
    """How many of the value's first rows its readers need. `nms(...)[:100]` can stop at the hundredth box."""
    return math.inf if value.is_graph_output() else max((_rows_used(*use) for use in value.uses()), default=0)


def _rows_used(node: ir.Node, index: int) -> float:
    def given(position: int, default: int | None = None) -> list[int] | None:
        if operand(node, position) is None:
            return None if default is None else [default]
        array = constant(operand(node, position))
        return None if array is None else list(array.ravel())

    op = None if index else standard_op(node)
    keeps_rows = (
        op in ("Cast", "Identity")
        or (op == "Gather" and node.attributes.get_int("axis", 0) > 0)
        or (op == "Squeeze" and min(given(1) or [0]) > 0)
        or (op == "Slice" and (node.meta.get(SHORTENS) or min(given(3) or [0]) > 0))
    )
    if keeps_rows:
        return _rows_read(node.outputs[0])
    if op == "Slice" and (given(1), given(3, 0), given(4, 1)) == ([0], [0], [1]):
        (end,) = given(2) or [-1]
        return math.inf if end < 0 else end
    return math.inf
