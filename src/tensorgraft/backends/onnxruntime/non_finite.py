"""The CPU's side of `backends.non_finite`: a flag for each sample that is 0, or NaN if it failed."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from tensorgraft.backends.non_finite import Check
from tensorgraft.backends.onnxruntime.layout import Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import is_real
from tensorgraft.shapes.dim import product


class Checks:
    def __init__(self, emit: Nodes, program: Program, checks: Sequence[Check]) -> None:
        self._emit, self._tensors = emit, program.tensors
        self._flags: dict[Check, list[ir.Value]] = {check: [] for check in checks}

    def tests(self, name: str) -> bool:
        return any(name in check.tested for check in self._flags)

    def test(self, name: str, real: Placed) -> None:
        """Test a tensor's values, if it is one of those to test. A sum is finite only if every term is."""
        for check, flags in self._flags.items():
            if name in check.tested:
                total = self._emit.reduce("ReduceSum", self._by_sample(real, check), 1)
                flags.append(self._emit("Sub", total, total))

    def poisoned(self, output: str, placed: Placed, loaded: str | None) -> Placed:
        """The result of the layer that writes `output`, or a tensor `loaded` by it, with NaN if due."""
        for check, flags in self._flags.items():
            due = loaded is None or (loaded in check.dependents and is_real(self._tensors[loaded]))
            if output in check.poisoned and due:
                value = self._by_sample(placed, check)
                for flag in flags:
                    value = self._emit("Sub", value, flag)
                placed = replace(placed, value=self._emit.reshape(value, placed.layout.shape(placed.shape)))
        return placed

    def _by_sample(self, placed: Placed, check: Check) -> ir.Value:
        return self._emit.reshape(placed.value, (check.samples, product(placed.shape) // check.samples))
