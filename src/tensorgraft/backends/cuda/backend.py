"""The backend for NVIDIA GPUs, and for Triton's interpreter."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

import onnx_ir as ir

from tensorgraft.backends.base import Backend, FusionPolicy, Segments, Steps
from tensorgraft.backends.cuda import build, targets
from tensorgraft.backends.cuda.split_k import with_split_k
from tensorgraft.ir.passes.index_checks import with_indices_checked
from tensorgraft.ir.passes.inlining import with_indexed_inlined
from tensorgraft.ir.passes.late_scaling import with_rows_scaled_late
from tensorgraft.ir.passes.picked_columns import with_columns_picked
from tensorgraft.ir.passes.score_biases import with_score_biases_summed
from tensorgraft.ir.passes.siblings import with_siblings_merged
from tensorgraft.ir.passes.upsampling import with_transpositions_first
from tensorgraft.ir.program import Program
from tensorgraft.partition.onnx import Partition, host_model
from tensorgraft.quantize.scheme import GPU, OLDER_GPU, Scheme
from tensorgraft.runtime.plan import INTERPRETER, Plan
from tensorgraft.shapes.dim import Values

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

_PASSES = (
    with_columns_picked,
    with_score_biases_summed,
    with_siblings_merged,
    with_rows_scaled_late,
    with_transpositions_first,
    with_indices_checked,
    with_indexed_inlined,
)


class CudaBackend(Backend):
    fusion = FusionPolicy(side_inputs=True, composites=False)
    runs_on_host = False

    @property
    def scheme(self) -> Scheme:
        return GPU if targets.find(self.target).float8 else OLDER_GPU

    @property
    def tf32(self) -> bool:
        return self.target != INTERPRETER

    def require(self) -> None:
        targets.require(self.target)

    def steps(self, model: ir.Model, partition: Partition, segments: Segments) -> Steps:
        programs = (reduce(lambda x, rewrite: rewrite(x), _PASSES, program) for _, program in segments)
        return [next(programs) if part.compiled else host_model(model, part) for part in partition.parts]

    def estimate(self, programs: Sequence[Program], at: Values) -> float:
        card = targets.find(self.target)
        return sum(build.estimate(with_split_k(program, [at], card), at, card) for program in programs)

    def compile(
        self, programs: Sequence[Program], *, gpu: "Gpu | None", points: Sequence[Values]
    ) -> list[Plan]:
        split = [with_split_k(program, points, targets.find(self.target)) for program in programs]
        return build.build(split, target=self.target, gpu=gpu, points=points)
