"""Operators that slide a window: convolutions and pools."""

from collections.abc import Sequence
from typing import Literal, TypeVar

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.shapes import known_shape
from tensorgraft.ir.expression import apply
from tensorgraft.ir.layer import MOST_SUMMED, Conv, Pool, Window
from tensorgraft.ir.operators import im2col
from tensorgraft.ir.operators.movement import reshaped
from tensorgraft.ir.operators.program_builder import ProgramBuilder, channels_last, natural, permute
from tensorgraft.ir.operators.table import (
    Unsupported,
    constant_array,
    dims,
    is_constant,
    lowers,
    operand,
    optional_operand,
)
from tensorgraft.shapes.dim import Dim, all_fixed, at_most, fixed, product
from tensorgraft.shapes.guards import assume_at_most, simplified

T = TypeVar("T")


@lowers("Conv", "ConvTranspose")
def conv(builder: ProgramBuilder, node: ir.Node) -> None:
    """1-D to 3-D. Weights that are inputs only on a GPU, and not in int8."""
    output, window, bias = node.outputs[0], window_of(node), optional_operand(node, 2)
    has_weights = is_constant(operand(node, 1))
    if has_weights and (bias is None or is_constant(bias)):
        _add_conv(builder, node, window, output, bias)
        return
    sums = output if bias is None else builder.step(output, dims(output))
    if has_weights:
        _add_conv(builder, node, window, sums, None)
    else:
        im2col.convolve(builder, node, window, sums)
    if bias is not None:
        order, bias = builder.view(sums).order, builder.filled(node, bias) if is_constant(bias) else bias
        vector = reshaped(builder, node, bias, (1, dims(output)[1], *[1] * (len(order) - 2)))
        builder.pointwise(
            node, output, order, apply("Add", builder.leaf(sums, order), builder.leaf(vector, order))
        )


def window_of(node: ir.Node) -> Window:
    """That of a Conv or ConvTranspose node, whose operands are found to fit one another."""
    shape, weight, bias = (known_shape(optional_operand(node, index)) for index in range(3))
    if shape is None or weight is None:
        raise Unsupported("weights or an input whose shape is not known before it runs")
    groups, transposed = node.attributes.get_int("group", 1), node.op_type == "ConvTranspose"
    size = _size(all_fixed(weight[2:]))
    channels, filters = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if (
        len(shape) != len(weight)
        or shape[1] != channels
        or weight[0] % groups
        or bias not in (None, (filters,))
    ):
        raise Unsupported("weights, bias and input whose shapes do not match")
    return (
        _transposed_window(node, size, len(weight) - 2)
        if transposed
        else _window(node, all_fixed(weight[2:]))
    )


def _transposed_window(node: ir.Node, size: tuple[int, ...], rank: int) -> Window:
    spread, dilation = (
        _spatial(node.attributes.get_ints(name, ()), 1, size) for name in ("strides", "dilations")
    )
    image, steps = (_spatial(dims(value)[2:], 1, size) for value in (operand(node, 0), node.outputs[0]))
    reach = np.subtract(size, 1) * dilation
    beyond = (simplified((n - 1) * gap + 1 - m) for n, gap, m in zip(image, spread, steps, strict=True))
    cropped = reach + all_fixed(beyond)  # from both ends of all that the taps reach
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    if "output_shape" in node.attributes or mode.startswith("SAME"):
        total = np.maximum(cropped + _spatial(node.attributes.get_ints("output_padding", ()), 0, size), 0)
        first = total // 2 if mode == "SAME_UPPER" else total - total // 2
        if "output_shape" not in node.attributes and "output_padding" in node.attributes:
            raise Unsupported("automatic padding together with output padding")
    else:
        first = np.array(_spatial(node.attributes.get_ints("pads", ())[:rank], 0, size))
    before, after = tuple((reach - first).tolist()), tuple((reach - cropped + first).tolist())
    if max(spread) == 1 and min(before + after) < 0:
        raise Unsupported("more padding than the window reaches")
    return Window.of(size, dilation=dilation, before=before, after=after, spread=spread)


