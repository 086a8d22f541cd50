"""What the compiler asks of a backend. Nothing above this package tests which target it is building for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.traits import Trait
from tensorgraft.ir.program import Program
from tensorgraft.partition.onnx import Part, Partition
from tensorgraft.quantize.precision import Precision, Precisions
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.variant import HostModel
from tensorgraft.shapes.dim import Values

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

Segments = Sequence[tuple[Part, Program]]
Steps = Sequence[Program | HostModel]
FASTER_WHOLE = "ONNX Runtime is faster with the whole node"


@dataclass(frozen=True, kw_only=True)
class FusionPolicy:
    """Which layers `ir.passes.fusion` may merge."""

    side_inputs: bool  # whether an epilogue may read other tensors, as a residual add does
    composites: bool  # whether nodes such as Softmax stay whole, and are not split into primitive layers


@dataclass(frozen=True)
class Backend(ABC):
    """A way to run programs on one target. `registry.backend_for` finds it by the target's name."""

    target: str
    fusion: ClassVar[FusionPolicy]
    runs_on_host: ClassVar[bool]  # whether segments run on the CPU too, so that a fallback costs no copy
    has_kernels: ClassVar[bool] = True  # if not, programs become ONNX nodes in one session with the host's

    @property
    @abstractmethod
    def scheme(self) -> Scheme:
        """The scales, zero points and 8-bit types that it can compute with."""

    @property
    def tf32(self) -> bool:
        """Whether it can run float32 GEMMs and convolutions in TF32."""
        return False

    def require(self) -> None:  # noqa: B027  # most backends need nothing that the package does not
        """Raise `DeviceError` unless this machine has what building for the target takes."""

    def declines(self, node: ir.Node) -> str | None:
        """Why it leaves to the host a node that could be lowered, or None."""
        return None

    def candidates(self) -> tuple[Precision | None, ...]:
        """What `precision="auto"` tries, from the least exact to the most. None is the model's own types."""
        return ("int8", "fp8", "fp16", None) if self.scheme.float8 else ("int8", "fp16", None)

    def supported(self, precisions: Precisions) -> Precisions:
        """The nearest precisions that it has arithmetic for."""
        return precisions

    def why_not(self, precision: Precision) -> str | None:
        """Why no layer can run in this precision, or None if one can."""
        return f"{self.target} lacks it" if precision == "fp8" and not self.scheme.float8 else None

    @abstractmethod
    def steps(self, model: ir.Model, partition: Partition, segments: Segments) -> Steps:
        """What runs, in order. The programs among the steps are still to be given to `compile`."""

    def estimate(self, programs: Sequence[Program], at: Values) -> float | None:
        """Their microseconds at these sizes, if it has a cost model that is much quicker than compiling."""
        return None

    @abstractmethod
    def compile(
        self, programs: Sequence[Program], *, gpu: "Gpu | None", points: Sequence[Values]
    ) -> list[Plan]:
        """A plan for each program, with tactics for each of these sizes. `gpu` times them."""


class HostBackend(Backend):
    """A backend for the CPU, where a precision without arithmetic of its own runs in FP32."""

    runs_on_host = True

    def declines(self, node: ir.Node) -> str | None:
        return FASTER_WHOLE if is_faster_whole(node) else None

    def candidates(self) -> tuple[Precision | None, ...]:
        return "int8", None

    def supported(self, precisions: Precisions) -> Precisions:
        in_bf16 = precisions.default == "bf16" and not precisions.wide and not self.why_not("bf16")

        def widened(precision: Precision) -> Precision:
            return precision if precision == "int8" or (precision == "bf16" and in_bf16) else "fp32"

        overrides = {node: widened(precision) for node, precision in precisions.overrides.items()}
        default = precisions.default and widened(precisions.default)
        return replace(precisions, default=default, overrides=overrides, mixed=False)

    def why_not(self, precision: Precision) -> str | None:
        if precision in ("fp16", "bf16"):
            return f"there are no {precision} kernels for this CPU"
        return super().why_not(precision)


def is_faster_whole(node: ir.Node) -> bool:
    given_weights = standard_op(node) in ("Conv", "ConvTranspose") and constant(node.inputs[1]) is None
    return given_weights or traits.has(node, Trait.RECURRENT)
