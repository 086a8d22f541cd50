"""`Indexed` layers, computed in the tensors' own types, and the checks of callers' indices."""

import operator
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from tensorgraft.backends.cpu import functions
from tensorgraft.backends.cpu.epilogue import Epilogue
from tensorgraft.backends.cpu.jobs.elementwise import Elementwise
from tensorgraft.backends.cpu.jobs.job import Job, Tiling
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.site import Site
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Index, Span, unravelled
from tensorgraft.ir import terms
from tensorgraft.ir.layer import Indexed, Layer
from tensorgraft.ir.terms import Call, Fold, Number, Position, Read, Size, Term
from tensorgraft.runtime.cpu.builder import BOOL, F32, F64, I64, Value, Variable
from tensorgraft.shapes.dim import Dim, Dims, at_most, product, usual


def _division(signed: str, unsigned: str, by_minus_one: Callable[[Value], Value]) -> Callable[..., Value]:
    """The processor traps on a divisor of 0, and on the least integer over -1."""

    def function(a: Value, b: Value) -> Value:
        f, is_signed = a.f, a.dtype.kind == "i"
        special = b.equals(0) | b.equals(-1) if is_signed else b.equals(0)
        result = f.binary(signed if is_signed else unsigned, a, f.where(special, 1, b))
        return f.where(special, f.where(b.equals(0), 0, by_minus_one(a)), result)

    return function


def _shift(left: bool) -> Callable[..., Value]:
    def function(a: Value, b: Value) -> Value:
        f, bits = a.f, 8 * a.dtype.itemsize
        fits = f.binary("icmp ult", b, bits, BOOL)
        if not left and a.dtype.kind == "i":
            return f.binary("ashr", a, f.where(fits, b, bits - 1))
        return f.where(fits, a << b if left else a >> b, 0)

    return function


def _integer_power(a: Value, b: Value) -> Value:
    """By squaring, for an exponent that is not negative."""
    a, b = a.f.alike(a, b)
    total, square = Variable(a.f.value(1, a.dtype).splat(a.lanes)), Variable(a)
    for bit in a.f.range(0, 8 * a.dtype.itemsize):
        total.value = a.f.where(
            (b >> a.f.value(bit).to(a.dtype) & 1).equals(0), total.value, total.value * square.value
        )
        square.value *= square.value
    return total.value


_ANY_TYPE: Mapping[str, Callable[..., Value]] = {
    "And": operator.and_, "Or": operator.or_, "Xor": operator.xor,
    "Less": operator.lt, "LessOrEqual": operator.le, "Equal": Value.equals,
    "Where": lambda condition, yes, no: yes.f.where(condition, yes, no),
}  # fmt: skip
_FLOAT32 = {**functions.OPERATORS, **_ANY_TYPE, "Fmod": functions.library("fmod")}
_FLOAT64 = _FLOAT32 | {name: functions.library(name.lower()) for name in ("Exp", "Log", "Tanh", "Erf")}
_INTEGER = _FLOAT32 | {
    "Div": _division("sdiv", "udiv", operator.neg), "Fmod": _division("srem", "urem", lambda a: a * 0),
    "ShiftLeft": _shift(left=True), "ShiftRight": _shift(left=False), "Pow": _integer_power,
}  # fmt: skip
_BY_TYPE = {F32: _FLOAT32, F64: _FLOAT64, BOOL: _INTEGER | {"Add": operator.or_}}


