"""Reductions, which accumulate in float64, and layer and RMS normalisation."""

import math
import operator
from collections.abc import Callable, Mapping

from tensorgraft.backends.cpu import functions
from tensorgraft.backends.cpu.epilogue import Epilogue, evaluate, instructions
from tensorgraft.backends.cpu.jobs.job import Job, Tiling
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Ramp, Span, blocks
from tensorgraft.ir import requantization
from tensorgraft.ir.layer import Normalise, Reduce
from tensorgraft.runtime.cpu.builder import F32, F64, I32, Value, Variable
from tensorgraft.shapes.dim import ceil_divide, is_free, product

SUM_LANES = 16  # partial sums along a row, on every instruction set, so that all give the same bits
_LONG_ROW = 512
Combine = Callable[[Value, Value], Value]
_KINDS: Mapping[str, tuple[float, Combine]] = {
    "sum": (0, operator.add),
    "prod": (1, operator.mul),
    "max": (-math.inf, functions.maximum),
    "min": (math.inf, functions.minimum),
}


def across_lanes(combine: Combine, vector: Value) -> Value:
    """A scalar, by halving."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffled(range(half)), vector.shuffled(range(half, vector.lanes)))
    return vector.f.emit(f"extractelement {vector}, i32 0", vector.dtype)


def widened(lanes: Lanes, value: Value, fill: float, width: int) -> Value:
    """A vector of `width` lanes, with `fill` past the count."""
    value = lanes.masked(value, fill)
    if value.lanes == width:
        return value
    filling = lanes.f.value(fill, value.dtype).splat(value.lanes)
    return value.shuffled([min(lane, value.lanes) for lane in range(width)], filling)


class _Accumulator:
    """One reduction in each lane. The arg kinds also keep the first place of the extreme value."""

    def __init__(self, k: KernelWriter, kind: str, width: int) -> None:
        self.k, self.finds = k, kind.startswith("arg")
        self.identity, self.combine = _KINDS[kind.removeprefix("arg")]
        self.total = Variable(k.value(self.identity, F64 if kind in ("sum", "prod") else F32).splat(width))
        self.place = Variable(k.value(0, I32).splat(width))

    def take(self, value: Value, place: Value) -> None:
        old = self.total.value
        self.total.value = new = self.combine(old, value.to(old.dtype))
        if self.finds:
            self.place.value = self.k.where(
                old.equals(old) & ~new.equals(old), place.to(I32), self.place.value
            )

    def each_lane(self) -> Value:
        return (self.place if self.finds else self.total).value

    def all_lanes(self) -> Value:
        each, total = self.total.value, across_lanes(self.combine, self.total.value)
        if not self.finds:
            return total
        return self.k.reduce(
            "smin", self.k.where(each.equals(total) | ~each.equals(each), self.place.value, 2**31 - 1)
        )


class Reduction(Job):
    """Its rows are the output's. Its columns are blocks of channels, unless those are reduced."""

    def __init__(self, storage: Storage, layer: Reduce) -> None:
        super().__init__(storage, layer)
        self.layer, self.operand = layer, requantization.real(layer.operand, storage.tensors)
        self.of_channels = layer.axes.stop == len(layer.shape)
        self.length = product(layer.shape[layer.axes.start : layer.axes.stop])

    @property
    def tiling(self) -> Tiling:
        each, rows = instructions(self.operand) * SUM_LANES // self.isa.lanes // 2, self.output.rows
        if self.of_channels:
            return Tiling(rows=rows, cell_cycles=20 + each * ceil_divide(self.length, SUM_LANES))
        return Tiling(
            rows=rows, columns=ceil_divide(self.output.channels, SUM_LANES), cell_cycles=each * self.length
        )

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        layer, epilogue, length = self.layer, Epilogue(k, self.layer), k.size(self.length)
        inner = k.size(product(layer.shape[layer.axes.stop : -1]))
        # More partial results hide the latency of a long row's chain.
        width = SUM_LANES * (4 if isinstance(length, int) and length >= _LONG_ROW else 1)
        for row in k.range(*rows):
            if self.of_channels:
                state = _Accumulator(k, layer.kind, width)
                for channel, lanes in blocks(k, length, width):
                    value = evaluate(self.operand, Site(k, layer.shape, lanes, row, Ramp(channel)))
                    places = Lanes.of(k, width).expanded(Ramp(channel))
                    state.take(widened(lanes, value, state.identity, width), places)
                epilogue.store(Site(k, self.output.shape, Lanes.of(k, 1), row, Ramp(0)), state.all_lanes())
                continue
            for channel, lanes in blocks(k, k.size(self.output.channels), SUM_LANES, columns):
                state = _Accumulator(k, layer.kind, lanes.width)
                first = row // inner * length * inner + row % inner
                for step in k.range(0, length):
                    site = Site(k, layer.shape, lanes, first + step * inner, Ramp(channel), in_row_loop=True)
                    state.take(evaluate(self.operand, site), k.value(step))
                epilogue.store(Site(k, self.output.shape, lanes, row, Ramp(channel)), state.each_lane())


class Normalisation(Job):
    """Its rows are the output's. Each is evaluated once into scratch, and read again for the variance."""

    def __init__(self, storage: Storage, layer: Normalise) -> None:
        super().__init__(storage, layer)
        self.layer, self.operand = layer, requantization.real(layer.operand, storage.tensors)

    @property
    def tiling(self) -> Tiling:
        each = 4 + (instructions(self.operand) + instructions(self.layer.epilogue)) // 2
        return Tiling(
            rows=self.output.rows, cell_cycles=60 + each * ceil_divide(self.output.channels, self.isa.lanes)
        )

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        shape, epilogue, channels = self.output.shape, Epilogue(k, self.layer), k.size(self.output.channels)
        kept, count = k.scratch(self.output.channels, F32), k.value(channels).to(F32)
        width = SUM_LANES if is_free(shape[-1]) else 2 * SUM_LANES
        zeros = k.value(0, F32).splat(width)
        for row in k.range(*rows):
            total, squares = Variable(zeros), Variable(zeros)
            for channel, lanes in blocks(k, channels, width):
                value = evaluate(self.operand, Site(k, shape, lanes, row, Ramp(channel)))
                lanes.store(value, kept + channel)
                total.value += widened(lanes, value, 0, width)
            mean = across_lanes(operator.add, total.value) / count if self.layer.centred else k.value(0, F32)
            for channel, lanes in blocks(k, channels, width):
                value = widened(lanes, lanes.load(kept + channel) - mean, 0, width)
                squares.value = functions.fma(value, value, squares.value)
            scale = 1 / k.intrinsic(
                "sqrt", across_lanes(operator.add, squares.value) / count + self.layer.epsilon
            )
            for channel, lanes in blocks(k, channels, width):
                epilogue.store(
                    Site(k, shape, lanes, row, Ramp(channel)), (lanes.load(kept + channel) - mean) * scale
                )
