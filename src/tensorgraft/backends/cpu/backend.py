"""The backend for processors with one of the instruction sets in `runtime.cpu.isa`."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tensorgraft.backends.base import FASTER_WHOLE, FusionPolicy, HostBackend, Segments, Steps
from tensorgraft.backends.cpu.build import build
from tensorgraft.graph.custom_nodes import operator_of
from tensorgraft.graph.nodes import standard_op
from tensorgraft.ir.passes.inlining import with_indexed_inlined
from tensorgraft.ir.program import Program
from tensorgraft.partition.onnx import Partition, host_model
from tensorgraft.quantize.precision import Precision
from tensorgraft.quantize.scheme import CPU, Scheme
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.plan import Plan
from tensorgraft.shapes.dim import BATCH

# Their general kernels trade work for parallelism, which pays only on a GPU.
_SEQUENTIAL = frozenset({
    "ScatterElements", "ScatterND", "MaxUnpool", "Col2Im", "DFT", "STFT", "Det", "TopK",
    "RoiAlign", "DeformConv", "ConvInteger", "QLinearConv", "MatMulInteger", "QLinearMatMul",
})  # fmt: skip


class CpuBackend(HostBackend):
    fusion = FusionPolicy(side_inputs=True, composites=False)

    @property
    def scheme(self) -> Scheme:
        return CPU

    def declines(self, node: ir.Node) -> str | None:
        if operator_of(node):
            return "a custom operator runs as its reference on the CPU"
        return FASTER_WHOLE if standard_op(node) in _SEQUENTIAL else super().declines(node)

    def why_not(self, precision: Precision) -> str | None:
        chosen = isa.chosen()
        return None if precision == "bf16" and chosen and chosen.dot_bf16 else super().why_not(precision)

    def steps(self, model: ir.Model, partition: Partition, segments: Segments) -> Steps:
        programs = (with_indexed_inlined(program) for _, program in segments)
        return [next(programs) if part.compiled else host_model(model, part) for part in partition.parts]

    def compile(self, programs: Sequence[Program], **options: Any) -> list[Plan]:
        chosen = isa.chosen()
        assert chosen, "the registry offers this backend only where it can run"
        return [build(program, chosen, {BATCH: 1}) for program in programs]


CPU_BACKEND = CpuBackend("cpu")
