"""The steps that `compile`, `calibrate` and `export` share: read the model, read the data, decide."""

import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from tensorgraft.backends.cuda.targets import FIRST_WITH_FP8
from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.build_cache import TrialBuilds
from tensorgraft.compiler.building.options import Options
from tensorgraft.compiler.building.recipe import Recipe, Scales
from tensorgraft.compiler.building.verdicts import recorded
from tensorgraft.compiler.check_data import CheckData, Collector, gather, with_stand_ins
from tensorgraft.compiler.checking.accuracy import AccuracyCheck
from tensorgraft.compiler.checking.scorer import Tolerance
from tensorgraft.compiler.choice import fastest
from tensorgraft.compiler.frameworks import is_pytorch
from tensorgraft.compiler.pixels import take_pixels
from tensorgraft.compiler.request import Refit, Request, as_names
from tensorgraft.compiler.shapes import (
    batches_to_tune,
    declared_ranges,
    fixes_batch,
    guessed_shapes,
    usual_shapes,
)
from tensorgraft.compiler.shortfall import shortfall
from tensorgraft.compiler.skip_padding import zero_padded_outputs
from tensorgraft.errors import CalibrationError, DeviceError, ModelError
from tensorgraft.frontends.read import read
from tensorgraft.frontends.tensorflow.source import SavedModel
from tensorgraft.graph.clean import clean
from tensorgraft.graph.matching import adopt_names
from tensorgraft.graph.names import select
from tensorgraft.graph.signature import signature
from tensorgraft.partition.onnx import exclusions
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.interchange import qdq
from tensorgraft.quantize.precision import Precision, Precisions
from tensorgraft.runtime.inputs import Shapes, host_inputs, shapes_of
from tensorgraft.summary import Check

Model = str | os.PathLike[str] | onnx.ModelProto | ir.Model | SavedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PreparedModel:
    recipe: Recipe  # with the first choice of precision, not yet checked
    alternatives: tuple[Precision | None, ...]  # what "auto" may choose from, the likeliest to be quick first
    shapes: Shapes | None  # None if they are not known before the first call
    check_data: CheckData
    tolerance: Tolerance
    repair: bool = True

    def checked_against(self, reference: Callable[[Batch], Batch] | None) -> "PreparedModel":
        """With a framework's own answers as the expected ones, so that the check covers the export too."""
        return replace(self, check_data=replace(self.check_data, reference=reference))

    def decide(self, builds: TrialBuilds) -> Recipe:
        """The recipe to build: the one asked for or the fastest, repaired if it failed the check."""
        accuracy_check = AccuracyCheck(self.recipe, builds, self.check_data, self.tolerance)
        if self.alternatives:
            return fastest(accuracy_check, self.alternatives)
        recipe = accuracy_check.approve(self.recipe, repair=self.repair)
        raised = tuple(dict.fromkeys(self.recipe.check.raised + recipe.check.raised))
        recipe = replace(recipe, check=replace(recipe.check, raised=raised))
        if why := shortfall(recipe, builds.summary(recipe)):
            warnings.warn(why, stacklevel=3)
            return replace(recipe, notes=(*recipe.notes, why))
        return recipe


def open_model(model: Model, request: Request) -> tuple[ir.Model, Scales | None]:
    """The clean float model, and the scales that it came with, if it was quantized by another tool."""
    if is_pytorch(model):
        raise ModelError(
            "This step does not take a PyTorch model. Build an engine from it and export that, or calibrate "
            "on traffic with torch.compile's option live_calibration."
        )
    inputs, outputs = request.ends
    graph = clean(read(model, outputs, inputs), inputs, outputs)
    scales = qdq.strip(graph) if request.may_use_scales else None
    if request.uint8_images:
        names = None if request.uint8_images is True else as_names(request.uint8_images)
        take_pixels(graph, names, request.preprocessing or Preprocessing())
    if request.skip_padding:
        zero_padded_outputs(graph, request)
    return graph, scales


def prepare(model: Model, request: Request, target: str) -> PreparedModel:
    log.info("Reading the model")
    graph, own_scales = open_model(model, request)
    log.debug("The clean model has %d nodes", len(graph.graph))
    return plan(graph, request, target, own_scales)


