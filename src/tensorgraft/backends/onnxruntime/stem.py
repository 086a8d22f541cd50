"""Pads a convolution of few input channels, such as a stem, for kernels that take four at a time."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes, integers
from tensorgraft.ir.layer import Window
from tensorgraft.shapes.dim import Dim

LANES = 4
_DEEPER_TAPS = 1.4  # how many more products in the same time, when a tap has more than four channels


@dataclass(frozen=True)
class Correlation:
    image: Placed
    weight: NDArray[np.int8]
    window: Window
    pixels: int = 1  # how many neighbouring output pixels each step gives, their channels side by side


def aligned(dense: Correlation, output_width: Dim, emit: Nodes) -> Correlation:
    """The same sums over a multiple of four channels, by whichever way is quicker."""
    if dense.weight.shape[-1] % LANES == 0:
        return dense
    cells = _over_cells(dense, output_width, emit) if dense.window.rank == 2 else None
    return cells or _with_spare_channels(dense, emit)


def _with_spare_channels(dense: Correlation, emit: Nodes) -> Correlation:
    image, channels = dense.image, dense.weight.shape[-1]
    spare = -channels % LANES
    none = [0] * (len(image.shape) - 1)
    value = emit("Pad", image.value, integers(0, *none, *image.layout.shape((*none, spare))))
    weight = np.pad(dense.weight, [(0, after) for after in (*none, spare)])
    return Correlation(
        replace(image, value=value, shape=(*image.shape[:-1], channels + spare)), weight, dense.window
    )


def _over_cells(dense: Correlation, output_width: Dim, emit: Nodes) -> Correlation | None:
    """Neighbouring pixels of a row count as one cell. With the channels last, that moves no data."""
    window, (images, height, width, _), channels = dense.window, dense.image.shape, dense.weight.shape[3]
    stride = window.stride[1]
    cell = math.lcm(LANES // math.gcd(LANES, channels), stride)
    pixels, cells_before = cell // stride, -(-window.before[1] // cell)
    first = cells_before * cell - window.before[1]
    cells = -(-(first + (pixels - 1) * stride + window.size[1]) // cell)
    if width % cell or output_width % pixels or window.dilation != (1, 1):
        return None
    if cells * cell * channels > _DEEPER_TAPS * window.size[1] * (channels + -channels % LANES):
        return None
    weight = np.zeros((pixels, *dense.weight.shape[:2], cells * cell, channels), np.int8)
    for pixel in range(pixels):
        start = first + pixel * stride
        weight[pixel, :, :, start : start + window.size[1]] = dense.weight
    shape = images, height, width // cell, cell * channels
    return Correlation(
        Placed(emit.reshape(dense.image.to(Layout.NHWC, emit), shape), shape),
        weight.reshape(-1, window.size[0], cells, cell * channels),
        Window((window.size[0], cells), (window.stride[0], 1), before=(window.before[0], cells_before)),
        pixels,
    )
