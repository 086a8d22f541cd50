"""A clean model with all that was decided about it: enough to build it again anywhere, without the data."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import onnx_ir as ir

from tensorgraft.backends import registry
from tensorgraft.backends.base import Backend, Segments, Steps
from tensorgraft.backends.onnxruntime.graft import graft
from tensorgraft.compiler.building import describe
from tensorgraft.compiler.building.options import Options
from tensorgraft.compiler.building.outline import Outline, outline
from tensorgraft.compiler.building.tuning import tuning_points
from tensorgraft.compiler.building.verdicts import carried_over
from tensorgraft.graph import serialise
from tensorgraft.graph.signature import signature
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.convert import quantize
from tensorgraft.quantize.interchange.fixed import FixedScales
from tensorgraft.quantize.precision import Precisions
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.variant import UNNAMED, Blob, Variant
from tensorgraft.shapes.dim import BATCH
from tensorgraft.summary import Check, Fallback, Summary

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

Scales = Calibration | FixedScales

_CALIBRATION = "calibration"
_SCALE_FILES: dict[str, type[Scales]] = {_CALIBRATION: Calibration, "scales": FixedScales}
_FORMAT_2_BACKENDS = {"cpu": "onnxruntime"}
NO_DATA = Check("unchecked", "no data was given to compare it with the float model")


@dataclass(frozen=True, eq=False)
class Recipe:
    model: ir.Model
    options: Options = field(default_factory=Options)
    scales: Scales | None = None
    precisions: Precisions = field(default_factory=lambda: Precisions(None))
    host_only: bool = False  # whether the host alone was found to be faster than the segmented model
    target: str = "cpu"  # what `check` and `notes` are for
    checked_by: str | None = None  # the backend that built for it, if that was on another machine
    check: Check = NO_DATA
    notes: tuple[str, ...] = ()

    def build(self, target: str, gpu: "Gpu | None", shapes: Shapes) -> tuple[Variant, Summary]:
        """The model for inputs of these shapes, and for all others that its guards allow."""
        cut = outline(self.model, self.options, self.backend_for(target), shapes)
        segments = self.quantize(cut)
        return self.assemble(cut, segments, gpu), self.summarise(cut, segments, target)

    def host(self) -> Variant:
        """The float model, wholly in ONNX Runtime."""
        return Variant(signature(self.model)[0], (serialise.whole(self.model),))

    def quantize(self, cut: Outline) -> Segments:
        if self._is_host_only(cut.backend):
            return []
        precisions = cut.backend.supported(self.decided_for(cut.backend)[0])
        return [
            (part, quantize(program, precisions, self.scales, cut.backend.scheme, self.options.method))
            for part, program in cut.segments
        ]

    def _is_host_only(self, backend: Backend) -> bool:
        """A race against the CPU's kernels says nothing about a GPU's."""
        return self.host_only and (backend.runs_on_host or not self.checker.runs_on_host)

    def assemble(self, cut: Outline, segments: Segments, gpu: "Gpu | None") -> Variant:
        served = self._served(cut, segments)
        if self._is_float_model(cut, segments):
            return replace(served, steps=self.host().steps)
        steps = self._steps(cut, segments)
        plans: Iterator[Plan] = iter(())
        if programs := [step for step in steps if isinstance(step, Program)]:
            plans = iter(
                cut.backend.compile(programs, gpu=gpu, points=tuning_points(cut.inputs, self.options))
            )
        ready = tuple(next(plans) if isinstance(step, Program) else step for step in steps)
        ranges = dict(served.ranges)
        # An empty batch launches nothing, which is right only if every result has the batch.
        if ranges.get(BATCH, (0,))[0] == 1 and all(s.separate_samples for s in ready if isinstance(s, Plan)):
            ranges[BATCH] = 0, ranges[BATCH][1]
        return replace(served, steps=ready, ranges=ranges)

    def estimate(self, cut: Outline, segments: Segments) -> float | None:
        """Microseconds at the usual sizes, if the backend runs the whole model and has a cost model."""
        if not segments or cut.partition.fallbacks:
            return None
        programs = [step for step in self._steps(cut, segments) if isinstance(step, Program)]
        return cut.backend.estimate(programs, {**cut.inputs.scope.usual, BATCH: self.options.batches[1]})

    def _is_float_model(self, cut: Outline, segments: Segments) -> bool:
        """Whether the model as it came does the same as this build would, and for more shapes."""
        unchanged = not segments or not (cut.backend.has_kernels or reduced(cut, segments))
        symbols = cut.inputs.scope.symbols
        return unchanged and any(symbol.name != BATCH or symbol.low == symbol.high for symbol in symbols)

    def _served(self, cut: Outline, segments: Segments) -> Variant:
        if not self._is_float_model(cut, segments):
            return cut.inputs.served()
        shapes = {
            n: tuple(d if isinstance(d, int) else UNNAMED for d in s) for n, s in cut.inputs.shapes.items()
        }
        return Variant(tuple(replace(spec, shape=shapes.get(spec.name)) for spec in cut.inputs.specs), ())

    def _steps(self, cut: Outline, segments: Segments) -> Steps:
        """What runs, in order, before the programs become plans."""
        if not segments:
            return [graft(cut.unpadded, segments)]
        ready = [(part, self.with_tf32(program, cut.backend)) for part, program in segments]
        return cut.backend.steps(cut.model, cut.partition, ready)

    def summarise(self, cut: Outline, segments: Segments, target: str) -> Summary:
        described = tuple(describe.segment(part, self.with_tf32(p, cut.backend)) for part, p in segments)
        compiled = {node for part, _ in segments for node in part.nodes}
        host_nodes = [
            node for node in (cut.model if segments else cut.unpadded).graph if node not in compiled
        ]
        copies = segments and not cut.backend.runs_on_host
        fallbacks = describe.with_copies(cut.partition) if copies else cut.partition.fallbacks
        if self._is_host_only(cut.backend):
            own = {fallback.node: fallback for fallback in fallbacks}
            faster = partial(Fallback, reason="the host alone is faster")
            fallbacks = tuple(own.get(str(n.name)) or faster(str(n.name), n.op_type) for n in host_nodes)
        host = describe.host_macs(host_nodes)
        shares = describe.mac_fraction(described, host)

        used = [*shares, *(layer.precision for segment in described for layer in segment.layers)]
        precisions, check = self.decided_for(cut.backend)
        precision, notes = precisions.default, self.notes if cut.backend == self.checker else ()
        if precision is not None and precision not in used:
            why = cut.backend.why_not(precision)
            notes += (f"No layer runs in {precision}: {why}." if why else f"No layer runs in {precision}.",)
        unguarded = self._is_float_model(cut, segments)
        return Summary(
            device=target,
            precision=precision if precision in used else next(iter(used), "fp32"),
            **describe.free_sizes(cut.inputs, unguarded=unguarded),
            segments=described,
            fallbacks=fallbacks,
            mac_fraction=shares,
            check=check,
            notes=notes,
            compiled_fraction=describe.compiled_fraction(described, host, fallbacks),
        )

    def to_files(self) -> Mapping[str, Blob]:
        decisions = {
            "options": asdict(self.options),
            "default": self.precisions.default,
            "overrides": dict(self.precisions.overrides),
            "mixed": self.precisions.mixed,
            "outliers": self.precisions.outliers,
            "wide": self.precisions.wide,
            "host_only": self.host_only,
            "target": self.target,
            "checked_by": self.checker.target,
            "check": asdict(self.check),
            "notes": self.notes,
        }
        model = serialise.whole(self.model)
        files = {"recipe.json": json.dumps(decisions).encode(), "model.onnx": model.onnx, **model.weights}
        if self.scales is not None:
            name = next(name for name, kind in _SCALE_FILES.items() if isinstance(self.scales, kind))
            files[name] = self.scales.to_bytes()
        return files

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        decisions = json.loads(files["recipe.json"])
        scales = (kind.from_bytes(files[name]) for name, kind in _SCALE_FILES.items() if name in files)
        return cls(
            model=serialise.from_bytes(files["model.onnx"], files),
            options=Options.from_json(decisions["options"]),
            scales=next(scales, None),
            precisions=Precisions(
                decisions["default"],
                decisions["overrides"],
                decisions["mixed"],
                decisions.get("outliers", False),
                decisions.get("wide", False),
            ),
            host_only=decisions["host_only"],
            target=decisions["target"],
            checked_by=decisions.get("checked_by") or _FORMAT_2_BACKENDS.get(decisions["target"]),
            check=Check.from_json(decisions["check"]),
            notes=tuple(decisions["notes"]),
        )

    def with_tf32(self, program: Program, backend: Backend) -> Program:
        precisions, _ = self.decided_for(backend)
        own_types = precisions.default is None and "fp32" not in precisions.overrides.values()
        return replace(program, tf32=own_types and backend.tf32 and not precisions.wide)

    @property
    def checker(self) -> Backend:
        """The backend that `precisions` were chosen for."""
        return registry.named(self.checked_by) if self.checked_by else registry.backend_for(self.target)

    def backend_for(self, target: str) -> Backend:
        """In 8 bits it keeps to the backend that was checked, if it can: another's scales would need data."""
        return registry.backend_for(target, self.checker if self.precisions.bits == 8 else None)

    def decided_for(self, backend: Backend) -> tuple[Precisions, Check]:
        """The precisions to build in, and what is known of that build's accuracy."""
        return carried_over(self.precisions, self.check, self.scales, self.checker, backend)


def with_coarse_calibration(files: Mapping[str, Blob]) -> dict[str, Blob]:
    """A recipe's files, with statistics that are only as exact as a rebuild needs."""
    kept = dict(files)
    if _CALIBRATION in kept:
        kept[_CALIBRATION] = Calibration.from_bytes(bytes(kept[_CALIBRATION])).coarse().to_bytes()
    return kept


def reduced(cut: Outline, segments: Segments) -> bool:
    """Whether any tensor has a type that could hold less than the model's own."""

    def held(tensor: Tensor) -> tuple[object, object]:
        return tensor.origin and tensor.origin.value, tensor.dtype

    own = {held(t) for _, program in cut.segments for t in program.tensors.values()}
    tensors = (tensor for _, program in segments for tensor in program.tensors.values())
    return any(t.dtype != FLOAT32 and held(t) not in own for t in tensors)
