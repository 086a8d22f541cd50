"""Operators that move elements and compute nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.ir import tables
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, apply, compact
from tensorgraft.ir.layer import Concat, Resample
from tensorgraft.ir.operators.program_builder import Order, ProgramBuilder, channels_last, natural, permute
from tensorgraft.ir.operators.table import (
    Unsupported,
    constant_array,
    dims,
    is_constant,
    lowers,
    operand,
    optional_operand,
)
from tensorgraft.shapes.dim import Dims, is_free, product
from tensorgraft.shapes.guards import simplified


@lowers("Identity")
def identity(builder: ProgramBuilder, node: ir.Node) -> None:
    source = operand(node, 0)
    builder.alias(node.outputs[0], source, natural(len(dims(source))))


@lowers("Dropout")
def dropout(builder: ProgramBuilder, node: ir.Node) -> None:
    """Not in training mode."""
    training = optional_operand(node, 2)
    if training is not None and constant_array(training, "training mode").any():
        raise Unsupported("training mode")
    identity(builder, node)


@lowers("Transpose")
def transpose(builder: ProgramBuilder, node: ir.Node) -> None:
    source = operand(node, 0)
    permutation = node.attributes.get_ints("perm") or natural(len(dims(source)))[::-1]
    if source in builder.repeated:
        builder.fill(node, node.outputs[0], builder.repeated[source].transpose(permutation))
    else:
        builder.alias(node.outputs[0], source, tuple(permutation))


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(builder: ProgramBuilder, node: ir.Node) -> None:
    """A shape that follows from the inputs' shapes."""
    source, output = operand(node, 0), node.outputs[0]
    if is_constant(source):
        source = builder.filled(node, source)
    if simplified(product(dims(source)) - product(dims(output))) != 0:
        raise Unsupported("shapes that differ in size")
    unit = builder.repeated.get(source)
    if unit is not None and (unit := tables.reshaped(unit, dims(source), dims(output))) is not None:
        builder.fill(node, output, unit)
        return
    earlier = builder.reshaped_from.get(source)
    if earlier is not None and dims(earlier) == dims(output):
        source = earlier
    builder.reshaped_from[output] = source
    write_reshaped(builder, node, source, output)


@lowers("DepthToSpace", "SpaceToDepth")
def blocks(builder: ProgramBuilder, node: ir.Node) -> None:
    source, output = operand(node, 0), node.outputs[0]
    size = node.attributes.get_int("blocksize", 1)
    by_channel = node.attributes.get_string("mode", "DCR") == "CRD"
    if node.op_type == "DepthToSpace":
        (images, _, height, width), channels = dims(source), dims(output)[1]
        depth = (channels, size, size) if by_channel else (size, size, channels)
        shape, moves = (
            (images, *depth, height, width),
            (0, 1, 4, 2, 5, 3) if by_channel else (0, 3, 4, 1, 5, 2),
        )
    else:
        (images, _, height, width), channels = dims(output), dims(source)[1]
        shape = (images, channels, height, size, width, size)
        moves = (0, 1, 3, 5, 2, 4) if by_channel else (0, 3, 5, 1, 2, 4)
    split, moved = builder.step(source, shape), builder.step(source, permute(shape, moves))
    write_reshaped(builder, node, source, split)
    builder.alias(moved, split, moves)
    # The moved axes come in runs, one for each axis of the output.
    runs = [(0,), (2, 3), (4, 5), (1,)] if node.op_type == "DepthToSpace" else [(0,), (4,), (5,), (1, 2, 3)]
    view = builder.view(moved)
    order = view.moves(tuple(axis for run in runs for axis in run))
    builder.copy((str(node.name),), view.tensor, order, builder.write(output, channels_last(4)))


