"""Evaluating expressions at a site, and finishing a layer: its epilogue, its checks for NaN and its store."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from tensorgraft.backends.cpu import functions
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.shuffles import joined
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.vectors import Index, Lanes, Ramp, blocks
from tensorgraft.backends.non_finite import Check
from tensorgraft.ir import requantization
from tensorgraft.ir.expression import Apply, Constant, Count, Expression, Load, Result, fold, walk
from tensorgraft.ir.layer import Conv, Layer
from tensorgraft.ir.tensor import INT8, Tensor, is_real
from tensorgraft.runtime.cpu.builder import F32, I32, Int, Pointer, Value
from tensorgraft.shapes.dim import product

_BOUNDS = {"Max": functions.at_least, "Min": functions.at_most}
# Instructions for a vector, where it is not one.
_COSTS = {
    "Div": 6,
    "Sqrt": 8,
    "Exp": 14,
    "Log": 20,
    "Sigmoid": 14,
    "Tanh": 22,
    "Erf": 24,
    "Gelu": 16,
    "GeluTanh": 18,
}


def evaluate(
    expression: Expression,
    site: Site,
    result: Value | None = None,
    operators: Mapping[str, Callable[..., Value]] = functions.OPERATORS,
    spoil: Callable[[Result | Load, Value], Value] = lambda leaf, value: value,
) -> Value:
    """Its value in float32. A `Load` gives what is stored, so `ir.requantization` must have been applied."""

    gates: dict[int, Value] = {}  # what each sigmoid is of

    def visit(node: Expression, operands: list[Value]) -> Value:
        match node:
            case Apply("Sigmoid"):
                gates[id(node)] = operands[0]
                return operators["Sigmoid"](*operands)
            case Apply("Mul", (_, Apply("Sigmoid") as gate)) if functions.GATED in operators:
                return operators[functions.GATED](operands[0], gates[id(gate)])
            case Apply("Max" | "Min" as name, (_, Constant(bound))) if not np.isnan(bound).any():
                return _BOUNDS[name](*operands)
            case Apply(name):
                return operators[name](*operands)
            case Constant(value):
                return site.constant(value)
            case Count(size):
                return site.k.value(site.k.size(size)).to(F32)
            case Load(name):
                return spoil(node, site.stored(name).to(F32))
        assert result is not None, "a Pointwise layer has no result"
        return spoil(node, result.to(F32))

    return fold(expression, visit)


def instructions(expression: Expression) -> int:
    """About how many it takes for each vector."""
    applied = (node.operator for node in walk(expression) if isinstance(node, Apply))
    return 4 + sum(400 if name in functions.IN_LIBRARY else _COSTS.get(name, 1) for name in applied)


def _largest(expression: Expression, layer: Layer, tensors: Mapping[str, Tensor]) -> float:
    """A bound on the magnitude of an expression over stored numbers. Infinite or NaN if none is known."""

    def visit(node: Expression, operands: list[float]) -> float:
        match node:
            case Constant(value):
                return float(np.abs(value).max())
            case Load(name) if tensors[name].dtype == INT8:
                return 128
            case Result() if isinstance(layer, Conv) and layer.weight.dtype == INT8:
                return 255.0 * 128 * int(layer.weight[0].size)
            case Apply("Add" | "Sub" | "Max" | "Min" | "Gelu" | "GeluTanh"):
                return sum(operands)
            case Apply("Mul" | "Fma"):
                return operands[0] * operands[1] + sum(operands[2:])
            case Apply("Sigmoid" | "Tanh"):
                return 1
        return math.inf

    return fold(expression, visit)


class Epilogue:
    def __init__(self, k: KernelWriter, layer: Layer) -> None:
        self.k, self.name, self.output = k, layer.output, k.tensors[layer.output]
        self._stored = requantization.to_store(layer, k.tensors)
        self._operators = functions.rough_operators(k.isa) if self.output.encoding else functions.OPERATORS
        self._bias = layer.bias if isinstance(layer, Conv) and layer.scale is None else None
        self._fits_int32 = _largest(self._stored, layer, k.tensors) < 2**30
        self._tested = [check for check in k.storage.flags if self.name in check.tested]
        self._poisoned = [check for check in k.storage.flags if self.name in check.poisoned]
        if self._tested:
            self._real = requantization.real(
                layer.epilogue, k.tensors, requantization.accumulator(layer, k.tensors)
            )

    @property
    def checks(self) -> bool:
        return bool(self._tested or self._poisoned)

    def value(self, site: Site, result: Value | None) -> Value:
        """What to store, given a convolution's sums, an int8 pool's result, or else a real number."""
        k = self.k
        if result is not None and self._bias is not None:
            result += site.constant(self._bias)
        failures = {check: site.lanes.load(*self._flag(site, check)) > 0 for check in self._poisoned}

        def spoil(leaf: Result | Load, value: Value) -> Value:
            for check, failed in failures.items():
                if isinstance(leaf, Result) or (
                    leaf.tensor in check.dependents and is_real(k.tensors[leaf.tensor])
                ):
                    value = k.where(failed, math.nan, value)
            return value

        value = evaluate(self._stored, site, result, self._operators, spoil)
        for check in self._tested:
            finite = functions.absolute(evaluate(self._real, site, result, self._operators)) < math.inf
            flags, sample = self._flag(site, check)
            assert not isinstance(sample, Ramp)
            with k.if_(k.reduce("or", site.lanes.masked(~finite, False))):
                (flags + sample).store(1)
        return (
            functions.saturated(value, k.isa, fits_int32=self._fits_int32)
            if self.output.dtype == INT8
            else value.to(self.output.dtype)
        )

    def store(self, site: Site, result: Value | None) -> None:
        self.write(site, self.value(site, result))

    def write(self, site: Site, value: Value) -> None:
        site.lanes.store(
            value,
            self.k.tensor(self.name),
            site.lanes.scaled(site.row, self.k.pitch(self.name), site.channel),
        )

    def store_rows(
        self, results: Pointer, pitch: int, first: Int, count: Int, channel: Int, lanes: Lanes, step: int = 1
    ) -> None:
        """Finish `count` rows, `step` apart, whose results for one vector of channels are in scratch."""
        k, results, shape = self.k, results.pinned(), self.output.shape
        if isinstance(lanes.count, int) and 4 * lanes.count <= k.isa.lanes and not self.checks:
            for own in range(lanes.count):  # so few channels would leave most lanes idle
                for row, along in blocks(k, count, k.isa.lanes):
                    site = Site(k, shape, along, Ramp(first + row * step, step), channel + own)
                    self.store(site, along.load(results, Ramp(row * pitch + own, pitch)))
            return
        for row in k.range(0, count):
            site = Site(k, shape, lanes, first + row * step, Ramp(channel), in_row_loop=True)
            self.store(site, (results + row * pitch).load(lanes.width))

    def store_tile(
        self, totals: Sequence[Sequence[Value]], first: Int, count: Int, channel: Int, lanes: Lanes
    ) -> None:
        """Finish a tile that is in registers, by row and vector, as far as its first `count` rows."""
        k, vectors = self.k, dict[int, Value]()
        for line, each in enumerate(totals):
            with k.if_(k.value(count) > line) if line else nullcontext():
                site = Site(k, self.output.shape, lanes, first + line, Ramp(channel), vectors=vectors)
                self.store(site, joined(each, lanes.width))

    def _flag(self, site: Site, check: Check) -> tuple[Pointer, Index]:
        """The flags, and the number of the site's sample. Lanes along the rows stay within one line."""
        flags, row = self.k.tensor(self.k.storage.flags[check]), site.row
        assert flags.dtype == I32
        rows = self.k.size(product(site.shape[:-1]) // check.samples)
        return flags, 0 if check.samples == 1 else (row.base if isinstance(row, Ramp) else row) // rows
