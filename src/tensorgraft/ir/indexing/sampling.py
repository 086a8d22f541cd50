"""Interpolating an image at coordinates that the model computes: GridSample and RoiAlign."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensorgraft.graph.opset import opset_of
from tensorgraft.ir import terms
from tensorgraft.ir.indexing.indexer import Array, Indexer, indexes, shape_of
from tensorgraft.ir.operators.program_builder import channels_last
from tensorgraft.ir.operators.table import Unsupported
from tensorgraft.ir.terms import INT32, Operand, Term, call, clip, term, where
from tensorgraft.shapes.dim import Dim

_CUBIC = -0.75
_HALF_PIXEL_ROIS = 16  # the opset from which that is the default


@dataclass(frozen=True)
class _Tap:
    """A pixel along one axis."""

    index: Term
    weight: Operand
    inside: Term | None  # None if padding never reads zeros


def _weighted(x: Array, leading: Sequence[Term], axes: Sequence[Sequence[_Tap]]) -> list[Term]:
    """Each pixel that the axes' taps meet at, times its weight."""
    products = []
    for taps in itertools.product(*axes):
        value = x[(*leading, *(tap.index for tap in taps))]
        if tests := [tap.inside for tap in taps if tap.inside is not None]:
            value = where(terms.every(tests), value, 0)
        products.append(value * functools.reduce(operator.mul, (tap.weight for tap in taps)))
    return products


@indexes("GridSample")
def grid_sample(g: Indexer, node: ir.Node) -> None:
    """Floats, in every mode."""
    x, grid, attributes = g.input(0), g.input(1), node.attributes
    mode = attributes.get_string("mode", "linear").removeprefix("bi")
    padding, corners = attributes.get_string("padding_mode", "zeros"), attributes.get_int("align_corners", 0)
    if mode not in ("linear", "nearest", "cubic") or padding not in ("zeros", "border", "reflection"):
        raise Unsupported(f"the mode '{mode}' with the padding '{padding}'")
    if x.dtype.kind != "f" or grid.shape[-1] != len(x.shape) - 2:
        raise Unsupported("integers, or a grid that does not match the image")

    def tap(pixel: Term, weight: Operand, size: Term) -> _Tap:
        if padding == "reflection":
            period = call("Max", 2 * (size - corners), 1)
            pixel = call("Abs", pixel + 0.5 * (1 - corners)) % period
            pixel = call("Min", pixel, period - pixel) - 0.5 * (1 - corners)
        inside = (pixel >= 0) & (pixel < size) if padding == "zeros" else None
        return _Tap(clip(pixel, 0, size).to(INT32), weight, inside)

    def taps(place: Term, size: Term) -> list[_Tap]:
        place = (place + 1) * 0.5 * (size - 1) if corners else ((place + 1) * size - 1) * 0.5
        if mode == "nearest":
            return [tap(call("Round", place), 1, size)]
        floor = call("Floor", place)
        t = place - floor
        if mode == "linear":
            return [tap(floor, 1 - t, size), tap(floor + 1, t, size)]
        weights = _far(1 + t), _near(t), _near(1 - t), _far(2 - t)
        return [tap(floor + offset, weight, size) for offset, weight in enumerate(weights, -1)]

    def element(*at: Term) -> Term:
        sizes = enumerate(x.shape[:1:-1])  # the grid lists the last axis first
        axes = [taps(grid[(at[0], *at[2:], axis)], term(size, grid.dtype)) for axis, size in sizes]
        return functools.reduce(operator.add, _weighted(x, at[:2], axes[::-1]))

    g.output(element, order=channels_last(len(x.shape)))


def _near(d: Term) -> Term:
    return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1


def _far(d: Term) -> Term:
    return _CUBIC * (((d - 5) * d + 8) * d - 4)


@dataclass(frozen=True)
class _Bin:
    """The samples of one output pixel along one axis of a region."""

    start: Term
    length: Term
    count: Term  # a whole number, as a float
    size: Dim  # of the image

    def taps(self, sample: Term) -> list[_Tap]:
        place, size = (
            self.start + (sample + 0.5) * self.length / self.count,
            term(self.size, self.start.dtype),
        )
        inside = (place >= -1) & (place <= size)
        place = clip(place, 0, size - 1)
        floor = call("Floor", place)
        index = floor.to(INT32)
        return [_Tap(index, 1 - (place - floor), inside), _Tap(index + 1, place - floor, inside)]

    def near_image(self) -> tuple[Term, Term, Dim]:
        """The first sample worth taking, how many follow, and a bound on that.

        Where the count adapts, samples are over half a pixel apart. One beyond each edge stands for the rest.
        """
        before = call("Floor", (-1 - self.start) * self.count / self.length - 1.5)
        first, most = clip(before, 0, self.count - 1), 2 * self.size + 8
        return first, clip(self.count - first, 0, most).to(INT32), most


@indexes("RoiAlign")
def roi_align(g: Indexer, node: ir.Node) -> None:
    """A batch index that is out of range is clamped."""
    (x, regions, images), attributes = g.inputs(), node.attributes
    default = "half_pixel" if opset_of(node) >= _HALF_PIXEL_ROIS else "output_half_pixel"
    centred = attributes.get_string("coordinate_transformation_mode", default) == "half_pixel"
    scale, ratio = attributes.get_float("spatial_scale", 1.0), attributes.get_int("sampling_ratio", 0)
    combiner: terms.Combiner = "Max" if attributes.get_string("mode", "avg") == "max" else "Add"
    pooled = shape_of(node.outputs[0])[2:]

    def bin_at(region: Term, place: Term, axis: int) -> _Bin:
        start, end = (regions[region, corner + 1 - axis] * scale - 0.5 * centred for corner in (0, 2))
        length = (end - start if centred else call("Max", end - start, 1)) / pooled[axis]
        count = term(ratio, length.dtype) if ratio > 0 else call("Ceil", length)
        return _Bin(start + place * length, length, count, x.shape[2 + axis])

    def element(region: Term, channel: Term, *at: Term) -> Term:
        bins = [bin_at(region, place, axis) for axis, place in enumerate(at)]

        def sample(*numbers: Term) -> Term:
            axes = [each.taps(n.to(each.start.dtype)) for each, n in zip(bins, numbers, strict=True)]
            parts = _weighted(x, (images[region], channel), axes)
            return functools.reduce(functools.partial(call, combiner), parts)

        if ratio > 0:
            total = terms.fold(combiner, (ratio, ratio), sample)
        else:
            (top, rows, most_rows), (left, columns, most_columns) = (each.near_image() for each in bins)
            total = terms.fold_until(
                combiner,
                rows,
                most_rows,
                lambda i: terms.fold_until(
                    combiner, columns, most_columns, lambda j: sample(top + i, left + j)
                ),
            )
            total = where((rows > 0) & (columns > 0), total, 0)
        count = call("Max", bins[0].count * bins[1].count, 1)
        return total / count if combiner == "Add" else total

    g.output(element, order=channels_last(4))
