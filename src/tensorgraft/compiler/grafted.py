"""Building engines for the regions of a framework's model, and using them as one engine."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import onnx_ir as ir

from tensorgraft import sources
from tensorgraft.compiler.build import Placement, build
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.check_data import calibrated, stand_in
from tensorgraft.compiler.checked_calibration import calibrate_model, with_verdicts
from tensorgraft.compiler.hosted import Hosted, HostedBuilds, Region, collect, in_region, skeleton
from tensorgraft.compiler.prepared_model import PreparedModel, plan
from tensorgraft.compiler.refit import recipe_of, refit_hosted
from tensorgraft.compiler.request import Request
from tensorgraft.compiler.skip_padding import warn_of_no_effect, zero_padded_outputs
from tensorgraft.errors import DeviceError, InputError, ModelError
from tensorgraft.graph.clean import clean
from tensorgraft.graph.signature import signature
from tensorgraft.profile import Profile
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import host_inputs
from tensorgraft.runtime.variant import Spec
from tensorgraft.summary import Summary
from tensorgraft.transfer.future import Future, in_order
from tensorgraft.validation import require_count


@dataclass(eq=False)
class Grafted:
    """The engines of a hosted model."""

    hosted: Hosted
    engines: Sequence[Engine]  # one for each region
    summary: Summary
    standalone: Callable[[], Engine] | None  # builds one engine for all of it; None if `engines` is that
    recipe: Recipe  # of the model as one, or of its skeleton
    closed: bool = False
    origin: tuple[Request, Placement] | None = None  # how it was compiled, without the data
    made_from: set[Path] = field(default_factory=sources.current)

    @property
    def is_whole(self) -> bool:
        return self.standalone is None

    def save(
        self,
        path: str | os.PathLike[str],
        restrict: Callable[[Sequence[Spec]], tuple[Spec, ...]] = tuple,
        *,
        lean: bool = False,
    ) -> None:
        """`restrict` adds the framework's shape guards to the file's inputs."""
        self.require_open()
        with self.standalone() if self.standalone else nullcontext(self.engines[0]) as engine:
            engine.inputs = restrict(engine.inputs)
            engine.made_from = self.made_from
            engine.save(path, lean=lean)

    def note_fixed(self, reasons: Mapping[str, str]) -> None:
        """Add to the summary why the framework's trace fixes these dimensions."""
        self.summary = replace(self.summary, fixed={**reasons, **self.summary.fixed})

    def whole(self) -> Engine:
        """The engine of a model that compiled as a single region."""
        if not self.is_whole:
            raise ModelError("Part of this model runs in its framework. Save it, and load the file for this.")
        return self.engines[0]

    def close(self) -> None:
        self.closed = True
        for engine in self.engines:
            engine.close()

    def require_open(self) -> None:
        if self.closed:
            raise DeviceError("The engine is closed. Compile it again.")


def graft(hosted: Hosted, request: Request, placement: Placement) -> Grafted:
    """An engine for each region, from one pass over the data and one check of the model's own outputs."""
    _require_no_rewrites(hosted, request)
    request = replace(request, min_segment_size=1, exclude_ops=(), exclude_nodes=())  # already applied
    if _is_whole(hosted):
        model, reference = _whole(hosted, request)
        prepared = plan(model, request, placement.wanted).checked_against(reference)
        engine = in_region(0, build, prepared, placement)
        return Grafted(hosted, [engine], engine.summary(), None, recipe_of(engine))

    prepared = plan(skeleton(hosted), request, placement.wanted, collect=partial(collect, hosted))
    prepared = prepared.checked_against(hosted.reference)
    example = _example(hosted, request, prepared)
    builds = HostedBuilds(hosted, placement.wanted, example, placement.workbench, tune=not placement.target)
    recipe = prepared.decide(builds)
    # ONNX Runtime answering for a new shape would move the tensors through the host.
    regions = replace(placement, fallback=placement.fallback and not placement.build_at_runtime)
    engines = builds.each(recipe, lambda cache, own: regions.engine(own, [cache.built(own)]))
    standalone = partial(_standalone, hosted, replace(prepared, recipe=recipe, alternatives=()), placement)
    return Grafted(hosted, engines, builds.summary(recipe), standalone, recipe)


def calibrate(hosted: Hosted, request: Request) -> Calibration:
    """The statistics that `graft` would collect, with the fingerprint that it will expect."""
    _require_no_rewrites(hosted, request)
    if _is_whole(hosted):
        model, reference = _whole(hosted, request)
        return calibrate_model(model, replace(request, min_segment_size=1), reference)

    def trial(request: Request, target: str) -> tuple[PreparedModel, HostedBuilds]:
        prepared = plan(skeleton(hosted), replace(request, min_segment_size=1), target)
        prepared = prepared.checked_against(hosted.reference)
        return prepared, HostedBuilds(hosted, target, _example(hosted, request, prepared), None, tune=False)

    return with_verdicts(calibrated(hosted.inputs, request, partial(collect, hosted)), request, trial)


