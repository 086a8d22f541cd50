"""The results of layers that move data, as loads. Each comes with the map from it to real values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cuda.arguments import Number, Packed
from tensorgraft.backends.cuda.codegen.function import FormulaWriter, per_channel, strides_of
from tensorgraft.backends.scales import Affine, decoding
from tensorgraft.ir.axes import AxisMap, Computed, Strided, Taps
from tensorgraft.ir.expression import Expression
from tensorgraft.ir.layer import Concat, Copy, Lookup, Resample, Take
from tensorgraft.shapes.dim import Dim, all_fixed, product

# Given the code for `Result`, a function from an expression to the code for its value, with exact division.
Translate = Callable[[str], Callable[[Expression], str]]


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
    channel = _reordered(f, source.shape, copy.order, [0] * (len(source.shape) - 1) + [1])
    scale, offset = (
        f.load(Packed(np.asarray(v, np.float32)), channel) for v in (decode.scale, decode.offset)
    )
    return f.assign(f"fma({value}, {scale}, {offset})"), Affine()


def _reordered(
    f: FormulaWriter,
    shape: Sequence[Dim],
    order: Sequence[int],
    strides: Sequence[Dim],
) -> str:
    axes, columns = [(shape[axis], strides[axis]) for axis in order], product(f.shape[f.split :])
    for split in reversed(range(len(axes))):
        if product(size for size, _ in axes[split:]) == columns:
            return f.split_address(axes, split)
    return " + ".join(f.terms(f.assign(f"row * {f.size(columns)} + channel"), axes)) or "row * 0"


def resampled(f: FormulaWriter, layer: Resample, translate: Translate) -> tuple[str, Affine]:
    source = f.storage.program.tensors[layer.input]
    strides = strides_of(source.shape, f.storage.pitch(layer.input))
    walks = [_walk(taps) for taps in layer.axes]
    shift = sum(walk[0] * stride for walk, stride in zip(walks, strides, strict=True) if walk)
    walked = [walk[1] * stride if walk else 0 for walk, stride in zip(walks, strides, strict=True)]
    if f.storage.is_packed(layer.input) and not f.packed:  # it takes the first token, which is always kept
        first, walked[0] = f.packed_token(f.coordinate(0), "0"), 0
        base = f.assign(f"{first} * {f.size(strides[1])} + {f.address(walked)} + {f.size(shift)}")
    else:
        base = f.assign(f"{f.address(walked)} + {f.size(shift)}")
    looked_up = [
        (axis, x) for axis, x in enumerate(layer.axes) if isinstance(x, Taps | Computed) and not walks[axis]
    ]
    places = [(axis, _look_up(f, axis, taps, strides[axis], translate)) for axis, taps in looked_up]
    gaps = [
        f"({offsets[0][0]} >= 0)" for (_, offsets), (_, t) in zip(places, looked_up, strict=True) if t.fills
    ]
    mask = f.assign(" & ".join(["mask", *gaps]))
    last = layer.axes[-1]

    def decode(tap: int) -> Affine:
        if last is None or source.encoding is None:
            return decoding(source)
        assert isinstance(last, Taps), "8-bit channels are picked by a table"
        return _rearranged(decoding(source), lambda values: values[last.index[:, tap]])

    def sample(remaining: Sequence[tuple[int, list[tuple[str, str]]]], address: str, channel_tap: int) -> str:
        if not remaining:
            return f.mapped(f.load(f.storage.pointer(layer.input), address, mask), decode(channel_tap))
        (axis, offsets), total = remaining[0], ""
        for tap, (offset, weight) in enumerate(offsets):
            value = sample(remaining[1:], f"{address} + {offset}", tap if axis == len(walks) - 1 else 0)
            if weight:
                value = f.assign(f"fma({value}, {weight}, {total})" if total else f"{value} * {weight}")
            total = value
        return total

    if not gaps and all(taps.weight is None for _, taps in looked_up):
        address = " + ".join([base, *(offsets[0][0] for _, offsets in places)])
        return f.load(f.storage.pointer(layer.input), address), decode(0)
    value = sample(places, base, 0)
    return f.assign(f"tl.where({mask}, {value}, {f.constant(layer.fill)})") if gaps else value, Affine()


def _walk(taps: AxisMap | None) -> tuple[Dim, int] | None:
    """The first index and the step, if the places are evenly spaced."""
    if isinstance(taps, Strided):
        return taps.first, taps.step
    return (0, 1) if taps is None else None if taps.start is None else (taps.start, 1)


def _look_up(
    f: FormulaWriter, axis: int, taps: Taps | Computed, stride: Dim, translate: Translate
) -> list[tuple[str, str]]:
    """Each tap's offset in the input, and its weight if it has one."""
    coordinate = f.coordinate(axis)
    if isinstance(taps, Computed):
        real = translate(f.assign(f"{coordinate}.to(tl.float32)"))
        weights = [""] * len(taps.index) if taps.weight is None else list(map(real, taps.weight))
        offsets = [f.assign(f"{real(index)}.to(tl.int32) * {f.size(stride)}") for index in taps.index]
        return list(zip(offsets, weights, strict=True))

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
        address = f.address([*strides, 0], f.row())
        index = f.assign(f"tl.load({f.operand(f.storage.pointer(name))} + {address}, {exists}, 0)")
        count = f.operand(Number(len(table)))
        valid = f.assign(f"({index} >= -{count}) & ({index} < {count})")
        row = f.assign(f"tl.where({index} < 0, {index} + {count}, {index}).to(tl.int32)")
        found = f.load(Packed(table), f"{row} * {table.shape[1]} + channel", f"mask & {valid}")
        rows.append(f.assign(f"tl.where({valid}, {found}, {f.operand(Number(math.nan))})"))
    return f.assign(" + ".join(rows)), Affine()


