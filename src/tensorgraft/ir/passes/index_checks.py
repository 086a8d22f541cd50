"""Makes an index that is out of range show in a program's outputs.

A look-up gives NaN for it, which floats pass on. Rounding to an integer would make that a plausible number.
"""

import functools
import math
from collections import defaultdict
from dataclasses import replace

from tensorgraft.ir.expression import Expression, Load, apply
from tensorgraft.ir.layer import Concat, Copy, Layer, Lookup, Pointwise, Reduce
from tensorgraft.ir.passes.rewriting import redirected
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor, unused_name

_NO_INTEGER = -(2**31)


def with_indices_checked(program: Program) -> Program:
    """With a bad index, the sample's float outputs are NaN, its integers -2**31 and its truth values false.

    Without a free batch, that holds for every sample.
    """
    outputs = [program.tensors[name] for name in program.outputs]
    rounds = any(t.encoding for t in program.tensors.values()) or any(t.dtype.kind in "ib" for t in outputs)
    if not rounds or not any(isinstance(layer, Lookup) for layer in program.layers):
        return program
    checks = _Checks(program)
    faults = checks.faults()
    for name, tensor in zip(program.outputs, outputs, strict=True):
        checks.spoil(name, [checks.beside(tensor, fault) for fault in faults])
    return replace(program, tensors=checks.tensors, layers=schedule(checks.writer, program.outputs))


class _Checks:
    def __init__(self, program: Program) -> None:
        self._program, self.tensors, self.writer = program, dict(program.tensors), dict(program.writer)

    def faults(self) -> list[str]:
        """Tensors of one number for each sample, which is not 0 if an index is out of range."""
        tests: defaultdict[tuple[int, ...], list[Expression]] = defaultdict(list)
        for layer in self._program.layers:
            for name, table in (
                zip(layer.indices, layer.tables, strict=True) if isinstance(layer, Lookup) else ()
            ):
                rows = (self.tensors[name].rows, self.tensors[name].channels)
                if self._program.batched and rows[0] == 1:
                    index = Load(name)
                else:
                    index = Load(self._reshaped(name, (1, math.prod(rows))))
                outside = apply(
                    "Max", apply("Less", index, -len(table)), apply("LessOrEqual", len(table), index)
                )
                tests[self.tensors[index.tensor].shape].append(outside)
        faults = []
        for shape, found in tests.items():
            faults.append(output := self._scratch((1, 1)))
            axes, operand = range(len(shape) - 1, len(shape)), functools.reduce(_either, found)
            self._add(Reduce(nodes=(), output=output, operand=operand, shape=shape, axes=axes, kind="sum"))
        return faults

    def beside(self, output: Tensor, fault: str) -> Load:
        """The fault in a shape that broadcasts to the output's."""
        rows = output.shape[0] if self._program.batched else 1
        if rows > 1:
            fault = self._add(Pointwise(nodes=(), output=self._scratch((1, rows)), epilogue=Load(fault)))
        return Load(self._reshaped(fault, (rows, *[1] * (len(output.shape) - 1))))

    def spoil(self, name: str, faults: list[Expression]) -> None:
        layer, dtype = self.writer[name], self.tensors[name].dtype
        if isinstance(layer, Concat):  # it has no epilogue
            joined = self._add(replace(layer, output=self._scratch(self.tensors[name].shape)))
            self.tensors[joined] = self.tensors[name]
            self.writer |= {key: redirected(each, name, joined) for key, each in self.writer.items()}
            layer = Pointwise(nodes=(), output=name, epilogue=Load(joined))
        spoiled = {"i": _NO_INTEGER, "b": 0}.get(dtype.kind, math.nan)
        fault = functools.reduce(_either, faults[1:], faults[0])
        self._add(replace(layer, epilogue=apply("Where", fault, spoiled, layer.epilogue)))

    def _reshaped(self, name: str, shape: tuple[int, ...]) -> str:
        if self.tensors[name].shape == shape:
            return name
        order = tuple(range(len(self.tensors[name].shape)))
        return self._add(Copy(nodes=(), input=name, output=self._scratch(shape), order=order))

    def _scratch(self, shape: tuple[int, ...]) -> str:
        name = unused_name(f"index check {len(self.tensors)}", self.tensors)
        self.tensors[name] = Tensor(shape, FLOAT32, None)
        return name

    def _add(self, layer: Layer) -> str:
        self.writer[layer.output] = layer
        return layer.output


def _either(first: Expression, second: Expression) -> Expression:
    return apply("Max", first, second)
