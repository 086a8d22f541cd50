"""The backends whose result is an ONNX model."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tensorgraft.backends.base import (
    FASTER_WHOLE,
    Backend,
    FusionPolicy,
    HostBackend,
    Segments,
    Steps,
    is_faster_whole,
)
from tensorgraft.backends.onnxruntime.graft import export, graft
from tensorgraft.ir.program import Program
from tensorgraft.partition.onnx import Partition
from tensorgraft.quantize.scheme import ONNXRUNTIME, TENSORRT, Scheme
from tensorgraft.runtime.plan import Plan


class _OnnxBackend(Backend):
    """Its `steps` leave no program to compile."""

    runs_on_host = True
    has_kernels = False

    def declines(self, node: ir.Node) -> str | None:
        return FASTER_WHOLE if is_faster_whole(node) else None

    def compile(self, programs: Sequence[Program], **options: Any) -> list[Plan]:
        assert not programs
        return []


class OnnxRuntimeBackend(_OnnxBackend, HostBackend):
    """INT8 on ONNX Runtime's integer operators: for exports, and for processors with no generated code."""

    fusion = FusionPolicy(side_inputs=False, composites=True)

    @property
    def scheme(self) -> Scheme:
        return ONNXRUNTIME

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


ONNXRUNTIME_BACKEND = OnnxRuntimeBackend("onnxruntime")
TENSORRT_BACKEND = TensorRtBackend("tensorrt")