def taken(f: FormulaWriter, layer: Take, translate: Translate) -> tuple[str, Affine]:
    length = f.size(f.storage.program.tensors[layer.input].channels)
    place = f.assign(f"({translate('')(layer.places)} + 0.0 * channel).to(tl.int32)")
    # It is in range, except in the noise that kernels are timed on.
    place = f.assign(
        f"tl.minimum(tl.maximum(tl.where({place} < 0, {place} + {length}, {place}), 0), {length} - 1)"
    )
    return f.load(
        f.storage.pointer(layer.input), f"row * {f.size(f.storage.pitch(layer.input))} + {place}"
    ), Affine()


def joined(f: FormulaWriter, layer: Concat) -> tuple[str, Affine]:
    tensors, coordinate, total = f.storage.program.tensors, f.coordinate(layer.axis), ""
    ends = accumulate(tensors[name].shape[layer.axis] for name in layer.inputs)
    for name, end in zip(layer.inputs, ends, strict=True):
        source = tensors[name]
        strides, start = strides_of(source.shape, f.storage.pitch(name)), end - source.shape[layer.axis]
        inside = f.assign(f"({coordinate} >= {f.size(start)}) & ({coordinate} < {f.size(end)})")
        address = f"{f.address(strides)} - {f.size(start * strides[layer.axis])}"
        decode = decoding(source)
        if layer.axis == len(strides) - 1 and source.encoding:
            decode = _rearranged(
                decode, partial(np.pad, pad_width=all_fixed((start, f.shape[-1] - end)), mode="edge")
            )
        value = f.mapped(f.load(f.storage.pointer(name), address, f"mask & {inside}"), decode)
        total = f.assign(f"tl.where({inside}, {value}, {total})") if total else value
    return total, Affine()


def _rearranged(decode: Affine, arrange: Callable[[NDArray[Any]], NDArray[Any]]) -> Affine:
    return Affine(*(arrange(v) if isinstance(v, np.ndarray) else v for v in (decode.scale, decode.offset)))
