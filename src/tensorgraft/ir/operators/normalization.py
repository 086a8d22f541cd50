"""Softmax and the normalisations. All but those of single rows are reductions, then one pointwise step.

Softmax subtracts the maximum first, and a variance is the mean square of the deviations, so that neither
overflows or cancels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.ir.expression import RESULT, Expression, Load, apply
from tensorgraft.ir.layer import Normalise
from tensorgraft.ir.operators.matcher import Matcher, either_way, recognises, scalar
from tensorgraft.ir.operators.movement import write_reshaped
from tensorgraft.ir.operators.program_builder import Order, ProgramBuilder, channels_last, natural
from tensorgraft.ir.operators.reductions import Reducer, Step, along, square
from tensorgraft.ir.operators.table import (
    Unsupported,
    axis_of,
    constant_array,
    dims,
    integers,
    is_constant,
    lowers,
    operand,
    optional_operand,
)
from tensorgraft.shapes.dim import fixed, is_free

MAX_ROW = 16384  # a kernel holds a whole row


@lowers("Softmax", "LogSoftmax")
def softmax(builder: ProgramBuilder, node: ir.Node) -> None:
    order, x, reducer = along(builder, node, operand(node, 0), [axis_of(node, -1)])
    with builder.composite(node, x.tensor, order):
        shifted = apply("Sub", x, reducer("max", x))
        raised = apply("Exp", shifted)
        if node.op_type == "Softmax":
            result = apply("Mul", raised, reducer("sum", raised, apply("Div", 1, RESULT)))
        else:
            result = apply("Sub", shifted, reducer("sum", raised, apply("Log", RESULT)))
        builder.pointwise(node, node.outputs[0], order, result)


@lowers("LpNormalization")
def lp_normalization(builder: ProgramBuilder, node: ir.Node) -> None:
    order, x, reducer = along(builder, node, operand(node, 0), [axis_of(node, -1)])
    with builder.composite(node, x.tensor, order):
        if node.attributes.get_int("p", 2) == 1:
            norm = reducer("sum", apply("Abs", x))
        else:
            norm = reducer("sum", square(x), apply("Sqrt", RESULT))
        builder.pointwise(node, node.outputs[0], order, apply("Where", norm, apply("Div", x, norm), 0))


@lowers("LayerNormalization", "RMSNormalization")
def layer_normalization(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant scale and bias; without the extra outputs."""
    source = operand(node, 0)
    axes, centred = range(axis_of(node, -1), len(dims(source))), node.op_type == "LayerNormalization"
    if len(axes) == 1 and _fits_a_kernel(source, axes[0]):
        order = _rows(builder, source, axes[0])
        layer = Normalise(
            nodes=(str(node.name),),
            operand=Load(builder.read(source, order)),
            output=builder.write(node.outputs[0], order),
            centred=centred,
            epsilon=node.attributes.get_float("epsilon", 1e-5),
            epilogue=_affine(builder, node, RESULT, order, lambda array: array),
        )
        builder.add(layer)
        return
    order, x, reducer = along(builder, node, source, axes)
    with builder.composite(node, x.tensor, order):
        deviations = apply("Sub", x, reducer.mean(x)) if centred else x
        result = _scaled(builder, node, deviations, reducer.mean, order, lambda array: array)
        builder.pointwise(node, node.outputs[0], order, result)


@recognises("Div", "Mul")
def in_pieces(builder: ProgramBuilder, node: ir.Node) -> bool:
    """`x / sqrt(mean(x * x) + epsilon)` along one axis, where x may first have lost its mean."""
    for x, factor in either_way(node):
        matcher = Matcher(builder, node)
        total = _under_root(matcher, factor, inverted=node.op_type == "Mul")
        addition = total and matcher.take(total, "Add")
        for variance, number in either_way(addition) if addition else ():
            epsilon, mean = scalar(number), _mean(matcher, variance)
            if epsilon is None or mean is None or (squared := _squared(matcher, mean[0])) is None:
                continue
            (source, centred), axis = _uncentred(matcher, x, mean[1]), mean[1]
            same = (source, centred) == _uncentred(matcher, squared, axis)
            if same and source.shape == node.outputs[0].shape and _fits_a_kernel(source, axis):
                order = _rows(builder, source, axis)
                loaded, output = Load(builder.read(source, order)), builder.write(node.outputs[0], order)
                builder.add(
                    Normalise(
                        nodes=matcher.names, operand=loaded, output=output, centred=centred, epsilon=epsilon
                    )
                )
                return True
    return False


def _under_root(matcher: Matcher, value: ir.Value, *, inverted: bool) -> ir.Value | None:
    """What the value is the square root of, or one over the square root of."""
    match matcher.take(value, "Sqrt", "Pow", "Reciprocal", "Div"):
        case ir.Node(op_type="Sqrt") as node if not inverted:
            return operand(node, 0)
        case ir.Node(op_type="Pow") as node if scalar(operand(node, 1)) == (-0.5 if inverted else 0.5):
            return operand(node, 0)
        case ir.Node(op_type="Reciprocal") as node if inverted:
            return _under_root(matcher, operand(node, 0), inverted=False)
        case ir.Node(op_type="Div") as node if inverted and scalar(operand(node, 0)) == 1:
            return _under_root(matcher, operand(node, 1), inverted=False)
    return None


