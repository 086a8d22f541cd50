"""Softmax and the normalisations: reductions, then one pointwise step over the input.

Softmax subtracts the maximum first, and a variance is the mean square of the deviations, so that neither
overflows or cancels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.layers.expression import RESULT, Expression, Load, apply
from tensorgraft.layers.operators.draft import Draft, Order, channels_last, natural
from tensorgraft.layers.operators.movement import write_reshaped
from tensorgraft.layers.operators.reductions import Reducer, Step, along, square
from tensorgraft.layers.operators.table import (
    Unsupported,
    axis_of,
    constant_array,
    dims,
    lowers,
    operand,
    optional_operand,
)


@lowers("Softmax", "LogSoftmax")
def softmax(draft: Draft, node: ir.Node) -> None:
    """Not along a free batch."""
    order, x, reducer = along(draft, node, operand(node, 0), [axis_of(node, -1)])
    with draft.composite(node, x.tensor, order):
        shifted = apply("Sub", x, reducer("max", x))
        raised = apply("Exp", shifted)
        if node.op_type == "Softmax":
            result = apply("Mul", raised, reducer("sum", raised, apply("Div", 1, RESULT)))
        else:
            result = apply("Sub", shifted, reducer("sum", raised, apply("Log", RESULT)))
        draft.pointwise(node, node.outputs[0], order, result)


@lowers("LpNormalization")
def lp_normalization(draft: Draft, node: ir.Node) -> None:
    """Not along a free batch."""
    order, x, reducer = along(draft, node, operand(node, 0), [axis_of(node, -1)])
    with draft.composite(node, x.tensor, order):
        if node.attributes.get_int("p", 2) == 1:
            norm = reducer("sum", apply("Abs", x))
        else:
            norm = reducer("sum", square(x), apply("Sqrt", RESULT))
        draft.pointwise(node, node.outputs[0], order, apply("Where", norm, apply("Div", x, norm), 0))


@lowers("LayerNormalization", "RMSNormalization")
def layer_normalization(draft: Draft, node: ir.Node) -> None:
    """Constant scale and bias; without the extra outputs."""
    source = operand(node, 0)
    order, x, reducer = along(draft, node, source, range(axis_of(node, -1), len(dims(source))))
    with draft.composite(node, x.tensor, order):
        centred = x if node.op_type == "RMSNormalization" else apply("Sub", x, reducer.mean(x))
        result = _scaled(draft, node, centred, reducer.mean, order, lambda array: array)
        draft.pointwise(node, node.outputs[0], order, result)


@lowers("InstanceNormalization", "GroupNormalization")
def group_normalization(draft: Draft, node: ir.Node) -> None:
    """Constant scale and bias."""
    source, output = operand(node, 0), node.outputs[0]
    if len(dims(source)) < 3:
        raise Unsupported("an input with no pixels")
    groups = node.attributes.get_int("num_groups", dims(source)[1])
    if not groups or dims(source)[1] % groups:
        raise Unsupported("channels that do not divide into the groups")
    image = _before_grouping(draft, source)
    shape, order = dims(image), channels_last(len(dims(image)))
    written = output if image is source else draft.step(output, shape)
    x = Load(draft.read(image, order))
    pixels = Reducer(draft, node, draft.shape(x.tensor), range(1, len(shape) - 1))

    def mean(values: Expression, then: Step = lambda x: x) -> Load:
        if groups == shape[1]:
            return pixels.mean(values, then)
        return _group_means(draft, node, pixels.mean(values), groups, then)

    def by_channel(array: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(array, shape[1] // array.size).reshape(-1, *[1] * (len(shape) - 2))

    with draft.composite(node, x.tensor, order):
        draft.pointwise(
            node, written, order, _scaled(draft, node, apply("Sub", x, mean(x)), mean, order, by_channel)
        )
    if written is not output:
        write_reshaped(draft, node, written, output)
        draft.reshaped_from[output] = written


def _before_grouping(draft: Draft, source: ir.Value) -> ir.Value:
    """The image, if it was reshaped to make each group one channel, as PyTorch exports GroupNorm.

    That reshape and its inverse would each transpose the image.
    """
    image = draft.reshaped_from.get(source, source)
    shape = dims(image)
    grouped = len(shape) > 2 and shape[0] == dims(source)[0] and shape[1] % dims(source)[1] == 0
    return image if grouped and channels_last(len(shape)) in draft.orders(image) else source


def _group_means(draft: Draft, node: ir.Node, means: Load, groups: int, then: Step) -> Load:
    """From a value for each channel, the mean over its group, again for each channel."""
    shape = draft.shape(means.tensor)
    size = shape[-1] // groups
    rows, result = draft.scratch(node, (shape[0], groups, 1, size)), draft.scratch(node, shape)
    draft.copy((str(node.name),), means.tensor, natural(len(shape)), rows)
    each = Reducer(draft, node, (shape[0], groups, size, size), [3]).mean(Load(rows), then)
    draft.copy((str(node.name),), each.tensor, natural(4), result)
    return Load(result)


def _scaled(
    draft: Draft,
    node: ir.Node,
    centred: Expression,
    mean: Callable[[Expression, Step], Load],
    order: Order,
    shaped: Callable[[NDArray[Any]], NDArray[Any]],
) -> Expression:
    """Deviations over their root mean square, with the node's scale and bias."""
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    factor = mean(square(centred), lambda x: apply("Div", 1, apply("Sqrt", apply("Add", x, epsilon))))
    result = apply("Mul", centred, factor)
    if ((gain := constant_array(operand(node, 1), "scale")) != 1).any():
        result = apply("Mul", result, draft.broadcast(shaped(gain), order))
    if (given := optional_operand(node, 2)) is not None and (bias := constant_array(given, "bias")).any():
        result = apply("Add", result, draft.broadcast(shaped(bias), order))
    return result
