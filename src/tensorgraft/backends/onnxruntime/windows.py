"""Convolutions and pools as ONNX's float operators, on NCHW or NCDHW images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.onnxruntime.nodes import Nodes, Operand, integers
from tensorgraft.ir.layer import Conv, Pool, Window
from tensorgraft.ir.tensor import Tensor
from tensorgraft.shapes.dim import Dim, all_fixed, fixed
from tensorgraft.shapes.guards import simplified


def is_global(pool: Pool, source: Tensor) -> bool:
    window = pool.window
    return pool.whole or (window.size == source.image[1:3] and not window.padded and not window.dilated)


def pads(window: Window, image: Sequence[Dim], output: Tensor) -> list[int]:
    """The padding on each side, in ONNX's order, with a last window's overhang counted in."""
    steps = window.over(output)
    return [*window.before, *(_after(window, a, image[1 + a], steps[1 + a]) for a in range(window.rank))]


def _after(window: Window, axis: int, size: Dim, steps: Dim) -> int:
    """The least padding at the end, from the window's own up, that gives so many steps at every size."""
    stride, after = window.stride[axis], window.after[axis]
    reach = (window.size[axis] - 1) * window.dilation[axis] + 1
    for padding in range(after, after + stride + reach):
        missing = simplified(steps - (size + window.before[axis] + padding - reach) // stride - 1)
        if isinstance(missing, int) and missing <= 0:
            return padding
    return max(after, fixed(simplified((steps - 1) * stride + reach - window.before[axis] - size)))


def attributes(window: Window, image: Sequence[Dim], output: Tensor) -> dict[str, Any]:
    plain = {"kernel_shape": window.size, "strides": window.stride, "pads": pads(window, image, output)}
    return plain | {"dilations": window.dilation} if window.dilated else plain


def transposed_conv(
    emit: Nodes, image: ir.Value, flipped: Operand, bias: Operand, layer: Conv, source: Tensor, output: Tensor
) -> ir.Value:
    """`flipped` is the weight as Conv takes it, with the window reversed."""
    window, groups = layer.window, layer.groups
    if groups == 1:
        weight = emit("Transpose", flipped, perm=[1, 0, *range(2, 2 + window.rank)])
    else:
        by_group = emit("Reshape", flipped, integers(groups, -1, source.features // groups, window.taps))
        weight = emit.reshape(
            emit.transpose(by_group, [0, 2, 1, 3]), (-1, output.features // groups, *window.size)
        )
    reach = np.subtract(window.size, 1) * window.dilation
    first = reach - window.before
    sizes = zip(window.over(source)[1:-1], window.spread, window.over(output)[1:-1], strict=True)
    last = reach - first + all_fixed(simplified((old - 1) * gap + 1 - new) for old, gap, new in sizes)
    return emit(
        "ConvTranspose", image, weight, bias, group=groups, strides=window.spread, dilations=window.dilation,
        pads=[*first.tolist(), *last.clip(min=0).tolist()], output_padding=(-last).clip(min=0).tolist(),
    )  # fmt: skip


def fits_pool_operator(layer: Pool, source: Tensor, output: Tensor) -> bool:
    window, sides = layer.window, pads(layer.window, layer.window.over(source), output)
    if any(pad >= size for pad, size in zip(sides, window.size * 2, strict=True)):
        return False
    overhangs = tuple(sides[window.rank :]) != window.after
    return layer.kind == "max" or (not window.dilated and not (overhangs and layer.count_padding))


def pool(emit: Nodes, image: ir.Value, layer: Pool, source: Tensor, output: Tensor) -> ir.Value:
    if is_global(layer, source):
        return emit("GlobalMaxPool" if layer.kind == "max" else "GlobalAveragePool", image)
    window = attributes(layer.window, layer.window.over(source), output)
    fits = fits_pool_operator(layer, source, output)
    if layer.kind == "max":
        if not fits:
            before, after = np.reshape(window.pop("pads"), (2, -1))
            image = emit("Pad", image, integers(0, 0, *before, 0, 0, *after), np.float32(-np.inf))
        return emit("MaxPool", image, **window)
    if fits:
        return emit("AveragePool", image, count_include_pad=int(layer.count_padding), **window)
    ones = np.ones((source.features, 1, *layer.window.size), np.float32)
    total = emit("Conv", image, ones, group=source.features, **window)
    # The divisor is the same sum over ones, which stand in the padding too if that counts.
    counted = np.array([*layer.window.before, *layer.window.after]) * layer.count_padding
    added = counted.reshape(2, -1).sum(0).tolist()
    sizes = (size + more for size, more in zip(layer.window.over(source)[1:-1], added, strict=True))
    window["pads"] = (window["pads"] - counted).tolist()
    pixels = emit("Expand", np.float32(1), emit.sizes(1, 1, *sizes))
    return emit("Div", total, emit("Conv", pixels, ones[:1], **window))
