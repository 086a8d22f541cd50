"""DFT and STFT as a mixed-radix Stockham FFT, with a layer for each pass."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.opset import opset_of
from tensorgraft.ir import terms
from tensorgraft.ir.indexing.indexer import Array, Indexer, indexes, replaced, shape_of, table
from tensorgraft.ir.operators.table import Unsupported, integers, sizes
from tensorgraft.ir.terms import INT32, INT64, DType, Term, call, term, where
from tensorgraft.shapes.dim import Dim

_RADIX = 16  # the largest that several prime factors make
_AXIS_AS_INPUT = 20  # the opset from which it is, and counts from the end


@indexes("DFT")
def dft(g: Indexer, node: ir.Node) -> None:
    """A constant axis. A free or prime length takes quadratic time."""
    x, shape = g.input(0), shape_of(node.outputs[0])
    inverse, onesided = (node.attributes.get_int(name, 0) for name in ("inverse", "onesided"))
    default = -2 if opset_of(node) >= _AXIS_AS_INPUT else node.attributes.get_int("axis", 1)
    axis = [*integers(node, 2, "axes"), default][0] % len(x.shape)
    given, real_result = x.shape[axis], bool(inverse and onesided)
    [length] = sizes(node, 1, "length") or [shape[axis] if real_result else given]
    if shape[-1] != 2 - real_result:
        raise Unsupported("a one-sided inverse with a complex result")

    def signal(*at: Term) -> Term:
        *rows, part, place = at
        # The other half of a real signal's spectrum is the conjugate of this one.
        mirrored = (2 * place > length) & real_result
        place = where(mirrored, term(length) - place, place)
        value = _part(x, [*rows[:axis], place, *rows[axis:]], part)
        return where(place < given, where(mirrored & (part > 0), -value, value), 0)

    rows = *x.shape[:axis], *x.shape[axis + 1 : -1]
    spectrum = _transformed(g, Array((*rows, 2, length), x.dtype, signal), sign=1 if inverse else -1)

    def element(*at: Term) -> Term:
        value = spectrum[(*replaced(at, axis), at[axis])]
        return value / length if inverse else value

    g.output(element)


@indexes("STFT")
def stft(g: Indexer, node: ir.Node) -> None:
    """A constant step."""
    x, window, [step] = g.input(0), g.optional(2), integers(node, 1, "frame step")
    lengths = sizes(node, 3, "frame length") or (window.shape if window else ())
    if len(lengths) != 1 or len(x.shape) not in (2, 3):
        raise Unsupported("a signal of the wrong rank, or neither a window nor a frame length")
    x = x if len(x.shape) == 3 else x.reshaped((*x.shape, 1))

    def frames(sample: Term, frame: Term, part: Term, place: Term) -> Term:
        value = _part(x, [sample, frame * step + place], part)
        return value * window[place] if window else value

    shape = *shape_of(node.outputs[0])[:2], 2, lengths[0]
    spectrum = _transformed(g, Array(shape, x.dtype, frames), sign=-1)
    g.output(lambda sample, frame, frequency, part: spectrum[sample, frame, part, frequency])


def _part(x: Array, at: Sequence[Term], part: Term) -> Term:
    """The real (0) or imaginary (1) part of a signal that may have only the first."""
    return x[(*at, part)] if x.shape[-1] == 2 else where(part > 0, 0, x[(*at, 0)])


def _transformed(g: Indexer, x: Array, sign: int) -> Array:
    """The unscaled transform along the last axis. The axis before it holds the real and imaginary parts."""
    length = x.shape[-1]
    done: Dim = 1
    twiddle = _twiddles(length, sign, x.dtype)
    for number, radix in enumerate(_radices(length)):
        x = _pass(g.stored(x.shape, x.element) if number else x, done, radix, twiddle)
        done *= radix
    return x


def _pass(x: Array, done: Dim, radix: Dim, twiddle: Callable[[Term], tuple[Term, Term]]) -> Array:
    """From the transforms of interleaved subsequences of `done` points, those of `done * radix` points."""
    length, size = x.shape[-1], done * radix
    count = length // size
    fits = isinstance(turns := length * radix, int) and turns < 2**31

    def element(*at: Term) -> Term:
        *rows, part, place = at
        sequence, frequency = (term(0), place) if count == 1 else (place // size, place % size)

        def addend(step: Term) -> Term:
            source = (sequence + step * count) * done + frequency % done
            cosine, sine = twiddle((step.to(INT32 if fits else INT64) * frequency * count % length).to(INT32))
            own, other = x[(*rows, part, source)], x[(*rows, 1 - part, source)]
            return own * cosine + other * where(part > 0, sine, -sine)

        return terms.fold("Add", [radix], addend)

    return Array(x.shape, x.dtype, element)


def _twiddles(length: Dim, sign: int, dtype: DType) -> Callable[[Term], tuple[Term, Term]]:
    """The cosine and the sine of so many `length`ths of a turn."""
    if isinstance(length, int):
        angles = sign * math.tau * np.arange(length) / length
        cosines, sines = (table(function(angles).astype(dtype)) for function in (np.cos, np.sin))
        return lambda turn: (cosines[turn], sines[turn])

    def computed(turn: Term) -> tuple[Term, Term]:
        angle = turn.to(dtype) / length * (sign * math.tau)
        return call("Cos", angle), call("Sin", angle)

    return computed


def _radices(length: Dim) -> list[Dim]:
    if not isinstance(length, int) or length <= _RADIX:
        return [length]
    small = (n for n in range(_RADIX, 1, -1) if length % n == 0)
    large = (n for n in range(_RADIX + 1, math.isqrt(length) + 1) if length % n == 0)
    radix = next(small, None) or next(large, None)
    return [length] if radix is None else [radix, *_radices(length // radix)]
