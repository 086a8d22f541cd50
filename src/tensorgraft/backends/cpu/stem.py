"""Fits a convolution over few channels, as a network's first is, to kernels that take four at a time."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.layout import Layout, Placed
from tensorgraft.backends.cpu.nodes import Nodes, integers
from tensorgraft.layers.layer import Window

LANES = 4


@dataclass(frozen=True)
class Correlation:
    image: Placed
    weight: NDArray[np.int8]
    window: Window


def aligned(dense: Correlation, emit: Nodes) -> Correlation:
    """The same sums over a multiple of four channels, by whichever way takes fewer products."""
    if dense.weight.shape[3] % LANES == 0:
        return dense
    return _with_spare_channels(_space_to_depth(dense, emit) or dense, emit)


def _with_spare_channels(dense: Correlation, emit: Nodes) -> Correlation:
    image, channels = dense.image, dense.weight.shape[3]
    if not (spare := -channels % LANES):
        return dense
    value = emit("Pad", image.value, integers(0, 0, 0, 0, *image.layout.shape((0, 0, 0, spare))))
    weight = np.pad(dense.weight, ((0, 0), (0, 0), (0, 0), (0, spare)))
    return Correlation(
        replace(image, value=value, shape=(*image.shape[:3], channels + spare)), weight, dense.window
    )


def _space_to_depth(dense: Correlation, emit: Nodes) -> Correlation | None:
    """Each block of pixels as wide as the stride becomes one pixel, and the stride becomes 1."""
    window, block = dense.window, dense.window.stride[0]
    images, height, width, channels = dense.image.shape
    if (
        block == 1
        or window.stride[1] != block
        or window.dilation != (1, 1)
        or height % block
        or width % block
    ):
        return None
    # Zero taps before and after the window bring its edges onto the edges of blocks.
    leading = [-before % block for before in window.before]
    extra = [(lead, -(lead + size) % block) for lead, size in zip(leading, window.size, strict=True)]
    weight = np.pad(dense.weight, ((0, 0), *extra, (0, 0)))
    if weight[0].size > window.taps * (channels + -channels % LANES):
        return None
    filters, rows, columns = len(weight), weight.shape[1] // block, weight.shape[2] // block
    weight = weight.reshape(filters, rows, block, columns, block, channels).transpose(0, 1, 3, 4, 5, 2)
    # ONNX Runtime is quick to move whole rows, and to put channels last: the two take half the time of
    # SpaceToDepth and a Transpose. A block's elements end up by column, then channel, then row.
    bands = emit.reshape(
        dense.image.to(Layout.NCHW, emit), (images * channels, height // block, block, width)
    )
    planes = emit.reshape(
        emit.transpose(bands, (0, 2, 1, 3)), (images, channels * block, height // block, width)
    )
    shape = images, height // block, width // block, channels * block**2
    top, left = (-(-before // block) for before in window.before)
    return Correlation(
        Placed(emit.reshape(emit.transpose(planes, (0, 2, 3, 1)), shape), shape),
        weight.reshape(filters, rows, columns, -1),
        Window((rows, columns), before=(top, left)),
    )
