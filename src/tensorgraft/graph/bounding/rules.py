"""How each operator runs on padded values. A rule rewrites its node, or first raises `NeedsRealSize`.

When a rule is called, the shapes of the node's inputs and outputs are in terms of the counts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.bounding.counts import Counts, NeedsRealSize, int64, padded_axes, require, shape_of
from tensorgraft.graph.nodes import constant, operand, written_by
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import Dim, Expr, maximum, product, usual

Rule = Callable[[Counts, ir.Node], None]
RULES: dict[str | None, Rule] = {}


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def _input(node: ir.Node, index: int) -> ir.Value:
    if (value := operand(node, index)) is None:
        raise NeedsRealSize
    return value


def _sizes(node: ir.Node, index: int) -> list[Dim]:
    if (sizes := sizes_in(operand(node, index))) is None:
        raise NeedsRealSize
    return sizes


def _usual(sizes: Sequence[Dim]) -> Any:
    return int64(*map(usual, sizes))


def _axis(node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % len(shape_of(node.inputs[0]))


def _require_broadcast(value: ir.Value | None, output: ir.Value) -> None:
    """A size that depends on the data may be 1, and would then be spread."""
    pairs = zip(shape_of(value)[::-1], shape_of(output)[::-1], strict=False)
    require(all(size in (1, full) for size, full in pairs))


def _require_only_first(node: ir.Node) -> None:
    require(not any(map(padded_axes, node.inputs[1:])))


def _extreme(value: ir.Value, *, lowest: bool) -> Any:
    assert value.dtype is not None
    if value.dtype.is_floating_point():
        return -np.inf if lowest else np.inf
    require(value.dtype != ir.DataType.BOOL)
    limits = np.iinfo(value.dtype.numpy())
    return limits.min if lowest else limits.max


@rule(*traits.operators(Trait.ELEMENTWISE))
def elementwise(counts: Counts, node: ir.Node) -> None:
    for value in filter(None, node.inputs):
        _require_broadcast(value, node.outputs[0])
    dtype = node.outputs[0].dtype
    if node.op_type in ("Div", "Mod") and dtype and dtype.is_integer():
        node.replace_input_with(1, counts.filled(_input(node, 1), 1))


@rule("Identity", "Transpose", "Unsqueeze")
def unchanged(counts: Counts, node: ir.Node) -> None:
    _require_only_first(node)


@rule("Flatten", "Reshape", "Squeeze")
def reshape(counts: Counts, node: ir.Node) -> None:
    """The real elements keep their places if as many elements lie before each padded axis as did."""

    def runs(value: ir.Value | None) -> list[Dim]:
        return [product(shape_of(value)[:axis]) for axis in padded_axes(value)]

    data, output = _input(node, 0), node.outputs[0]
    require(runs(data) == runs(output) and product(shape_of(data)) == product(shape_of(output)))
    counts.editor.rewrite(node, "Reshape", data, _usual(shape_of(output)))


@rule("Expand")
def expand(counts: Counts, node: ir.Node) -> None:
    _require_broadcast(node.inputs[0], node.outputs[0])
    counts.editor.set_input(node, 1, _usual(_sizes(node, 1)))


@rule("ConstantOfShape")
def constant_of_shape(counts: Counts, node: ir.Node) -> None:
    counts.editor.set_input(node, 0, _usual(_sizes(node, 0)))


@rule("Range")
def count_up(counts: Counts, node: ir.Node) -> None:
    (end,), start = _sizes(node, 1), constant(node.inputs[0])
    if start is None or constant(node.inputs[2]) is None:
        raise NeedsRealSize
    counts.editor.set_input(node, 1, np.array(usual(end), start.dtype))


@rule("Slice")
def slice_from_start(counts: Counts, node: ir.Node) -> None:
    starts, ends = _sizes(node, 1), _sizes(node, 2)
    axes = _sizes(node, 3) if operand(node, 3) else range(len(starts))
    steps = _sizes(node, 4) if operand(node, 4) else [1] * len(starts)
    for start, axis, step in zip(starts, axes, steps, strict=True):
        require(isinstance(start + axis + step, int))
        if any(isinstance(shape_of(x)[int(axis)], Expr) for x in (node.inputs[0], node.outputs[0])):
            require(start >= 0 and step > 0)
    counts.editor.set_input(node, 2, _usual(ends))


@rule("Split", "Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin")
def along_a_fixed_axis(counts: Counts, node: ir.Node) -> None:
    require(_axis(node, -1 if "max" in node.op_type else 0) not in padded_axes(node.inputs[0]))
    require(operand(node, 1) is None or constant(node.inputs[1]) is not None)


@rule("Concat")
def concat(counts: Counts, node: ir.Node) -> None:
    """Along a padded axis, a gather closes the gaps."""
    axis, shape = _axis(node, 0), shape_of(node.outputs[0])
    parts = list(map(shape_of, node.inputs))
    require(all(part[:axis] + part[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for part in parts))
    if not any(isinstance(part[axis], Expr) for part in parts[:-1]):
        return
    total = usual(shape[axis])
    places: Any = np.arange(total, dtype=np.int64)
    source = places
    end: Dim = 0
    for part in parts[:-1]:
        end += part[axis]
        gap = counts.vector([usual(part[axis]) - part[axis]])
        skipped = counts.add("Where", counts.add("Less", places, counts.vector([end])), int64(0), gap)
        source = counts.add("Add", source, skipped)
    joined = counts.add("Concat", *node.inputs, axis=axis)
    source = counts.add("Clip", source, np.int64(0), np.int64(total - 1))
    counts.editor.rewrite(node, "Gather", joined, source, axis=axis)


def _safe_indices(counts: Counts, indices: ir.Value, size: Dim) -> ir.Value:
    """Indices into an axis of this size, which are 0 in their padding."""
    if indices in counts.places:
        return indices
    if not isinstance(size, Expr):
        return counts.filled(indices, 0)
    require(indices.const_value is None)  # whether it is in range is for the host to say
    safe = counts.add("Cast", counts.filled(indices, 0), to=ir.DataType.INT64)
    wrapped = counts.add("Add", safe, counts.scalar(size))
    return counts.add("Where", counts.add("Less", safe, np.int64(0)), wrapped, safe)


@rule("Gather")
def gather(counts: Counts, node: ir.Node) -> None:
    size = shape_of(node.inputs[0])[_axis(node, 0)]
    node.replace_input_with(1, _safe_indices(counts, _input(node, 1), size))


@rule("GatherND")
def gather_nd(counts: Counts, node: ir.Node) -> None:
    data, indices = _input(node, 0), _input(node, 1)
    depth = shape_of(indices)[-1]
    require(isinstance(depth, int) and not node.attributes.get_int("batch_dims", 0))
    require(indices in counts.places or all(axis >= depth for axis in padded_axes(data)))
    node.replace_input_with(1, _safe_indices(counts, indices, 1))


@rule("ScatterElements", "ScatterND")
def scatter_rows(counts: Counts, node: ir.Node) -> None:
    """Whole rows alone, which replace the data's or are added to them."""
    data, indices, updates = (_input(node, index) for index in range(3))
    (count, *row), reduction = shape_of(updates), node.attributes.get_string("reduction", "none")
    require(not node.attributes.get_int("axis", 0) and padded_axes(indices) in ([], [0]))
    require(reduction in ("none", "add") and data.dtype != ir.DataType.BOOL)
    if node.op_type == "ScatterElements" and (spread := written_by(indices, "Expand")):
        indices = _input(spread, 0)
    depth = len(shape_of(data)) - len(row)
    expected = (count, depth) if node.op_type == "ScatterND" else (count, *[1] * len(row))
    require(shape_of(indices) == expected and list(shape_of(data)[depth:]) == row)
    leading, shape = shape_of(data)[:depth], _usual(shape_of(data))
    targets = counts.add("Cast", counts.add("Reshape", indices, int64(-1, depth)), to=ir.DataType.INT64)
    if indices not in counts.places:
        wrapped = counts.add("Add", targets, counts.vector(leading))
        targets = counts.add("Where", counts.add("Less", targets, np.int64(0)), wrapped, targets)
    if depth > 1:
        strides = _usual([product(leading[axis + 1 :]) for axis in range(depth)])
        targets = counts.add("ReduceSum", counts.add("Mul", targets, strides), int64(1))
    targets, rows = counts.add("Reshape", targets, int64(-1)), usual(product(leading))
    flat = counts.add("Reshape", data, _usual([rows, *row]))
    write = _replaced_rows if reduction == "none" else _added_rows
    counts.editor.rewrite(node, "Reshape", write(counts, flat, rows, targets, updates), shape)