def _require_no_rewrites(hosted: Hosted, request: Request) -> None:
    if request.inputs is not None or request.outputs is not None or request.uint8_images:
        raise InputError(
            f"`inputs`, `outputs` and `uint8_images` rewrite an ONNX graph. Do that in {hosted.framework}."
        )
    if request.skip_padding and not _is_whole(hosted):
        warn_of_no_effect(f"part of the model runs in {hosted.framework}")


def _whole(hosted: Hosted, request: Request) -> tuple[ir.Model, Region | None]:
    """The only region, and the framework's own answers if an engine of it should give those."""
    if not request.skip_padding:
        return hosted.cut.models[0], hosted.reference
    zero_padded_outputs(model := hosted.cut.models[0].clone(), request)
    return model, None


def _example(hosted: Hosted, request: Request, prepared: PreparedModel) -> Batch:
    if prepared.shapes is None:
        raise InputError("The sizes of the model's inputs are not known. Pass `example_inputs` or `shapes`.")
    given = [] if request.example_inputs is None else [host_inputs(request.example_inputs, hosted.inputs)]
    return stand_in(hosted.inputs, prepared.shapes, given or prepared.check_data.samples)


def _standalone(hosted: Hosted, prepared: PreparedModel, placement: Placement) -> Engine:
    """The same regions and scales, checked again, with ONNX Runtime in the framework's place."""
    try:
        whole, kept = hosted.to_onnx()
    except ModelError as error:
        raise ModelError(
            f"The model cannot be saved, since a file runs without {hosted.framework}: {error}. "
            "Compile the model in each process, or compile and save its parts."
        ) from None
    model = clean(whole)
    left = {str(node.name) for node in model.graph}.intersection(kept)
    options = replace(prepared.recipe.options, exclude_nodes=tuple(sorted(left)))
    return build(replace(prepared, recipe=replace(prepared.recipe, model=model, options=options)), placement)


def _is_whole(hosted: Hosted) -> bool:
    if hosted.cut.fallbacks or len(hosted.cut.models) != 1:
        return False
    ends = (*signature(hosted.cut.models[0]), hosted.inputs, hosted.outputs)
    names = [[spec.name for spec in specs] for specs in ends]
    return names[:2] == names[2:]


@runtime_checkable
class GraftedModel(Protocol):
    """What `tensorgraft.compile` returns for a framework's model: `Engine`'s methods, on top of `Grafted`.

    An implementation supplies `grafted`, `__call__` and `run`, and registers with `Engine.register`.
    """

    grafted: Grafted

    def __call__(self, *inputs: Any, **named: Any) -> Any: ...

    def run(self, inputs: Any, *, out: Any = None) -> dict[str, Any]: ...

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return tuple(self.grafted.hosted.inputs)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return tuple(self.grafted.hosted.outputs)

    def submit(self, inputs: Any) -> Future[Any]:
        """The framework's part cannot run in the background, so the future comes back complete."""
        future: Future[Any] = Future()
        arrays = inputs if isinstance(inputs, tuple | list) else (inputs,)
        future.set_result(self.run(inputs) if isinstance(inputs, Mapping) else self(*arrays))
        return future

    def stream(self, batches: Iterable[Any], *, depth: int = 4) -> Iterator[Any]:
        require_count("depth", depth)
        return in_order(map(self.submit, batches), depth)

    def prepare(self, shapes: Mapping[str, Sequence[int]]) -> None:
        if self.grafted.is_whole:
            self.grafted.whole().prepare(shapes)
        else:
            self.run(stand_in(self.inputs, {name: tuple(shape) for name, shape in shapes.items()}))

    def refit(self, model: Any, **options: Any) -> None:
        """As `Engine.refit`. It then stands for `model`, which may be its original with new weights."""
        grafted = self.grafted
        grafted.require_open()
        if grafted.origin is None:
            raise ModelError("Only what `tensorgraft.compile` returned can be refitted.")
        builds = [item for engine in grafted.engines for item in engine.builds]
        fitted = refit_hosted(model, *grafted.origin, grafted.recipe, grafted.summary, builds, options)
        fitted.grafted.origin = grafted.origin
        vars(self).update(vars(fitted))

    def summary(self) -> Summary:
        return self.grafted.summary

    def profile(self, inputs: Any, *, seconds: float = 0.5) -> Profile:
        return self.grafted.whole().profile(inputs, seconds=seconds)

    def save(self, path: str | os.PathLike[str], *, lean: bool = False) -> None:
        """Write an ordinary engine file, which runs without the framework."""
        self.grafted.save(path, lean=lean)

    def close(self) -> None:
        self.grafted.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