def _mean(matcher: Matcher, value: ir.Value) -> tuple[ir.Value, int] | None:
    """What the value is the mean of, and along which axis."""
    node = matcher.take(value, "ReduceMean")
    if not node or not node.attributes.get_int("keepdims", 1) or len(axes := integers(node, 1, "axes")) != 1:
        return None
    return operand(node, 0), axes[0] % len(dims(value))


def _squared(matcher: Matcher, value: ir.Value) -> ir.Value | None:
    node = matcher.take(value, "Mul", "Pow")
    if not node:
        return None
    x, other = operand(node, 0), operand(node, 1)
    return x if (x is other if node.op_type == "Mul" else scalar(other) == 2) else None


def _uncentred(matcher: Matcher, value: ir.Value, axis: int) -> tuple[ir.Value, bool]:
    """The value before it lost its mean, and whether it did."""
    value, trial = _unwidened(matcher, value), matcher.branch()
    node = trial.take(value, "Sub")
    if not node or _mean(trial, operand(node, 1)) != (operand(node, 0), axis):
        return value, False
    matcher.nodes = trial.nodes
    return _unwidened(matcher, operand(node, 0)), True


def _unwidened(matcher: Matcher, value: ir.Value) -> ir.Value:
    return matcher.uncast(value) if value.dtype == ir.DataType.FLOAT else value


def _fits_a_kernel(source: ir.Value, axis: int) -> bool:
    return not is_constant(source) and not is_free(dims(source)[axis]) and dims(source)[axis] <= MAX_ROW


def _rows(builder: ProgramBuilder, source: ir.Value, axis: int) -> Order:
    """An order with this axis last."""
    held = (order for order in builder.orders(source) if order[-1] == axis)
    return next(held, channels_last(len(dims(source)), axis))


@lowers("InstanceNormalization", "GroupNormalization")
def group_normalization(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant scale and bias."""
    source, output = operand(node, 0), node.outputs[0]
    if len(dims(source)) < 3:
        raise Unsupported("an input with no pixels")
    groups = node.attributes.get_int("num_groups", fixed(dims(source)[1]))
    if not groups or dims(source)[1] % groups:
        raise Unsupported("channels that do not divide into the groups")
    image = _before_grouping(builder, source)
    shape, order = dims(image), channels_last(len(dims(image)))
    written = output if image is source else builder.step(output, shape)
    x = Load(builder.read(image, order))
    pixels = Reducer(builder, node, builder.shape(x.tensor), range(1, len(shape) - 1))

    def mean(values: Expression, then: Step = lambda x: x) -> Load:
        if groups == shape[1]:
            return pixels.mean(values, then)
        return _group_means(builder, node, pixels.mean(values), groups, then)

    def by_channel(array: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(array, fixed(shape[1]) // array.size).reshape(-1, *[1] * (len(shape) - 2))

    with builder.composite(node, x.tensor, order):
        builder.pointwise(
            node, written, order, _scaled(builder, node, apply("Sub", x, mean(x)), mean, order, by_channel)
        )
    if written is not output:
        write_reshaped(builder, node, written, output)
        builder.reshaped_from[output] = written


def _before_grouping(builder: ProgramBuilder, source: ir.Value) -> ir.Value:
    """The image, if it was reshaped to make each group one channel, as PyTorch exports GroupNorm.

    That reshape and its inverse would each transpose the image.
    """
    image = builder.reshaped_from.get(source, source)
    shape = dims(image)
    grouped = len(shape) > 2 and shape[0] == dims(source)[0] and shape[1] % dims(source)[1] == 0
    return image if grouped and channels_last(len(shape)) in builder.orders(image) else source


def _group_means(builder: ProgramBuilder, node: ir.Node, means: Load, groups: int, then: Step) -> Load:
    """From a value for each channel, the mean over its group, again for each channel."""
    shape = builder.shape(means.tensor)
    size = shape[-1] // groups
    rows, result = builder.scratch(node, (shape[0], groups, 1, size)), builder.scratch(node, shape)
    builder.copy((str(node.name),), means.tensor, natural(len(shape)), rows)
    each = Reducer(builder, node, (shape[0], groups, size, size), [3]).mean(Load(rows), then)
    builder.copy((str(node.name),), each.tensor, natural(4), result)
    return Load(result)


def _scaled(
    builder: ProgramBuilder,
    node: ir.Node,
    centred: Expression,
    mean: Callable[[Expression, Step], Load],
    order: Order,
    shaped: Callable[[NDArray[Any]], NDArray[Any]],
) -> Expression:
    """Deviations over their root mean square, with the node's scale and bias."""
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    factor = mean(square(centred), lambda x: apply("Div", 1, apply("Sqrt", apply("Add", x, epsilon))))
    return _affine(builder, node, apply("Mul", centred, factor), order, shaped)


def _affine(
    builder: ProgramBuilder,
    node: ir.Node,
    result: Expression,
    order: Order,
    shaped: Callable[[NDArray[Any]], NDArray[Any]],
) -> Expression:
    if ((gain := constant_array(operand(node, 1), "scale")) != 1).any():
        result = apply("Mul", result, builder.broadcast(shaped(gain), order))
    if (given := optional_operand(node, 2)) is not None and (bias := constant_array(given, "bias")).any():
        result = apply("Add", result, builder.broadcast(shaped(bias), order))
    return result
