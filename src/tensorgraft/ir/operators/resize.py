"""Resize, as a table of taps for each axis of a fixed size. `free_resize.py` does the others.

Coordinates are worked out in float32 and from the output's whole size, as ONNX Runtime and PyTorch do:
a pixel halfway between two others must fall to the same side.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.ir.axes import Computed, Taps
from tensorgraft.ir.layer import Resample
from tensorgraft.ir.operators import free_resize
from tensorgraft.ir.operators.program_builder import ProgramBuilder, permute
from tensorgraft.ir.operators.selection import picking, select
from tensorgraft.ir.operators.table import Unsupported, dims, lowers, operand, optional_operand, sizes
from tensorgraft.shapes.dim import all_fixed, fixed, is_free, usual

Array = NDArray[Any]

MAX_TAPS = 64
_TAPS_A_PASS = 16  # beyond this, a pass for each axis is less work


_ROUNDINGS: Mapping[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x.astype(np.float64) - 0.5 - free_resize.TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(np.float64) + 0.5 + free_resize.TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: np.float32
    region: tuple[float, float]  # as shares of the old size

    def coordinates(self, mode: str) -> Array:
        """Where each new pixel lies among the old ones."""
        x, old, new = np.arange(self.new, dtype=np.float32), np.float32(self.old), np.float32(self.new)
        centred: Array = (x + 0.5) / self.scale - 0.5
        start, end = np.array(self.region, np.float32)
        match mode:
            case "half_pixel":
                return centred
            case "pytorch_half_pixel":
                return centred if new > 1 else x
            case "half_pixel_symmetric":
                offset = old / 2 * (1 - new / (self.scale * old))
                return np.asarray(offset + (x.astype(np.float64) + 0.5) / self.scale - 0.5, np.float32)
            case "asymmetric":
                return x / self.scale
            case "align_corners":
                return x * (old - 1) / (new - 1) if new > 1 else x
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / self.scale
            case "tf_crop_and_resize" if new > 1:
                return np.asarray(start * (old - 1) + x * (end - start) * (old - 1) / (new - 1))
            case "tf_crop_and_resize":
                return np.asarray(x + 0.5 * (start + end) * (old - 1))
        raise Unsupported(f"the coordinate transformation '{mode}'")


@lowers("Resize")
def resize(builder: ProgramBuilder, node: ir.Node) -> None:
    """Every mode, with constant scales, or sizes that follow from the inputs' shapes.

    Antialiasing and cropping only along fixed sizes, with up to 64 taps along an axis.
    """
    source, output = operand(node, 0), node.outputs[0]
    transformation = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    axes, free = _changed_axes(node, cropping=transformation == "tf_crop_and_resize")
    places = {number: axis.coordinates(transformation) for number, axis in axes.items()}
    outside = {
        number: (x < 0) | (x > axes[number].old - 1)
        for number, x in places.items()
        if transformation == "tf_crop_and_resize"
    }
    fill = node.attributes.get_float("extrapolation_value", 0.0)
    if node.attributes.get_string("mode", "nearest") == "nearest" or not (axes or free):
        rounding = _ROUNDINGS.get(node.attributes.get_string("nearest_mode", "round_prefer_floor"))
        if rounding is None:
            raise Unsupported("an unknown way to round")
        nearest = {
            n: np.where(outside.get(n, False), -1, rounding(x).clip(0, axes[n].old - 1))
            for n, x in places.items()
        }
        select(builder, node, source, output, {**nearest, **free}, fill)
        return
    passes = _passes({**{n: _interpolation(node, axes[n], x) for n, x in places.items()}, **free})
    if any(gaps.any() for gaps in outside.values()):
        passes.append({n: picking(np.where(g, -1, np.arange(len(g))), len(g)) for n, g in outside.items()})
    order = builder.cheapest_order([source], len(dims(source)))
    read, shape = builder.read(source, order), dims(source)
    with builder.composite(node, read, order):
        for tables in passes:
            taps = [tables.get(number) for number in range(len(shape))]
            shape = tuple(new if t else old for t, old, new in zip(taps, shape, dims(output), strict=True))
            written = (
                builder.write(output, order)
                if tables is passes[-1]
                else builder.scratch(node, permute(shape, order))
            )
            builder.add(
                Resample(
                    nodes=(str(node.name),), input=read, output=written, axes=permute(taps, order), fill=fill
                )
            )
            read = written


def _changed_axes(node: ir.Node, cropping: bool) -> tuple[dict[int, _Axis], dict[int, Computed]]:
    """The axes of fixed sizes, and the maps of the others."""
    old, new = dims(operand(node, 0)), dims(node.outputs[0])
    named = [axis % len(old) for axis in node.attributes.get_ints("axes", range(len(old)))]
    region = _floats(node, 1).reshape(2, -1) if cropping else np.repeat([[0], [1]], len(named), axis=1)
    scales: Array = _floats(node, 2)
    given = dict(zip(named, map(float, scales), strict=False))
    free = {
        n: free_resize.axis_map(node, old[n], new[n], given.get(n))
        for n in named
        if is_free(old[n], new[n]) and old[n] != new[n]
    }
    if cropping and any(
        is_free(old[n]) and tuple(ends) != (0, 1) for n, ends in zip(named, region.T, strict=False)
    ):
        raise Unsupported("a crop of a free size")
    if not scales.size:
        wanted, had = (list(map(usual, each)) for each in (sizes(node, 3, "sizes"), permute(old, named)))
        scales = np.array(wanted, np.float32) / np.array(had, np.float32)
        if (policy := node.attributes.get_string("keep_aspect_ratio_policy", "stretch")) != "stretch":
            all_fixed(permute(old, named))
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
    if region.shape[1] != len(named):
        raise Unsupported("a region that does not match the axes")
    axes = {
        n: _Axis(fixed(old[n]), fixed(new[n]), scale, tuple(ends))
        for n, scale, ends in zip(named, scales, region.T, strict=True)
        if not is_free(old[n], new[n])
    }
    if any(axis.old == axis.new and axis.region != (0, 1) for axis in axes.values()):
        raise Unsupported("a crop that keeps an axis's size")  # runtimes disagree on whether that crops
    return {} if old == new else {number: axis for number, axis in axes.items() if axis.scale != 1}, free


def _floats(node: ir.Node, index: int) -> NDArray[np.float32]:
    value = optional_operand(node, index)
    if value is not None and value.const_value is None:
        raise Unsupported("non-constant scales or region")
    return np.array(
        [] if value is None or value.const_value is None else value.const_value.numpy(), np.float32
    )


def _interpolation(node: ir.Node, axis: _Axis, places: Array) -> Taps:
    cubic = node.attributes.get_string("mode") == "cubic"
    stretch = max(1 / float(axis.scale), 1) if node.attributes.get_int("antialias", 0) else 1
    radius = (2 if cubic else 1) * stretch
    if (count := math.ceil(2 * radius)) > MAX_TAPS:
        raise Unsupported(f"antialiasing over {count} pixels")
    x = places.astype(np.float64)[:, None]
    index = np.floor(x - radius) + 1 + np.arange(count)
    distance = np.abs(index - x) / stretch
    weight = (
        _cubic(distance, node.attributes.get_float("cubic_coeff_a", -0.75))
        if cubic
        else np.maximum(1 - distance, 0)
    )
    if node.attributes.get_int("exclude_outside", 0):
        weight *= (index >= 0) & (index < axis.old)
    total = weight.sum(axis=1, keepdims=True)
    weight /= np.where(total == 0, 1, total)
    return Taps(index.clip(0, axis.old - 1).astype(np.int32), weight.astype(np.float32))


def _cubic(d: Array, a: float) -> Array:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, far * (d < 2))


def _passes(tables: Mapping[int, Taps | Computed]) -> list[Mapping[int, Taps | Computed | None]]:
    counts = (taps.index.shape[1] if isinstance(taps, Taps) else len(taps.index) for taps in tables.values())
    if math.prod(counts) <= _TAPS_A_PASS:
        return [tables]
    return [{number: taps} for number, taps in tables.items()]