@lowers("Concat")
def concat(builder: ProgramBuilder, node: ir.Node) -> None:
    values, output = [value for value in node.inputs if value is not None], node.outputs[0]
    rank = len(dims(output))
    axis, order = node.attributes.get_int("axis", 0) % rank, builder.cheapest_order(values, rank)
    fixed = {
        v: constant_array(v, "an operand") if is_constant(v) else builder.repeated.get(v) for v in values
    }
    moving = [value for value in values if fixed[value] is None]
    tokens = rank == 3 and axis != order[-1] and not is_free(dims(output)[axis])
    if tokens and len(moving) == 1 < len(values) and all(_is_plain(fixed[x], x) for x in values):
        _with_tokens(builder, node, fixed, axis, order)
        return
    inputs = []
    for value in values:
        if is_constant(value):
            filled = builder.step(value, constant_array(value, "an operand").shape)
            builder.pointwise(node, filled, order, builder.leaf(value, order))
        inputs.append(builder.read(filled if is_constant(value) else value, order))
    joined = builder.write(output, order)
    builder.add(Concat(nodes=(str(node.name),), inputs=tuple(inputs), output=joined, axis=order.index(axis)))


def _is_plain(array: NDArray[Any] | None, value: ir.Value) -> bool:
    """Whether a value's constant is the same all along its free axes."""
    if array is None or is_constant(value):
        return True
    return all(size == 1 or not is_free(dim) for size, dim in zip(array.shape, dims(value), strict=True))


def _with_tokens(
    builder: ProgramBuilder,
    node: ir.Node,
    fixed: Mapping[ir.Value, NDArray[Any] | None],
    axis: int,
    order: Order,
) -> None:
    """One activation among constants, such as a class token: it is padded, and they are added to that."""
    places, parts = [], []
    for value in filter(None, node.inputs):
        array = fixed[value]
        given = array.shape if array is not None and is_constant(value) else dims(value)
        shape = [size if isinstance(size, int) else 1 for size in given]
        places.append(np.arange(shape[axis]) if array is None else np.full(shape[axis], -1))
        parts.append(np.broadcast_to(np.float32(-0.0) if array is None else array, shape))
    source = next(value for value, array in fixed.items() if array is None)
    taps = Taps(np.concatenate(places).astype(np.int32)[:, None])
    layer = Resample(
        nodes=(str(node.name),),
        input=builder.read(source, order),
        output=builder.write(node.outputs[0], order),
        axes=tuple(taps if each == axis else None for each in order),
        epilogue=apply("Add", RESULT, compact(np.concatenate(parts, axis).transpose(order))),
    )
    builder.add(layer)


def reshaped(builder: ProgramBuilder, node: ir.Node, source: ir.Value, shape: Dims) -> ir.Value:
    if dims(source) == shape:
        return source
    output = builder.step(source, shape)
    write_reshaped(builder, node, source, output)
    return output


def write_reshaped(builder: ProgramBuilder, node: ir.Node, source: ir.Value, output: ir.Value) -> None:
    view = builder.view(source)
    before, after = _reshape_orders(dims(source), dims(output), view.order)
    builder.copy((str(node.name),), view.tensor, view.moves(before), builder.write(output, after))


def _reshape_orders(old: Dims, new: Dims, held: Order) -> tuple[Order, Order]:
    """Orders of the old and the new shape that list the same elements, as near as can be to `held`.

    A reshape merges and splits axes only within runs, and the runs can stay where they are: (N, C, H, W)
    held channels-last becomes (N, C, H * W) held channels-last. The first axis is kept first.
    """
    old_runs, new_runs = tables.runs(old, new)
    place = {old_runs[axis]: held.index(axis) for axis in reversed(held) if axis in old_runs}
    if 0 in new_runs:
        place[new_runs[0]] = 0

    def order(rank: int, run_of: dict[int, int]) -> Order:
        return tuple(sorted(range(rank), key=lambda axis: place[run_of[axis]] if axis in run_of else 0))

    return order(len(old), old_runs), order(len(new), new_runs)
