"""The backends whose result is an ONNX model."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tensorgraft.backends.base import Backend, FusionPolicy, Segments, Steps
from tensorgraft.backends.onnxruntime.graft import export, graft
from tensorgraft.graph import traits
from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.traits import Trait
from tensorgraft.ir.program import Program
from tensorgraft.partition.onnx import Partition
from tensorgraft.quantize.precision import Precision, Precisions
from tensorgraft.quantize.scheme import CPU, TENSORRT, Scheme
from tensorgraft.runtime.plan import Plan


class _OnnxBackend(Backend):
    """Its `steps` leave no program to compile."""

    runs_on_host = True

    def declines(self, node: ir.Node) -> str | None:
        given_weights = standard_op(node) in ("Conv", "ConvTranspose") and constant(node.inputs[1]) is None
        whole = given_weights or traits.has(node, Trait.RECURRENT)
        return "ONNX Runtime is faster with the whole node" if whole else None

    def compile(self, programs: Sequence[Program], **options: Any) -> list[Plan]:
        assert not programs
        return []


class CpuBackend(_OnnxBackend):
    """INT8 on ONNX Runtime's integer operators, and FP32 for everything else."""

    fusion = FusionPolicy(side_inputs=False, composites=True)

    @property
    def scheme(self) -> Scheme:
        return CPU

    def candidates(self) -> tuple[Precision | None, ...]:
        return "int8", None

    def supported(self, precisions: Precisions) -> Precisions:
        def widened(precision: Precision) -> Precision:
            return "int8" if precision == "int8" else "fp32"

        overrides = {node: widened(precision) for node, precision in precisions.overrides.items()}
        return Precisions(
            precisions.default and widened(precisions.default), overrides, outliers=precisions.outliers
        )

    def why_not(self, precision: Precision) -> str | None:
        if precision in ("fp16", "bf16"):
            return "the CPU has no 16-bit arithmetic"
        return super().why_not(precision)

    def steps(self, model: ir.Model, partition: Partition, segments: Segments) -> Steps:
        return [graft(model, segments)]


class TensorRtBackend(_OnnxBackend):
    """Q/DQ models with symmetric scales, one for each tensor, as TensorRT requires. Only `export` uses it."""

    fusion = FusionPolicy(side_inputs=True, composites=True)

    @property
    def scheme(self) -> Scheme:
        return TENSORRT

    def steps(self, model: ir.Model, partition: Partition, segments: Segments) -> Steps:
        return [export(model, segments)]


CPU_BACKEND = CpuBackend("cpu")
TENSORRT_BACKEND = TensorRtBackend("tensorrt")