def _replaced_rows(
    counts: Counts, data: ir.Value, rows: int, targets: ir.Value, updates: ir.Value
) -> ir.Value:
    """Each row finds out which update it takes. Padding goes to a row past the last."""
    count, *row = shape_of(updates)
    if isinstance(count, Expr):
        targets = counts.add("Where", counts.exists(count), targets, np.int64(rows))
    nothing, numbers = np.full(rows + 1, -1, np.int64), np.arange(usual(count), dtype=np.int64)
    chosen = counts.add(
        "Slice", counts.add("ScatterElements", nothing, targets, numbers), int64(0), int64(rows)
    )
    hit = counts.add("Reshape", counts.add("GreaterOrEqual", chosen, np.int64(0)), int64(-1, *[1] * len(row)))
    found = counts.add("Gather", updates, counts.add("Clip", chosen, np.int64(0), numbers[-1]))
    return counts.add("Where", hit, found, data)


def _added_rows(counts: Counts, data: ir.Value, rows: int, targets: ir.Value, updates: ir.Value) -> ir.Value:
    """Padding adds zeros, evenly to all rows so that none has a long loop."""
    if isinstance(count := shape_of(updates)[0], Expr):
        targets = counts.add("Where", counts.exists(count), targets, np.arange(usual(count)) % rows)
    places = counts.add("Reshape", targets, int64(-1, 1))
    return counts.add("ScatterND", data, places, counts.filled(updates, 0, [0]), reduction="add")


