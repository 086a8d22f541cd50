"""Convolutions and pools as ONNX's float operators, on NCHW images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.cpu.nodes import Nodes, integers
from tensorgraft.layers.layer import Conv, Pool, Window
from tensorgraft.layers.tensor import Tensor


def is_product(layer: Conv) -> bool:
    return layer.window == Window() and layer.groups == 1


def is_global(window: Window, source: Tensor) -> bool:
    return window.size == source.image[1:3] and not window.padded and window.dilation == (1, 1)


def pads(window: Window, image: Sequence[int], output: Tensor) -> list[int]:
    """The padding on each side, in ONNX's order, with a last window's overhang counted in."""
    places = (_places(window, output, axis) for axis in (0, 1))
    reach = (int(p.max()) + 1 - size for p, size in zip(places, image[1:3], strict=True))
    return [*window.before, *map(max, window.after, reach)]


def attributes(window: Window, image: Sequence[int], output: Tensor) -> dict[str, Any]:
    plain = {"kernel_shape": window.size, "strides": window.stride, "pads": pads(window, image, output)}
    return plain if window.dilation == (1, 1) else plain | {"dilations": window.dilation}


def fits_pool_operator(layer: Pool, source: Tensor, output: Tensor) -> bool:
    window, sides = layer.window, pads(layer.window, source.image, output)
    if any(pad >= size for pad, size in zip(sides, window.size * 2, strict=True)):
        return False
    overhangs = tuple(sides[2:]) != window.after
    return layer.kind == "max" or (window.dilation == (1, 1) and not (overhangs and layer.count_padding))


def pool(emit: Nodes, image: ir.Value, layer: Pool, source: Tensor, output: Tensor) -> ir.Value:
    window = attributes(layer.window, source.image, output)
    fits = fits_pool_operator(layer, source, output)
    if layer.kind == "max":
        if not fits:
            top, left, bottom, right = window.pop("pads")
            image = emit("Pad", image, integers(0, 0, top, left, 0, 0, bottom, right), np.float32(-np.inf))
        return emit("MaxPool", image, **window)
    if is_global(layer.window, source):
        return emit("GlobalAveragePool", image)
    if fits:
        return emit("AveragePool", image, count_include_pad=int(layer.count_padding), **window)
    ones = np.ones((source.channels, 1, *layer.window.size), np.float32)
    total = emit("Conv", image, ones, group=source.channels, **window)
    counts = np.outer(*(_counts(layer, source, output, axis) for axis in (0, 1)))
    return emit("Div", total, counts.astype(np.float32))


def _places(window: Window, output: Tensor, axis: int) -> NDArray[np.int64]:
    """For each step along an axis, the places in the image that the window covers."""
    starts = np.arange(output.image[1 + axis]) * window.stride[axis] - window.before[axis]
    return starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]


def _counts(layer: Pool, source: Tensor, output: Tensor, axis: int) -> NDArray[np.int64]:
    places, size = _places(layer.window, output, axis), source.image[1 + axis]
    counted = (
        places < size + layer.window.after[axis] if layer.count_padding else (places >= 0) & (places < size)
    )
    return np.asarray(counted.sum(1))
