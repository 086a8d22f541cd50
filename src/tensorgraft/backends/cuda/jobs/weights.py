"""Packing a convolution's weights in the order that its kernel reads them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.aliases import aligned
from tensorgraft.backends.cuda.arguments import BORDER_COPIES, Filter, Packed, Supplied
from tensorgraft.backends.cuda.codegen.function import per_channel
from tensorgraft.backends.cuda.storage import SpaceToDepth, Storage
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir.layer import Conv
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.shapes.dim import fixed

# Narrower groups are merged, with zeros between them: a tensor core's tile is no narrower.
_NARROWEST_GROUP = 16


def pack(storage: Storage, conv: Conv, phases: NDArray[Any]) -> Filter:
    """`phases` stacks the weights of the plain convolutions that the layer comes to."""
    source = storage.program.tensors[conv.input]
    merged = [_merge_groups(phase, conv.groups) for phase in phases]
    weight, groups = np.concatenate([phase for phase, _ in merged]), merged[0][1]
    if cells := storage.space_to_depth.get(conv.input):
        weight = _space_to_depth(weight, cells)
    span = fixed(storage.width(conv.input)) if groups == 1 else weight.shape[-1]
    rows = _pad_last(weight, span).reshape(len(weight), -1)
    rows = _pad_last(rows, aligned(rows.shape[1], source))
    tf32 = source.dtype == FLOAT32 and storage.program.tf32
    if tf32 and not conv.supplied:
        rows = ((rows.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return Filter(_pointer(conv, rows), rows.shape[1], span, len(conv.weight) // groups, groups, tf32, None)


def with_border(storage: Storage, conv: Conv, packed: Filter) -> Filter:
    """The filter with rows of zero points to read in place of padding, if any of them is not 0."""
    zero, cells = stored_zero(storage.program.tensors[conv.input]), storage.space_to_depth.get(conv.input)
    pixel = _pad_last(np.resize(zero, cells.channels) if cells else zero, fixed(storage.width(conv.input)))
    if not pixel.any():
        return packed
    return packed._replace(border=Packed(np.resize(pixel, (BORDER_COPIES, packed.groups * packed.span))))


def pack_depthwise(conv: Conv, weight: NDArray[Any]) -> Packed:
    """A row of channels for each tap."""
    return _pointer(conv, per_channel(weight.reshape(len(weight), -1).T).array)


def packing_order(storage: Storage, conv: Conv, places: NDArray[np.int32]) -> NDArray[np.int32]:
    """How to pack supplied weights: each one's place, where it goes, with -1 where a zero goes."""
    packed = (
        pack_depthwise(conv, places + 1) if conv.depthwise else pack(storage, conv, places[None] + 1).pointer
    )
    return np.ravel(packed.array - 1)


def _pointer(conv: Conv, rows: NDArray[Any]) -> Packed:
    return Supplied(rows, conv.supplied) if conv.supplied else Packed(rows)


def _pad_last(array: NDArray[Any], size: int) -> NDArray[Any]:
    padded = np.zeros((*array.shape[:-1], size), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def _merge_groups(weight: NDArray[Any], groups: int) -> tuple[NDArray[Any], int]:
    """The same convolution in as many groups as leave each aligned, or in one."""
    outputs, inputs = len(weight) // groups, weight.shape[-1]
    divisors = (n for n in range(1, groups) if groups % n == 0)
    wide_enough = (
        n for n in divisors if n * outputs % _NARROWEST_GROUP == n * inputs % _NARROWEST_GROUP == 0
    )
    together = next(wide_enough, groups)
    if together == 1:
        return weight, groups
    merged = np.zeros((*weight.shape[:-1], together, inputs), weight.dtype)
    channel = np.arange(len(weight))
    merged[channel, :, :, channel // outputs % together] = weight
    return merged.reshape(*weight.shape[:-1], -1), groups // together


def _space_to_depth(weight: NDArray[Any], cells: SpaceToDepth) -> NDArray[Any]:
    height, width = cells.reader.window.size[-2:]
    stride, (down, across) = cells.reader.window.stride[-2:], cells.window
    planes = weight.reshape(-1, height, width, weight.shape[-1])
    padded = np.zeros((len(planes), down * stride[0], across * stride[1], weight.shape[-1]), weight.dtype)
    padded[:, :height, :width] = planes
    split = padded.reshape(len(planes), down, stride[0], across, stride[1], -1)
    return split.transpose(0, 1, 3, 2, 4, 5).reshape(len(weight), -1, across, cells.channels)


def for_lines(packed: Filter, line: int, taps: int = 1, span: int | None = None) -> Filter:
    """Weights reordered for an A operand whose runs of `line` elements are split among four threads.

    The span of each tap is first padded with zeros to the one given.
    """
    rows, span = packed.pointer.array, span or packed.span
    rows = _pad_last(rows[:, : taps * packed.span].reshape(len(rows), taps, -1), span).reshape(len(rows), -1)
    word = 4 // rows.itemsize
    reordered = rows.reshape(len(rows), -1, 4, line // (4 * word), word).swapaxes(2, 3).reshape(rows.shape)
    order = np.arange(line * rows.itemsize).reshape(4, -1, 4).swapaxes(0, 1)
    pointer = Packed(reordered, order=tuple(order.ravel().tolist()))
    return packed._replace(pointer=pointer, pitch=taps * span, span=span)