def _add_conv(
    builder: ProgramBuilder, node: ir.Node, window: Window, output: ir.Value, given: ir.Value | None
) -> None:
    weight, groups = constant_array(operand(node, 1), "weights"), node.attributes.get_int("group", 1)
    if node.op_type == "ConvTranspose":
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = np.flip(by_group.reshape(-1, *by_group.shape[2:]), tuple(range(2, weight.ndim)))
    bias = np.zeros(len(weight)) if given is None else constant_array(given, "bias")
    order = channels_last(weight.ndim)
    layer = Conv(
        nodes=(str(node.name),),
        input=builder.read(operand(node, 0), order),
        output=builder.write(output, order),
        weight=weight.reshape(*weight.shape[:2], -1, window.size[-1]).transpose(0, 2, 3, 1),
        bias=bias.astype(np.float32),
        window=Window() if window == Window.of((1, 1, 1)) else window,
        groups=groups,
    )
    builder.add(layer)


@lowers("MaxPool", "AveragePool")
def pool(builder: ProgramBuilder, node: ir.Node) -> None:
    """1-D to 3-D, without indices."""
    source, output = operand(node, 0), node.outputs[0]
    window = _window(node, node.attributes.get_ints("kernel_shape", ()))
    images, steps = (_spatial(dims(value)[2:], 1, window.size) for value in (source, output))
    if any(_misses_image(window, axis, images[axis], steps[axis]) for axis in range(window.rank)):
        raise Unsupported("a window that covers nothing but padding")
    order = channels_last(len(dims(source)))
    fixed(dims(source)[1])  # the kernel has a constant for each channel
    layer = Pool(
        nodes=(str(node.name),),
        input=builder.read(source, order),
        output=builder.write(output, order),
        kind=_kind(node),
        window=window,
        count_padding=bool(node.attributes.get_int("count_include_pad", 0)),
    )
    builder.add(layer)


@lowers("GlobalMaxPool", "GlobalAveragePool")
def global_pool(builder: ProgramBuilder, node: ir.Node) -> None:
    if len(dims(operand(node, 0))) < 3:
        raise Unsupported("an input with no pixels")
    add_global_pool(builder, node, channel_axis=1)


def add_global_pool(builder: ProgramBuilder, node: ir.Node, channel_axis: int) -> None:
    """The largest or the mean value over every axis but the first and this one."""
    source, output = operand(node, 0), node.outputs[0]
    rank = len(dims(source))
    order = channels_last(rank, channel_axis)
    fixed(dims(source)[channel_axis])
    pixels = product(permute(dims(source), order)[1:-1])
    assume_at_most(pixels, MOST_SUMMED, f"{node.op_type} node '{node.name}' sums so many pixels")
    layer = Pool(
        nodes=(str(node.name),),
        input=builder.read(source, order),
        output=builder.write(output, order if len(dims(output)) == rank else natural(2)),
        kind=_kind(node),
        whole=True,
    )
    builder.add(layer)


def _kind(node: ir.Node) -> Literal["max", "average"]:
    return "max" if "Max" in node.op_type else "average"


def _window(node: ir.Node, size: Sequence[int]) -> Window:
    if node.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Unsupported("automatic padding")
    pads = node.attributes.get_ints("pads", ())
    if any(pad < 0 for pad in pads):
        raise Unsupported("negative padding")
    return Window.of(
        _size(size),
        stride=_spatial(node.attributes.get_ints("strides", ()), 1, size),
        dilation=_spatial(node.attributes.get_ints("dilations", ()), 1, size),
        before=_spatial(pads[: len(size)], 0, size),
        after=_spatial(pads[len(size) :], 0, size),
    )


def _size(kernel: Sequence[int]) -> tuple[int, ...]:
    if len(kernel) not in (1, 2, 3):
        raise Unsupported(f"a {len(kernel)}-D window")
    return _spatial(kernel, 1, kernel)


def _spatial(values: Sequence[T], default: T, size: Sequence[int]) -> tuple[T, ...]:
    """A value for each axis of a window of this size. A 1-D operator works along the width of a 2-D one."""
    return (default,) * (max(len(size), 2) - len(values)) + tuple(values)


def _misses_image(window: Window, axis: int, size: Dim, steps: Dim) -> bool:
    if isinstance(size, int) and isinstance(steps, int):
        places = window.places(axis, steps)
        return not ((places >= 0) & (places < size)).any(axis=1).all()
    if window.dilation[axis] > 1 and window.padded:  # its taps may straddle a small image
        assume_at_most(window.dilation[axis], size, "a dilated pool needs it")
        if not at_most(window.dilation[axis], size):
            return True
    return max(window.before[axis], window.after[axis]) > (window.size[axis] - 1) * window.dilation[axis]