class IndexedJob(Elementwise):
    gathers = True

    def __init__(self, storage: Storage, layer: Indexed) -> None:
        super().__init__(storage, layer)
        self.layer = layer
        self.reads = 1 + usual(terms.loop_steps(layer.body)) * sum(1 for _ in terms.walk(layer.body)) // 16

    @cached_property
    def _free(self) -> Mapping[Term, frozenset[Position]]:
        return terms.free_positions(self.layer.body)

    def value(self, epilogue: Epilogue, site: Site) -> Value:
        places = dict(zip(self.layer.axes, site.coordinates, strict=True))
        return self._evaluate(self.layer.body, site, places, {}).to(self.output.dtype)

    def _evaluate(
        self, root: Term, site: Site, places: Mapping[Position, Index], known: dict[Term, Value]
    ) -> Value:
        """Every term is computed outside all the loops that it does not depend on."""
        k = site.k
        for node in terms.walk(root):
            if node in known or not self._free[node] <= places.keys():
                continue
            match node:
                case Position():
                    value = site.lanes.expanded(places[node])
                case Number():
                    value = k.value(np.asarray(node.value).item(), node.dtype)
                case Size():
                    value = k.value(k.size(node.size))
                case Read():
                    value = self._read(node, site, places, known)
                case Call(function="Cast"):
                    value = known[node.arguments[0]]
                case Call(function="Bits"):
                    value = known[node.arguments[0]].bits(node.dtype)
                case Call():
                    table = _BY_TYPE.get(node.arguments[-1].dtype, _INTEGER)
                    value = table[node.function](*map(known.__getitem__, node.arguments))
                case _:
                    assert isinstance(node, Fold)
                    value = self._fold(node, site, places, known)
            known[node] = value.to(node.dtype)
        return known[root]

    def _read(
        self, node: Read, site: Site, places: Mapping[Position, Index], known: Mapping[Term, Value]
    ) -> Value:
        k = site.k

        def clamped(index: Term, size: Dim) -> Index:
            if isinstance(index, Position) and at_most(index.size, size):
                return places[index]
            return k.intrinsic("smax", k.intrinsic("smin", known[index].to(I64), k.size(size) - 1), 0)

        if isinstance(node.source, str):
            return site.stored(node.source, list(map(clamped, node.index, k.tensors[node.source].shape)))
        index = site.ravelled(list(map(clamped, node.index, node.source.shape)), node.source.shape)
        return site.lanes.load(k.constant(node.source), index)

    def _fold(
        self, node: Fold, site: Site, places: Mapping[Position, Index], known: dict[Term, Value]
    ) -> Value:
        k, steps = site.k, site.k.size(node.step.size)
        if node.count is not None:
            steps = k.least(steps, k.reduce("smax", site.lanes.masked(known[node.count].to(I64), 0)))
        identity = terms.identity_of(node.combiner, node.dtype)
        assert isinstance(identity, Number)
        total = Variable(k.value(identity.value.item(), node.dtype).splat(site.lanes.width))
        for step in k.range(0, steps):
            value = self._evaluate(node.body, site, {**places, node.step: step}, dict(known))
            total.value = _BY_TYPE.get(node.dtype, _INTEGER)[node.combiner](total.value, value)
        return total.value


class IndexCheck(Job):
    """Fails the call if a caller's index is out of range. The tensor's last axis indexes `sizes` in turn."""

    def __init__(self, storage: Storage, layer: Layer, name: str, sizes: Dims) -> None:
        super().__init__(storage, layer)
        self.name, self.sizes, self.indices = name, sizes, storage.tensors[name]
        self.tactic = "index check"

    @property
    def tiling(self) -> Tiling:
        return Tiling(rows=product(self.indices.shape), cell_cycles=3)

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        for element in k.range(*rows):
            row, channel = unravelled(element, k.sizes((self.indices.rows, self.indices.channels)))
            index = (k.tensor(self.name) + (row * k.pitch(self.name) + channel)).load().to(I64)
            size = k.value(k.size(self.sizes[0]))
            for column, other in enumerate(self.sizes[1:], 1):
                size = k.where(k.value(channel).equals(column), k.size(other), size)
            with k.if_((index < -size) | (index >= size)):
                node, limits = (*self.layers[0].nodes, self.name)[0], " by ".join(map(str, self.sizes))
                k.report(f"Node '{node}' was given an index that is out of range for a size of {limits}.")