@rule("Pad")
def pad(counts: Counts, node: ir.Node) -> None:
    data, amounts = _input(node, 0), _sizes(node, 1)
    rank, value = len(shape_of(data)), operand(node, 2)
    require(operand(node, 3) is None and all(isinstance(amount, int) for amount in amounts[:rank]))
    if growing := [axis for axis in range(rank) if amounts[rank + axis] != 0 and axis in padded_axes(data)]:
        require(node.attributes.get_string("mode", "constant") == "constant")
        fill = 0 if value is None else counts.add("Reshape", value, int64(1))
        node.replace_input_with(0, counts.filled(data, fill, growing))
    else:
        require(all(amounts[axis] == 0 for axis in padded_axes(data)))
        require(all(isinstance(amount, int) for amount in amounts))
    counts.editor.set_input(node, 1, _usual(amounts))


@rule("TopK")
def top_k(counts: Counts, node: ir.Node) -> None:
    """Padding takes the worst value, and loses ties since it comes last."""
    data, k = _input(node, 0), _sizes(node, 1)
    worst = _extreme(data, lowest=bool(node.attributes.get_int("largest", 1)))
    node.replace_input_with(0, counts.filled(data, worst, [_axis(node, -1)]))
    counts.editor.set_input(node, 1, _usual(k))


@rule(*(f"Reduce{kind}" for kind in ("Max", "Min", "Sum", "Prod", "Mean", "L1", "L2", "SumSquare")))
def reduce(counts: Counts, node: ir.Node) -> None:
    data, kind = _input(node, 0), node.op_type.removeprefix("Reduce")
    rank = len(shape_of(data))
    given = _sizes(node, 1) if operand(node, 1) else list(node.attributes.get_ints("axes", ()))
    require(given or not node.attributes.get_int("noop_with_empty_axes", 0))
    if axes := [axis for axis in padded_axes(data) if not given or axis in given or axis - rank in given]:
        require(kind != "Mean" or data.dtype == ir.DataType.FLOAT)
        neutral = _extreme(data, lowest=kind == "Max") if kind in ("Max", "Min") else int(kind == "Prod")
        data = counts.filled(data, neutral, axes)
        if kind == "Mean":  # of no elements it is 0, as in ONNX Runtime
            real = product(shape_of(data)[axis] for axis in axes)
            divisor = counts.add("Cast", counts.scalar(maximum(real, 1)), to=ir.DataType.FLOAT)
            data = counts.add("Mul", data, counts.add("Div", np.float32(usual(real)), divisor))
        node.replace_input_with(0, data)


@rule("Conv", "ConvTranspose", "Gemm", "MatMul")
def product_by_rows(counts: Counts, node: ir.Node) -> None:
    """Its padding is made zero, since a NaN that is rounded to 8 bits spoils the whole sample."""
    data = _input(node, 0)
    _require_only_first(node)
    require(padded_axes(data) == padded_axes(node.outputs[0]) == [0] and len(shape_of(data)) > 1)
    require(
        len(shape_of(data)) == len(shape_of(node.outputs[0])) and not node.attributes.get_int("transA", 0)
    )
    if node.op_type == "Gemm" and operand(node, 2):
        _require_broadcast(node.inputs[2], node.outputs[0])
    if node.op_type == "MatMul":
        require(len(shape_of(node.inputs[1])) == 2)
    if data not in counts.zeroed:
        node.replace_input_with(0, counts.filled(data, 0))
    counts.zeroed.add(node.outputs[0])


@rule(
    *traits.operators(Trait.POOLS),
    *("GlobalAveragePool", "GlobalMaxPool", "DepthToSpace", "SpaceToDepth"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
)
def by_sample(counts: Counts, node: ir.Node) -> None:
    _require_only_first(node)
    require(padded_axes(node.inputs[0]) == [0] and not any(value.uses() for value in node.outputs[1:]))
    require(_axis(node, -1) != 0 and not node.attributes.get_int("training_mode", 0))


@rule("Resize")
def resize(counts: Counts, node: ir.Node) -> None:
    data, output = _input(node, 0), node.outputs[0]
    require(padded_axes(data) == padded_axes(output) == [0] and shape_of(data)[0] == shape_of(output)[0])
    if constant(operand(node, 3)) is None and operand(node, 3):
        counts.editor.set_input(node, 3, _usual(_sizes(node, 3)))


@rule("RoiAlign")
def roi_align(counts: Counts, node: ir.Node) -> None:
    require(not padded_axes(node.inputs[0]) and shape_of(node.inputs[1])[0] == shape_of(node.inputs[2])[0])
    for index in (1, 2):
        node.replace_input_with(index, counts.filled(_input(node, index), 0))
    counts.zeroed.add(node.outputs[0])
