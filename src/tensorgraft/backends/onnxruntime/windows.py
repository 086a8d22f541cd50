"""Convolutions and pools as ONNX's float operators, on NCHW images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime.nodes import Nodes, Operand, integers
from tensorgraft.ir.layer import Conv, Pool, Window
from tensorgraft.ir.tensor import Tensor


def is_global(window: Window, source: Tensor) -> bool:
    return window.size == source.image[1:3] and not window.padded and window.dilation == (1, 1)


def pads(window: Window, image: Sequence[int], output: Tensor) -> list[int]:
    """The padding on each side, in ONNX's order, with a last window's overhang counted in."""
    places = (window.places(axis, output.image[1 + axis]) for axis in (0, 1))
    reach = (int(p.max()) + 1 - size for p, size in zip(places, image[1:3], strict=True))
    return [*window.before, *map(max, window.after, reach)]


def attributes(window: Window, image: Sequence[int], output: Tensor) -> dict[str, Any]:
    plain = {"kernel_shape": window.size, "strides": window.stride, "pads": pads(window, image, output)}
    return plain if window.dilation == (1, 1) else plain | {"dilations": window.dilation}


def transposed_conv(
    emit: Nodes, image: ir.Value, flipped: Operand, bias: Operand, layer: Conv, source: Tensor, output: Tensor
) -> ir.Value:
    """`flipped` is the weight as Conv takes it, with the window reversed."""
    window, groups = layer.window, layer.groups
    if groups == 1:
        weight = emit("Transpose", flipped, perm=[1, 0, 2, 3])
    else:
        by_group = emit("Reshape", flipped, integers(groups, -1, source.channels // groups, window.taps))
        weight = emit.reshape(
            emit.transpose(by_group, [0, 2, 1, 3]), (-1, output.channels // groups, *window.size)
        )
    reach = np.subtract(window.size, 1) * window.dilation
    first = reach - window.before
    last = np.subtract(source.image[1:3], 1) * window.spread + 1 + reach - first - output.image[1:3]
    return emit(
        "ConvTranspose", image, weight, bias, group=groups, strides=window.spread, dilations=window.dilation,
        pads=[*first.tolist(), *last.clip(min=0).tolist()], output_padding=(-last).clip(min=0).tolist(),
    )  # fmt: skip


def fits_pool_operator(layer: Pool, source: Tensor, output: Tensor) -> bool:
    window, sides = layer.window, pads(layer.window, source.image, output)
    if any(pad >= size for pad, size in zip(sides, window.size * 2, strict=True)):
        return False
    overhangs = tuple(sides[2:]) != window.after
    return layer.kind == "max" or (window.dilation == (1, 1) and not (overhangs and layer.count_padding))


def pool(emit: Nodes, image: ir.Value, layer: Pool, source: Tensor, output: Tensor) -> ir.Value:
    window = attributes(layer.window, source.image, output)
    fits = fits_pool_operator(layer, source, output)
    if is_global(layer.window, source):
        return emit("GlobalMaxPool" if layer.kind == "max" else "GlobalAveragePool", image)
    if layer.kind == "max":
        if not fits:
            top, left, bottom, right = window.pop("pads")
            image = emit("Pad", image, integers(0, 0, top, left, 0, 0, bottom, right), np.float32(-np.inf))
        return emit("MaxPool", image, **window)
    if fits:
        return emit("AveragePool", image, count_include_pad=int(layer.count_padding), **window)
    ones = np.ones((source.channels, 1, *layer.window.size), np.float32)
    total = emit("Conv", image, ones, group=source.channels, **window)
    counts = np.outer(*(_counts(layer, source, output, axis) for axis in (0, 1)))
    return emit("Div", total, counts.astype(np.float32))


def _counts(layer: Pool, source: Tensor, output: Tensor, axis: int) -> NDArray[np.int64]:
    places, size = layer.window.places(axis, output.image[1 + axis]), source.image[1 + axis]
    counted = (
        places < size + layer.window.after[axis] if layer.count_padding else (places >= 0) & (places < size)
    )
    return np.asarray(counted.sum(1))
