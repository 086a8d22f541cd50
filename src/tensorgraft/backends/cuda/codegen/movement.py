"""The results of layers that move data, as loads. Each comes with the map from it to real values."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cuda.arguments import Number, Packed
from tensorgraft.backends.cuda.codegen.function import FormulaWriter, per_channel, strides_of
from tensorgraft.backends.scales import Affine, decoding
from tensorgraft.ir.layer import Concat, Copy, Lookup, Resample, Taps


def copy_address(f: FormulaWriter, copy: Copy) -> str:
    """The offset in the input of the element that is copied."""
    shape = f.storage.program.tensors[copy.input].shape
    return _reordered(f, shape, copy.order, strides_of(shape, f.storage.pitch(copy.input)))


def copied(f: FormulaWriter, copy: Copy) -> tuple[str, Affine]:
    source = f.storage.program.tensors[copy.input]
    value = f.load(f.storage.pointer(copy.input), copy_address(f, copy))
    decode = decoding(source)
    same_channels = copy.order[-1] == len(copy.order) - 1 and source.channels == f.shape[-1]
    if source.encoding is None or same_channels:
        return value, decode
    channel = _reordered(f, source.shape, copy.order, [0] * (len(source.shape) - 1) + [1], repeats=True)
    scale, offset = (
        f.load(Packed(np.asarray(v, np.float32)), channel) for v in (decode.scale, decode.offset)
    )
    return f.assign(f"fma({value}, {scale}, {offset})"), Affine()


def _reordered(
    f: FormulaWriter,
    shape: Sequence[int],
    order: Sequence[int],
    strides: Sequence[int],
    repeats: bool = False,
) -> str:
    axes, columns = [(shape[axis], strides[axis]) for axis in order], math.prod(f.shape[f.split :])
    for split in reversed(range(int(f.storage.program.batched), len(axes))):
        if math.prod(size for size, _ in axes[split:]) == columns:
            return f.split_address(axes, split, repeats)
    return " + ".join(f.terms(f.assign(f"row * {f.size(columns)} + channel"), axes, repeats)) or "row * 0"


def resampled(f: FormulaWriter, layer: Resample) -> tuple[str, Affine]:
    source = f.storage.program.tensors[layer.input]
    strides = strides_of(source.shape, f.storage.pitch(layer.input))
    starts = [0 if taps is None else taps.start for taps in layer.axes]
    looked_up = [(axis, taps) for axis, taps in enumerate(layer.axes) if taps and starts[axis] is None]
    shift = sum((start or 0) * stride for start, stride in zip(starts, strides, strict=True))
    walked = [0 if start is None else stride for start, stride in zip(starts, strides, strict=True)]
    base = f.assign(f"{f.address(walked)} + {f.size(shift)}")
    places = [(axis, _look_up(f, axis, taps, strides[axis])) for axis, taps in looked_up]
    gaps = [
        f"({offsets[0][0]} >= 0)"
        for (_, offsets), (_, t) in zip(places, looked_up, strict=True)
        if t.index.min() < 0
    ]
    mask = f.assign(" & ".join(["mask", *gaps]))
    last = layer.axes[-1]

    def decode(tap: int) -> Affine:
        return _rearranged(decoding(source), lambda values: values[last.index[:, tap]] if last else values)

    def sample(remaining: Sequence[tuple[int, list[tuple[str, str]]]], address: str, channel_tap: int) -> str:
        if not remaining:
            return f.mapped(f.load(f.storage.pointer(layer.input), address, mask), decode(channel_tap))
        (axis, offsets), total = remaining[0], ""
        for tap, (offset, weight) in enumerate(offsets):
            value = sample(remaining[1:], f"{address} + {offset}", tap if axis == len(starts) - 1 else 0)
            if weight:
                value = f.assign(f"fma({value}, {weight}, {total})" if total else f"{value} * {weight}")
            total = value
        return total

    if not gaps and all(taps.weight is None for _, taps in looked_up):
        address = " + ".join([base, *(offsets[0][0] for _, offsets in places)])
        return f.load(f.storage.pointer(layer.input), address), decode(0)
    value = sample(places, base, 0)
    return f.assign(f"tl.where({mask}, {value}, {f.constant(layer.fill)})") if gaps else value, Affine()


def _look_up(f: FormulaWriter, axis: int, taps: Taps, stride: int) -> list[tuple[str, str]]:
    """Each tap's offset in the input, and its weight if it has one."""
    coordinate = f.coordinate(axis)

    def column(table: NDArray[Any], tap: int) -> str:
        return f.assign(f"tl.load({f.operand(per_channel(table[:, tap]))} + {coordinate})")

    return [
        (
            f.assign(f"{column(taps.index.astype(np.int32), tap)} * {f.size(stride)}"),
            "" if taps.weight is None else column(taps.weight.astype(np.float32), tap),
        )
        for tap in range(taps.index.shape[1])
    ]


def looked_up(f: FormulaWriter, layer: Lookup) -> tuple[str, Affine]:
    # An index for each element, and not each row, would reach its thread through shared memory.
    rows, exists = [], f.assign("tl.max(mask.to(tl.int32), 1, keep_dims=True) != 0")
    for name, table in zip(layer.indices, layer.tables, strict=True):
        strides = strides_of(f.storage.program.tensors[name].shape, f.storage.pitch(name))
        index = f.assign(
            f"tl.load({f.operand(f.storage.pointer(name))} + {f.address([*strides, 0])}, {exists}, 0)"
        )
        count = f.operand(Number(len(table)))
        valid = f.assign(f"({index} >= -{count}) & ({index} < {count})")
        row = f.assign(f"tl.where({index} < 0, {index} + {count}, {index}).to(tl.int32)")
        found = f.load(Packed(table), f"{row} * {table.shape[1]} + channel", f"mask & {valid}")
        rows.append(f.assign(f"tl.where({valid}, {found}, {f.operand(Number(math.nan))})"))
    return f.assign(" + ".join(rows)), Affine()


def joined(f: FormulaWriter, layer: Concat) -> tuple[str, Affine]:
    tensors, coordinate, total = f.storage.program.tensors, f.coordinate(layer.axis), ""
    ends = accumulate(tensors[name].shape[layer.axis] for name in layer.inputs)
    for name, end in zip(layer.inputs, ends, strict=True):
        source = tensors[name]
        strides, start = strides_of(source.shape, f.storage.pitch(name)), end - source.shape[layer.axis]
        inside = f.assign(f"({coordinate} >= {f.size(start)}) & ({coordinate} < {f.size(end)})")
        address = f"{f.address(strides)} - {f.size(start * strides[layer.axis])}"
        decode = decoding(source)
        if layer.axis == len(strides) - 1:
            decode = _rearranged(decode, lambda v, pad=(start, f.shape[-1] - end): np.pad(v, pad, "edge"))  # type: ignore[misc]
        value = f.mapped(f.load(f.storage.pointer(name), address, f"mask & {inside}"), decode)
        total = f.assign(f"tl.where({inside}, {value}, {total})") if total else value
    return total, Affine()


def _rearranged(decode: Affine, arrange: Callable[[NDArray[Any]], NDArray[Any]]) -> Affine:
    return Affine(*(arrange(v) if isinstance(v, np.ndarray) else v for v in (decode.scale, decode.offset)))