def plan(
    graph: ir.Model,
    request: Request,
    target: str,
    own_scales: Scales | None = None,
    collect: Collector | None = None,
) -> PreparedModel:
    """Prepare a clean model. `collect` calibrates one that ONNX Runtime cannot run alone."""
    if isinstance(request, Refit):
        return _plan_refit(graph, request, own_scales, collect)
    inputs = signature(graph)[0]

    # Whatever can be wrong with an argument comes out before the data is read.
    if "fp8" in request.precisions and not backend_for(target).scheme.float8:
        raise DeviceError(
            f"fp8 needs a GPU of sm_{FIRST_WITH_FP8} or newer, and this build is for {target}. "
            "Use precision='int8', or build for such a GPU with `target`."
        )
    example = None if request.example_inputs is None else host_inputs(request.example_inputs, inputs)
    declared = declared_ranges(request.shapes, inputs)
    excluded = as_names(request.exclude_ops), as_names(request.exclude_nodes)
    exclusions(graph, *excluded)
    pins = {
        str(node.name): precision
        for name, precision in request.layer_precisions.items()
        for node in select(graph, [name])
    }

    check_data = gather(graph, request, own_scales, collect)
    shapes = usual_shapes(inputs, declared, shapes_of(example) if example else None, check_data.shapes)
    ranges = {name: (each.smallest, each.largest) for name, each in declared.items()}
    verdict = None
    if request.check is True and not check_data.samples:
        if not (request.may_use_scales and check_data.scales):
            if sizes := shapes or guessed_shapes(inputs):
                check_data = with_stand_ins(check_data, inputs, example, sizes, request)
        elif check_data.scales is own_scales:
            check_data = replace(check_data, source="the scales are the model's own, and no data was given")
        else:
            verdict = _recorded_verdict(check_data, request, target)

    alternatives = (
        _alternatives(request, check_data, own_scales, target) if request.precision == "auto" else ()
    )
    batches = batches_to_tune(inputs, declared, shapes)
    # What is checked in fp32 must not turn into bf16 on the next CPU.
    wide = request.precision == "bf16" and bool(backend_for(target).why_not("bf16"))
    recipe = Recipe(
        graph,
        Options(
            request.min_segment_size,
            *excluded,
            request.method,
            batches,
            ranges,
            fixes_batch(inputs, declared, shapes),
            skip_padding=request.skip_padding,
        ),
        check_data.scales,
        Precisions(alternatives[0] if request.precision == "auto" else request.precision, pins, wide=wide),
        target=target,
        check=Check("unchecked", check_data.source),
    )
    if verdict:
        recipe, alternatives = replace(recipe, precisions=verdict[0], check=verdict[1]), ()
    return PreparedModel(recipe, alternatives, shapes, check_data, request.standard)


def _plan_refit(
    graph: ir.Model, request: Refit, own_scales: Scales | None, collect: Collector | None
) -> PreparedModel:
    """All decisions stay. So do the scales, unless the model or the request brings new ones."""
    previous, scales = request.previous, own_scales
    adopt_names(graph.clone() if own_scales else graph, previous.model)  # its own scales go by its own names
    if scales is None and request.calibration is None:
        scales = previous.scales
        if isinstance(scales, Calibration):
            scales = replace(scales, verdicts={})  # they were for the old weights
    check_data = gather(graph, request, scales, collect)
    if request.check is True and not check_data.samples and own_scales is None:
        if previous.precisions.bits == 8:
            raise CalibrationError(
                "New weights in 8 bits need real data to be checked on. Give some samples as `check`, or "
                "pass check=False to refit unchecked."
            )
        if request.built:
            check_data = with_stand_ins(check_data, signature(graph)[0], None, request.built, request)
    check = Check("unchecked", check_data.source, raised=previous.check.raised)
    recipe = replace(previous, model=graph, scales=check_data.scales, checked_by=None, check=check, notes=())
    return PreparedModel(recipe, (), request.built, check_data, request.standard, request.repair)


def _recorded_verdict(check_data: CheckData, request: Request, target: str) -> tuple[Precisions, Check]:
    """For an 8-bit build from saved scales, with no data to check it on."""
    found = recorded(check_data.scales, backend_for(target))
    if found and request.is_default_int8:
        return found
    cause = (
        "The calibration was checked only for int8 with the default method, metric and precisions"
        if found
        else "The saved scales come with no accuracy check for this device"
    )
    raise CalibrationError(
        f"{cause}, and there is no data to check this build on. Give some real samples as `check` "
        "(--check-data), or calibrate on the data itself. check=False (--no-check) builds it unchecked."
    )


def _alternatives(
    request: Request, check_data: CheckData, own_scales: Scales | None, target: str
) -> tuple[Precision | None, ...]:
    if request.calibration is None:
        return ("int8",) if own_scales else (None,)
    return backend_for(target).candidates() if check_data.samples else ("int8", None)
