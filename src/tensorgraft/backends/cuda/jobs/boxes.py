"""Cutting a convolution's output into the boxes of pixels that TMA copies."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product as combinations

import numpy as np

from tensorgraft.backends.cuda.arguments import BoxAxis, Image, Output, Packed, Rows, TmaTensor, value_of
from tensorgraft.backends.cuda.codegen.function import per_channel
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.ir.layer import Conv
from tensorgraft.shapes.dim import Dim, Dims, ceil_divide, fixed, is_free, product, upper

_LONGEST_BOX, _WIDEST_SPACING = 256, 8  # TMA's limits
# The sizes that stand in for free ones as a box is chosen.
_BATCHES, _SIDES = (8, 24, 64), (20, 37, 64, 150)


@dataclass(frozen=True)
class Boxes:
    """The row tiles of an implicit GEMM, each in a buffer of `rows` rows."""

    rows: int
    images: Dim  # or a plain GEMM's rows
    leading: int  # how many of those are in a box
    axes: tuple[BoxAxis, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leading, *(axis.box for axis in self.axes)

    @property
    def count(self) -> Dim:
        return ceil_divide(self.images, self.leading) * product(value_of(axis.count) for axis in self.axes)

    def of_input(self, x: Image, depth: int) -> TmaTensor:
        extents = tuple(value_of(axis.length) for axis in self.axes)
        return self._mapped(x, extents, [axis.stride for axis in self.axes], depth)

    def of_output(self, out: Output | Rows, columns: int) -> TmaTensor:
        extents = tuple(value_of(axis.extent) for axis in self.axes)
        return self._mapped(out, extents, [axis.spread for axis in self.axes], columns)

    def _mapped(
        self, tensor: Image | Output | Rows, extents: Dims, spacing: list[int], columns: int
    ) -> TmaTensor:
        strides = tuple(product(extents[i:]) * tensor.pitch for i in range(len(extents) + 1))
        tile = *[1] * len(extents), self.rows, columns
        shape = self.images, *extents, tensor.width
        return TmaTensor(tensor.pointer, shape, strides, tile, self.shape, (1, *spacing))


def boxes(plain: Convolution, rows: int) -> Boxes | None:
    """The tiling of a convolution that wastes least, if TMA can walk its window."""
    x, storage, conv = plain.arguments.x, plain.storage, plain.layers[0]
    assert isinstance(conv, Conv)
    if x.direct and not plain.arguments.cells:
        return Boxes(rows, plain.rows, rows)
    window, shifts = plain.window, [fixed(value_of(cell.before)) for cell in plain.arguments.cells]
    (images, *outputs, _), (_, *inputs, _) = (
        conv.window.over(storage.program.tensors[name]) for name in (conv.output, conv.input)
    )
    spacing = tuple(map(max, window.stride, conv.window.spread))
    if max(spacing) > _WIDEST_SPACING:
        return None
    steps = list(map(ceil_divide, outputs, conv.window.spread))
    sizes = (
        _BATCHES if is_free(images) else (fixed(images),),
        *(_SIDES if is_free(n) else (fixed(n),) for n in steps),
    )
    leading, *box = _best_box(sizes, (1, *spacing), rows)

    def reach(axis: int) -> Dim:
        return (steps[axis] - 1) * window.stride[axis] + window.extent(axis)

    def outside(axis: int, padding: Dim) -> int:
        return min(max(-(-upper(padding) // window.dilation[axis]), 0), window.size[axis])

    axes = (
        BoxAxis(
            extent=storage.size(outputs[i]),
            length=storage.size(inputs[i]),
            count=storage.size(ceil_divide(steps[i], box[i])),
            before=storage.size(window.before[i]),
            box=box[i],
            size=window.size[i],
            stride=window.stride[i],
            dilation=window.dilation[i],
            spread=conv.window.spread[i],
            shift=shifts[i] if shifts else 0,
            leading=outside(i, window.before[i]),
            trailing=outside(i, reach(i) - window.before[i] - inputs[i]),
        )
        for i in range(window.rank)
    )
    return Boxes(rows, images, leading, tuple(axes))


def corrections(plain: Convolution, cut: Boxes) -> Packed | None:
    """Where TMA pads with 0 and not with the zero point, what each output channel's sum lacks.

    There is a row for each number of taps before the input and after it, along each axis. The input of a
    transposed convolution has no zero points.
    """
    packed, span = plain.arguments.weights, plain.tap_span
    if packed.border is None:
        return None
    sizes = plain.window.size
    weight = packed.pointer.array[:, : plain.window.taps * span].astype(np.int32)
    weight = weight.reshape(packed.groups, packed.channels, -1, span)
    zero = packed.border.array[0, : packed.groups * span].reshape(packed.groups, span).astype(np.int32)
    every = inside = np.einsum("gntc,gc->tgn", weight, zero).reshape(*sizes, -1)
    for axis in cut.axes:
        tap, (first, last) = np.arange(axis.size), np.mgrid[: axis.leading + 1, : axis.trailing + 1, :1][:2]
        within = ((tap >= first) & (tap < axis.size - last)).reshape(-1, axis.size).astype(np.int32)
        inside = np.moveaxis(np.tensordot(within, inside, 1), 0, -2)
    table = every.reshape(-1, every.shape[-1]).sum(0) - inside.reshape(-1, every.shape[-1])
    return per_channel(table.astype(np.int32))


@functools.lru_cache(1024)
def _best_box(sizes: Sequence[Sequence[int]], spacing: Sequence[int], rows: int) -> tuple[int, ...]:
    """The box of at most `rows` pixels that covers the likely sizes of each axis in the fewest tiles.

    Among equals it takes the longest along the inner axes, whose pixels are nearest in memory.
    """

    def cover(likely: Sequence[int], step: int) -> dict[float, int]:
        lengths = range(min(rows, _LONGEST_BOX // step), 0, -1)  # so that the shortest of equals is kept
        return {round(sum(math.log(-(-n // box)) for n in likely) / len(likely), 9): box for box in lengths}

    covers = [cover(*axis).items() for axis in zip(sizes, spacing, strict=True)]
    partial: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    for options in covers:
        pairs = combinations(partial, options)
        partial = [
            (total + cost, (*box, n)) for (total, box), (cost, n) in pairs if math.prod(box) * n <= rows
        ]
    return min(partial, key=lambda found: (round(found[0], 6), found[1]))[1]
