"""Makes an index that is out of range show in a program's outputs.

A look-up gives NaN for it, which floats pass on. Rounding to an integer would make that a plausible number,
and a scatter would leave no trace of it.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorgraft.ir import terms
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.batch import separate_samples
from tensorgraft.ir.expression import Expression, Load, apply, count, loads
from tensorgraft.ir.layer import (
    Concat,
    Copy,
    ExtraOutput,
    Indexed,
    Layer,
    Lookup,
    Opaque,
    Pointwise,
    Reduce,
    Resample,
)
from tensorgraft.ir.passes.rewriting import redirected
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor, unused_name
from tensorgraft.shapes.dim import Dims, is_free, product, quotient

_NO_INTEGER = -(2**31)


def with_indices_checked(program: Program) -> Program:
    """A bad index makes the sample's float outputs NaN, its integers -2**31 and its truth values false.

    Integers that cannot hold that take their least value.
    Unless the program keeps the samples of a free batch apart, that holds for every sample.
    """
    outputs = [program.tensors[name] for name in program.outputs]
    rounds = any(t.encoding for t in program.tensors.values()) or any(t.dtype.kind in "iub" for t in outputs)
    if not any(unchecked(x) for x in program.layers if rounds or isinstance(x, Indexed)):
        return program
    checks = _Checks(program)
    faults = checks.faults()
    for name, tensor in zip(program.outputs, outputs, strict=True):
        if beside := [load for fault in faults if (load := checks.beside(tensor, fault))]:
            checks.spoil(name, [*beside])
    return replace(program, tensors=checks.tensors, layers=schedule(checks.writer, program.outputs))


def unchecked(layer: Layer) -> Sequence[tuple[str, Dims]]:
    """Tensors of indices that may be out of range, each with the sizes that its last axis indexes in turn."""
    if isinstance(layer, Lookup) and not layer.in_range:
        return [(name, (len(table),)) for name, table in zip(layer.indices, layer.tables, strict=True)]
    return layer.unchecked if isinstance(layer, Indexed) else ()


class _Checks:
    def __init__(self, program: Program) -> None:
        self._program, self.tensors, self.writer = program, dict(program.tensors), dict(program.writer)
        self._batch = separate_samples(program) or 1

    def faults(self) -> list[str]:
        """Tensors of one number for each sample, which is not 0 if an index is out of range."""
        tests: defaultdict[Dims, list[Expression]] = defaultdict(list)
        for layer in self._program.layers:
            for name, sizes in unchecked(layer):
                for column, size in enumerate(sizes):
                    index = self._by_sample(name if len(sizes) == 1 else self._column(name, column))
                    low, high = apply("Less", index, count(-size)), apply("LessOrEqual", count(size), index)
                    tests[self.tensors[index.tensor].shape].append(_either(low, high))
        faults = []
        for shape, found in tests.items():
            faults.append(output := self._scratch((shape[0], 1)))
            axes, operand = range(len(shape) - 1, len(shape)), functools.reduce(_either, found)
            self._add(Reduce(nodes=(), output=output, operand=operand, shape=shape, axes=axes, kind="sum"))
        return faults

    def beside(self, output: Tensor, fault: str) -> Load | None:
        """The fault in a shape that broadcasts to the output's, unless that is the same for all samples."""
        samples = self.tensors[fault].shape[0]
        if (rows := quotient(output.shape[0], samples) if is_free(samples) else 1) is None:
            return None
        if rows != 1:
            fault = self._add(
                Pointwise(nodes=(), output=self._scratch((samples, rows)), epilogue=Load(fault))
            )
        return Load(self._reshaped(fault, (samples * rows, *[1] * (len(output.shape) - 1))))

    def spoil(self, name: str, faults: list[Expression]) -> None:
        layer, dtype = self.writer[name], self.tensors[name].dtype
        least = max(_NO_INTEGER, np.iinfo(dtype).min) if dtype.kind in "iu" else 0
        spoiled = least if dtype.kind in "iub" else math.nan
        if isinstance(layer, Indexed):
            flags = [self._flag(tensor, layer) for fault in faults for tensor in loads(fault)]
            body = terms.where(functools.reduce(terms.Term.__add__, flags), spoiled, layer.body)
            self._add(replace(layer, body=body))
            return
        if isinstance(layer, Concat | Opaque | ExtraOutput):  # it has no epilogue
            joined = self._add(replace(layer, output=self._scratch(self.tensors[name].shape)))
            self.tensors[joined] = self.tensors[name]
            self.writer |= {key: redirected(each, name, joined) for key, each in self.writer.items()}
            layer = Pointwise(nodes=(), output=name, epilogue=Load(joined))
        fault = functools.reduce(_either, faults[1:], faults[0])
        self._add(replace(layer, epilogue=apply("Where", fault, spoiled, layer.epilogue)))

    def _flag(self, name: str, layer: Indexed) -> terms.Term:
        return terms.Read(FLOAT32, name, layer.axes)  # indices are clamped, so it broadcasts

    def _by_sample(self, name: str) -> Load:
        shape = self.tensors[name].shape
        samples = 1 if quotient(shape[0], self._batch) is None else self._batch
        if is_free(samples) and self.tensors[name].rows == samples:
            return Load(name)
        return Load(self._reshaped(name, (samples, product(shape) // samples)))

    def _column(self, name: str, column: int) -> str:
        leading = self.tensors[name].shape[:-1]
        axes = *[None] * len(leading), Taps(np.array([[column]], np.int32))
        return self._add(Resample(nodes=(), input=name, output=self._scratch((*leading, 1)), axes=axes))

    def _reshaped(self, name: str, shape: Dims) -> str:
        if self.tensors[name].shape == shape:
            return name
        order = tuple(range(len(self.tensors[name].shape)))
        return self._add(Copy(nodes=(), input=name, output=self._scratch(shape), order=order))

    def _scratch(self, shape: Dims) -> str:
        name = unused_name(f"index check {len(self.tensors)}", self.tensors)
        self.tensors[name] = Tensor(shape, FLOAT32, None)
        return name

    def _add(self, layer: Layer) -> str:
        self.writer[layer.output] = layer
        return layer.output


def _either(first: Expression, second: Expression) -> Expression:
    return apply("Max", first, second)
