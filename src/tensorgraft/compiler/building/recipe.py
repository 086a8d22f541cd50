"""A clean model with all that was decided about it: enough to build it again anywhere, without the data."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import onnx_ir as ir

from tensorgraft.backends.base import Segments, Steps
from tensorgraft.backends.onnxruntime.graft import graft
from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.building import describe
from tensorgraft.compiler.building.lengths import Reach
from tensorgraft.compiler.building.options import Options
from tensorgraft.compiler.building.outline import Outline, outline
from tensorgraft.compiler.building.verdicts import carried_over
from tensorgraft.errors import CalibrationError, InputError
from tensorgraft.graph import serialise
from tensorgraft.graph.lengths import NotUniform
from tensorgraft.graph.signature import signature
from tensorgraft.ir.family import Family
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.convert import quantize
from tensorgraft.quantize.interchange.fixed import FixedScales
from tensorgraft.quantize.precision import Precisions
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.runtime.plan import Kernel, Plan
from tensorgraft.runtime.variant import Blob, Variant
from tensorgraft.summary import Check, Fallback, Summary

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

Scales = Calibration | FixedScales

_SCALE_FILES: dict[str, type[Scales]] = {"calibration": Calibration, "scales": FixedScales}
NO_DATA = Check("unchecked", "no data was given to compare it with the float model")


@dataclass(frozen=True, eq=False)
class Recipe:
    model: ir.Model
    options: Options = field(default_factory=Options)
    scales: Scales | None = None
    precisions: Precisions = field(default_factory=lambda: Precisions(None))
    host_only: bool = False  # whether the host alone was found to be faster than the segmented model
    target: str = "cpu"  # what `check`, `notes` and `stock` are for
    check: Check = NO_DATA
    notes: tuple[str, ...] = ()
    stock: Mapping[str, Kernel] | None = None  # kernels for any size, so that a new shape compiles nothing
    # Why no variant serves many lengths, for each target where finding that out took builds.
    _rigid: dict[str, str] = field(default_factory=dict, init=False)

    def build(self, target: str, gpu: "Gpu | None", shapes: Shapes) -> tuple[Variant, Summary]:
        """The model for inputs of these shapes, and any other batch size and length that it leaves free."""
        cut = outline(self.model, self.options, backend_for(target), shapes)
        segments = self.quantize(cut)
        if self.stock and target == self.target:
            variant = self.assemble(cut, segments, target, gpu, self.stock)
            return variant, self.summarise(cut, segments, target)
        return self.finish(
            cut, segments, shapes, target, gpu, partial(self.assemble, cut, segments, target, gpu)
        )

    def finish(
        self,
        cut: Outline,
        segments: Segments,
        shapes: Shapes,
        target: str,
        gpu: "Gpu | None",
        fixed: Callable[[], Variant],
    ) -> tuple[Variant, Summary]:
        """A variant for other lengths too if there can be one, and otherwise the `fixed` one."""
        summary = self.summarise(cut, segments, target)
        reach = Reach.of(self.model, shapes, self.options.ranges)
        if reach is None:
            return fixed(), summary
        if not segments or (cut.backend.runs_on_host and not reduced(cut, segments)):
            return Variant(reach.inputs, self.host().steps, (1, sys.maxsize)), summary
        try:
            variant = self._for_lengths(reach, cut, segments, target, gpu)
            assert variant.lengths
            note = "One build serves every length from {} to {}.".format(*variant.lengths)
        except NotUniform as error:
            variant, note = fixed(), f"Each length takes a build of its own: {error}."
        return variant, replace(summary, notes=(*summary.notes, note))

    def _for_lengths(
        self, reach: Reach, cut: Outline, segments: Segments, target: str, gpu: "Gpu | None"
    ) -> Variant:
        def steps_at(length: int) -> Steps:
            if length == reach.given:
                return self._steps(cut, segments, target)
            other = outline(self.model, self.options, cut.backend, reach.shapes(length))
            return self._steps(other, self.quantize(other), target)

        if target in self._rigid:
            raise NotUniform(self._rigid[target])
        reach = reach.uniform(self.model)
        try:
            reach, steps = reach.steps(steps_at)
            plans: Iterator[Plan] = iter(())
            if families := [step for step in steps if isinstance(step, Family)]:
                build = partial(cut.backend.compile_for_lengths, gpu=gpu, batches=self.options.batches)
                plans = iter(build(families, reach.lengths, reach.usual))
        except (NotUniform, InputError, CalibrationError) as error:  # it may not take the longest, for one
            self._rigid[target] = str(error).rstrip(".")
            raise NotUniform(self._rigid[target]) from error
        if reach.given not in reach.lengths:
            raise NotUniform("at this one, a tensor is empty")
        ready = tuple(next(plans) if isinstance(step, Family) else step for step in steps)
        return Variant(reach.inputs, ready, (reach.lengths[0], reach.lengths[-1]))

    def host(self) -> Variant:
        """The float model, wholly in ONNX Runtime."""
        return Variant(signature(self.model)[0], (serialise.whole(self.model),))

    def quantize(self, cut: Outline) -> Segments:
        if self.host_only:
            return []
        precisions = cut.backend.supported(self.decided_for(cut.backend.target)[0])
        return [
            (part, quantize(program, precisions, self.scales, cut.backend.scheme, self.options.method))
            for part, program in cut.segments
        ]

    def assemble(
        self,
        cut: Outline,
        segments: Segments,
        target: str,
        gpu: "Gpu | None",
        stock: Mapping[str, Kernel] | None = None,
    ) -> Variant:
        steps = self._steps(cut, segments, target)
        plans: Iterator[Plan] = iter(())
        if programs := [step for step in steps if isinstance(step, Program)]:
            plans = iter(cut.backend.compile(programs, gpu=gpu, batches=self.options.batches, stock=stock))
        return Variant(
            cut.inputs, tuple(next(plans) if isinstance(step, Program) else step for step in steps)
        )

    def _steps(self, cut: Outline, segments: Segments, target: str) -> Steps:
        """What runs, in order, before the programs become plans."""
        if not segments:
            return [graft(cut.model, segments)]
        ready = [(part, self.with_tf32(program, target)) for part, program in segments]
        return cut.backend.steps(cut.model, cut.partition, ready)

    def summarise(self, cut: Outline, segments: Segments, target: str) -> Summary:
        described = tuple(describe.segment(part, self.with_tf32(p, target)) for part, p in segments)
        compiled = {node for part, _ in segments for node in part.nodes}
        host_nodes = [node for node in cut.model.graph if node not in compiled]
        fallbacks = cut.partition.fallbacks
        if self.host_only:
            own = {fallback.node: fallback for fallback in fallbacks}
            faster = partial(Fallback, reason="the host alone is faster")
            fallbacks = tuple(own.get(str(n.name)) or faster(str(n.name), n.op_type) for n in host_nodes)
        host = describe.host_macs(host_nodes)
        shares = describe.mac_fraction(described, host)

        used = [*shares, *(layer.precision for segment in described for layer in segment.layers)]
        precisions, check = self.decided_for(target)
        precision, notes = precisions.default, self.notes if target == self.target else ()
        if precision is not None and precision not in used:
            why = cut.backend.why_not(precision)
            notes += (f"No layer runs in {precision}: {why}." if why else f"No layer runs in {precision}.",)
        return Summary(
            device=target,
            precision=precision if precision in used else next(iter(used), "fp32"),
            shapes={spec.name: spec.shape for spec in cut.inputs if spec.shape is not None},
            segments=described,
            fallbacks=fallbacks,
            mac_fraction=shares,
            check=check,
            notes=notes,
            compiled_fraction=describe.compiled_fraction(described, host, fallbacks),
        )

    def to_files(self) -> Mapping[str, Blob]:
        stock = self.stock or {}
        decisions = {
            "options": asdict(self.options),
            "default": self.precisions.default,
            "overrides": dict(self.precisions.overrides),
            "mixed": self.precisions.mixed,
            "outliers": self.precisions.outliers,
            "host_only": self.host_only,
            "target": self.target,
            "check": asdict(self.check),
            "notes": self.notes,
            "stock": {key: [k.entry, k.threads, k.shared_bytes] for key, k in stock.items()},
        }
        model = serialise.whole(self.model)
        files = {"recipe.json": json.dumps(decisions).encode(), "model.onnx": model.onnx, **model.weights}
        files |= {f"kernels/{key}": kernel.code for key, kernel in stock.items()}
        for name, kind in _SCALE_FILES.items():
            if isinstance(self.scales, kind):
                files[name] = self.scales.to_bytes()
        return files

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        decisions = json.loads(files["recipe.json"])
        scales = (kind.from_bytes(files[name]) for name, kind in _SCALE_FILES.items() if name in files)
        stock = {
            key: Kernel(entry, files[f"kernels/{key}"], *sizes)
            for key, (entry, *sizes) in decisions["stock"].items()
        }
        return cls(
            model=serialise.from_bytes(files["model.onnx"], files),
            options=Options.from_json(decisions["options"]),
            scales=next(scales, None),
            precisions=Precisions(
                decisions["default"],
                decisions["overrides"],
                decisions["mixed"],
                decisions.get("outliers", False),
            ),
            host_only=decisions["host_only"],
            target=decisions["target"],
            check=Check.from_json(decisions["check"]),
            notes=tuple(decisions["notes"]),
            stock=stock or None,
        )

    def with_tf32(self, program: Program, target: str) -> Program:
        precisions, _ = self.decided_for(target)
        own_types = precisions.default is None and "fp32" not in precisions.overrides.values()
        return replace(program, tf32=own_types and backend_for(target).tf32)

    def decided_for(self, target: str) -> tuple[Precisions, Check]:
        """The precisions to build in for a target, and what is known of that build's accuracy."""
        return carried_over(
            self.precisions, self.check, self.scales, backend_for(self.target), backend_for(target)
        )


def reduced(cut: Outline, segments: Segments) -> bool:
    """Whether any tensor has a type that could hold less than the model's own."""

    def held(tensor: Tensor) -> tuple[object, object]:
        return tensor.origin and tensor.origin.value, tensor.dtype

    own = {held(t) for _, program in cut.segments for t in program.tensors.values()}
    tensors = (tensor for _, program in segments for tensor in program.tensors.values())
    return any(t.dtype != FLOAT32 and held(t) not in own for t in tensors)
