"""The results of layers that move data, as loads. Each comes with the map from it to real values."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cuda.arguments import Number, Packed
from tensorgraft.backends.cuda.codegen import places
from tensorgraft.backends.cuda.codegen.function import FormulaWriter, per_channel, strides_of
from tensorgraft.backends.cuda.codegen.places import Coordinate
from tensorgraft.backends.scales import Affine
from tensorgraft.ir.axes import AxisMap, Computed, Strided, Taps
from tensorgraft.ir.expression import Expression
from tensorgraft.ir.layer import Concat, Copy, Lookup, Resample, Take
from tensorgraft.shapes.dim import Dim, all_fixed, product

_ALIGNED = 16  # elements: the most that a vector load takes

# Given the code for `Result`, a function from an expression to the code for its value, with exact division.
Translate = Callable[[str], Callable[[Expression], str]]
# From a tensor's name, the code for its element at the writer's present place.
Read = Callable[[str], tuple[str, Affine]]


def _in_source(f: FormulaWriter, copy: Copy) -> AbstractContextManager[None]:
    shape = f.storage.program.tensors[copy.input].shape
    moved = f.regrouped(sum(f.place, ()), [shape[axis] for axis in copy.order])
    return f.at(shape, [moved[copy.order.index(axis)] for axis in range(len(shape))])


def copy_address(f: FormulaWriter, copy: Copy) -> str:
    """The offset in the input of the element that is copied."""
    with _in_source(f, copy):
        return f.address(strides_of(f.shape, f.storage.pitch(copy.input)))


def copied(f: FormulaWriter, copy: Copy, read: Read) -> tuple[str, Affine]:
    source = f.storage.program.tensors[copy.input]
    same_channels = copy.order[-1] == len(copy.order) - 1 and source.channels == f.shape[-1]
    with _in_source(f, copy):
        value, decode = read(copy.input)
        if source.encoding is None or same_channels:
            return value, decode
        return f.mapped(value, decode), Affine()


def resampled(f: FormulaWriter, layer: Resample, translate: Translate, read: Read) -> tuple[str, Affine]:
    source = f.storage.program.tensors[layer.input]
    axes = [_taps(f, axis, taps, source.shape[axis], translate) for axis, taps in enumerate(layer.axes)]
    if f.storage.is_packed(layer.input) and not f.packed:  # it takes the first token, which is always kept
        first = places.whole(f.assign(f.packed_token(f.coordinate(0), "0")), product(source.shape[:2]))
        axes[:2] = [_Tap(())], [_Tap((first,))]
    gaps = [f"({taps[0].code} >= 0)" for taps, x in zip(axes, layer.axes, strict=True) if x and x.fills]
    mask = f.assign(" & ".join([f.mask, *gaps])) if gaps else f.mask
    last = layer.axes[-1]

    def element(chosen: Sequence[_Tap]) -> tuple[str, Affine]:
        with f.at(source.shape, [tap.coordinate for tap in chosen], mask):
            value, decode = read(layer.input)
        if last is None or source.encoding is None:
            return value, decode
        assert isinstance(last, Taps), "8-bit channels are picked by a table"
        return value, _rearranged(decode, lambda values: values[last.index[:, chosen[-1].number]])

    def sample(*chosen: _Tap) -> str:
        if len(chosen) == len(axes):
            return f.mapped(*element(chosen))
        total = ""
        for tap in axes[len(chosen)]:
            value = sample(*chosen, tap)
            if tap.weight:
                value = f.assign(
                    f"fma({value}, {tap.weight}, {total})" if total else f"{value} * {tap.weight}"
                )
            total = value
        return total

    if not gaps and layer.selects:
        return element([taps[0] for taps in axes])
    value = sample()
    return f.assign(f"tl.where({mask}, {value}, {f.constant(layer.fill)})") if gaps else value, Affine()


class _Tap(NamedTuple):
    coordinate: Coordinate  # in the input
    code: str = ""  # for it, unless it is the output's
    weight: str = ""
    number: int = 0


def _taps(f: FormulaWriter, axis: int, taps: AxisMap | None, size: Dim, translate: Translate) -> list[_Tap]:
    """Where each tap lies along an axis of the input that has this size."""
    own = f.place[axis]
    if taps is None:
        return [_Tap(own)]
    weights: Sequence[str] = ()
    if isinstance(taps, Strided):
        indices = [f"{f.sum_of([own], [taps.step])} + {f.size(taps.first)}"]
    elif isinstance(taps, Computed):
        real = translate(f.assign(f"{f.coordinate(axis)}.to(tl.float32)"))
        indices = [f"{real(index)}.to(tl.int32)" for index in taps.index]
        weights = [real(weight) for weight in taps.weight or ()]
    elif taps.weight is None:
        if skewed := _skewed(f, own, taps, size):
            return [skewed]
        indices = [_selected(f, own, taps)]
    else:
        indices = [_entry(f, column.astype(np.int32), own) for column in taps.index.T]
        weights = [_entry(f, column.astype(np.float32), own) for column in taps.weight.T]
    return [
        _Tap((places.whole(index, size),) if size != 1 else (), index, weights[n] if weights else "", n)
        for n, index in enumerate(map(f.assign, indices))
    ]


def _selected(f: FormulaWriter, coordinate: Coordinate, taps: Taps) -> str:
    """What is regular in a table is computed, so that the compiler sees the runs that it can load whole."""
    starts, loops = taps.runs
    outer, *inner = f.regrouped(coordinate, (len(starts), *(length for length, _ in loops)))
    within = f.sum_of(inner, [step for _, step in loops])
    if len(starts) == 1:
        return f"{within} + {starts[0]}"
    if not loops:
        return _entry(f, starts.astype(np.int32), outer)
    unit = int(np.gcd.reduce(starts, initial=_ALIGNED))
    return f"{_entry(f, starts.astype(np.int32) // unit, outer)} * {unit} + {within}"


def _skewed(f: FormulaWriter, coordinate: Coordinate, taps: Taps, size: Dim) -> _Tap | None:
    """Where each row of a flattened matrix picks a run of its own, row and column stay separate digits."""
    match taps.runs:
        case starts, ((height, down), (width, 1)) if len(starts) == 1 and isinstance(size, int):
            length, rest = divmod(size, height)
            if not rest and np.array_equal(taps.index[:, 0] // length, np.arange(height).repeat(width)):
                row, along = f.regrouped(coordinate, (height, width))
                column = f.assign(f"{f.sum_of([row, along], [down - length, 1])} + {starts[0]}")
                return _Tap((*row, places.whole(column, length)))
    return None


def _entry(f: FormulaWriter, table: NDArray[Any], coordinate: Coordinate) -> str:
    """A mask would make it a load for each element of the tile. It is clamped instead."""
    at = f"tl.minimum(tl.maximum({f.sum_of([coordinate], [1])}, 0), {len(table) - 1})"
    if coordinate == f.own_place[-1] and f.split == len(f.own_place) - 1:
        at = "channel"  # which stays within the padding
    return f.assign(f"tl.load({f.operand(per_channel(table))} + {at})")


def looked_up(f: FormulaWriter, layer: Lookup) -> tuple[str, Affine]:
    # An index for each element, and not each row, would reach its thread through shared memory.
    rows, exists = [], f.assign("tl.max(mask.to(tl.int32), 1, keep_dims=True) != 0")
    for name, table in zip(layer.indices, layer.tables, strict=True):
        strides = strides_of(f.storage.program.tensors[name].shape, f.storage.pitch(name))
        with f.laid_out(packed=False):
            address = f.address([*strides, 0])
        index = f.assign(f"tl.load({f.operand(f.storage.pointer(name))} + {address}, {exists}, 0)")
        count = f.operand(Number(len(table)))
        valid = f.assign(f"({index} >= -{count}) & ({index} < {count})")
        row = f.assign(f"tl.where({index} < 0, {index} + {count}, {index}).to(tl.int32)")
        found = f.load(Packed(table), f"{row} * {table.shape[1]} + channel", f"mask & {valid}")
        rows.append(f.assign(f"tl.where({valid}, {found}, {f.operand(Number(math.nan))})"))
    return f.assign(" + ".join(rows)), Affine()


def taken(f: FormulaWriter, layer: Take, translate: Translate, read: Read) -> tuple[str, Affine]:
    length = f.size(f.storage.program.tensors[layer.input].channels)
    place = f.assign(f"({translate('')(layer.places)} + 0.0 * channel).to(tl.int32)")
    # It is in range, except in the noise that kernels are timed on.
    place = f.assign(
        f"tl.minimum(tl.maximum(tl.where({place} < 0, {place} + {length}, {place}), 0), {length} - 1)"
    )
    shape = f.storage.program.tensors[layer.input].shape
    with f.at(shape, (*f.place[:-1], (places.whole(place, shape[-1]),))):
        return read(layer.input)


def joined(f: FormulaWriter, layer: Concat, read: Read) -> tuple[str, Affine]:
    tensors, coordinate, total = f.storage.program.tensors, f.coordinate(layer.axis), ""
    ends = accumulate(tensors[name].shape[layer.axis] for name in layer.inputs)
    for name, end in zip(layer.inputs, ends, strict=True):
        source, place = tensors[name], list(f.place)
        start = end - (size := source.shape[layer.axis])
        inside = f.assign(f"({coordinate} >= {f.size(start)}) & ({coordinate} < {f.size(end)})")
        within = places.whole(f.assign(f"{coordinate} - {f.size(start)}"), size)
        place[layer.axis] = (within,) if size != 1 else ()
        with f.at(source.shape, place, f.assign(f"{f.mask} & {inside}")):
            value, decode = read(name)
        if layer.axis == len(place) - 1 and source.encoding:
            decode = _rearranged(
                decode, partial(np.pad, pad_width=all_fixed((start, f.shape[-1] - end)), mode="edge")
            )
        value = f.mapped(value, decode)
        total = f.assign(f"tl.where({inside}, {value}, {total})") if total else value
    return total, Affine()


def _rearranged(decode: Affine, arrange: Callable[[NDArray[Any]], NDArray[Any]]) -> Affine:
    return Affine(*(arrange(v) if isinstance(v, np.ndarray) else v for v in (decode.scale, decode.offset)))
