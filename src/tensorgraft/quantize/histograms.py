"""Counting magnitudes by the leading bits of their float32 form.

Bins have power-of-two widths and edges that no data moves. `top` is the leading bits of the first bin, so a
larger value only pushes the smallest bins into the last one.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import NDArray

from tensorgraft.runtime import fork
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.cpu.builder import I32, I64, Function

Counts = NDArray[np.int64]

BINS = 128
BINS_AN_OCTAVE = 8
BIN_SHIFT = 20  # leaves the exponent and three bits of the fraction
_BLOCK, _BLOCK_CHANNELS = 1 << 16, 64
_linking = fork.safe(threading.Lock())


def count(values: NDArray[np.float32], top: int, counts: Counts) -> None:
    """Add to the (channels, 2, BINS) histograms of positive and negative values. Both arrays are contiguous.

    The values' channels are the second of three axes.
    """
    bins = _bins(top)
    if chosen := isa.chosen():
        with _linking:  # a second copy would be freed while it runs
            kernel, _ = _kernel(chosen)
        kernel(values.ctypes.data, bins.ctypes.data, counts.ctypes.data, *values.shape)
        return
    rows, channels, length = values.shape
    # In blocks whose temporaries and counts stay in L2.
    across = min(channels, _BLOCK_CHANNELS, max(_BLOCK // length, 1))
    down = max(_BLOCK // (across * length), 1)
    starts, bits = np.arange(across)[:, None] * (2 * BINS), values.view(np.uint32)
    for first, row, at in product(range(0, channels, across), range(0, rows, down), range(0, length, _BLOCK)):
        block = bits[row : row + down, first : first + across, at : at + _BLOCK]
        places, ours = bins.take(block >> BIN_SHIFT, mode="wrap"), counts[first:][:across]
        places += starts[: len(ours)]
        ours += np.bincount(places.ravel(), minlength=ours.size).reshape(ours.shape)


def shifted(counts: Counts, bins: int) -> Counts:
    """The histograms along the last axis, once `top` has risen by so many."""
    if not (bins := min(bins, BINS - 1)):
        return counts
    moved = np.zeros_like(counts)
    moved[..., bins:] = counts[..., :-bins]
    moved[..., -1] += counts[..., -bins:].sum(axis=-1)
    return moved


@functools.lru_cache(256)
def _bins(top: int) -> Counts:
    """The bin for each value of a float32's leading bits. Those of negative numbers come second."""
    sign, leading = np.divmod(np.arange(1 << (32 - BIN_SHIFT)), 1 << (31 - BIN_SHIFT))
    return np.asarray((top - leading).clip(0, BINS - 1) + BINS * sign * (leading > 0), np.int64)


@functools.cache
def _kernel(chosen: isa.Isa) -> tuple[Callable[..., None], object]:
    """`count` as one call without the GIL, so that threads scale; and the library that holds its code."""
    from tensorgraft.runtime.cpu import jit

    f = Function(6)
    values, bins, counts = map(f.pointer, f.parameters[:3], (I32, I64, I64))
    rows, channels, length = f.parameters[3:]
    for first in f.range(0, channels, _BLOCK_CHANNELS):
        for row in f.range(0, rows):
            for channel in f.range(first, f.least(first + _BLOCK_CHANNELS, channels)):
                run, ours = values + (row * channels + channel) * length, counts + channel * (2 * BINS)
                for at in f.range(0, length):
                    place = ours + (bins + ((run + at).load() >> BIN_SHIFT).to(I64)).load()
                    place.store(place.load() + 1)
    name, source = f.source("histogram")
    library = jit.Library({name: jit.compiled(source, chosen)}, chosen)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(library.address(name)), library
