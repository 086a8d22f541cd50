"""Checks the default int8 builds while the data is at hand, and records their verdicts in the calibration."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import onnx_ir as ir

from tensorgraft.backends.registry import one_of_each_scheme
from tensorgraft.compiler.build_cache import BuildCache, TrialBuilds
from tensorgraft.compiler.check_data import calibrated, collector_for
from tensorgraft.compiler.checking.accuracy import AccuracyCheck
from tensorgraft.compiler.prepared_model import PreparedModel, plan
from tensorgraft.compiler.request import Request
from tensorgraft.errors import AccuracyError, InputError
from tensorgraft.graph.signature import signature
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.verdict import Verdict
from tensorgraft.runtime.device import CPU

log = logging.getLogger(__name__)

Trial = Callable[[Request, str], tuple[PreparedModel, TrialBuilds]]


def calibrate_model(
    model: ir.Model, request: Request, reference: Callable[[Batch], Batch] | None = None
) -> Calibration:
    """The calibration of a clean model that ONNX Runtime can run alone."""

    def trial(request: Request, target: str) -> tuple[PreparedModel, BuildCache]:
        prepared = plan(model, request, target).checked_against(reference)
        assert prepared.shapes is not None  # the samples have sizes
        return prepared, BuildCache(target, prepared.shapes, CPU if target == CPU.target else None)

    calibration = calibrated(signature(model)[0], request, collector_for(model, request))
    return with_verdicts(calibration, request, trial)


def with_verdicts(calibration: Calibration, request: Request, trial: Trial) -> Calibration:
    """A scheme in which no build passes gets none, so that building for it will ask for data."""
    verdicts = {}
    for target in one_of_each_scheme() if calibration.kept else ():
        prepared, builds = trial(
            replace(request, calibration=calibration, precision="int8", check=True), target
        )
        check = AccuracyCheck(prepared.recipe, builds, prepared.check_data, prepared.tolerance)
        try:
            recipe = check.approve(prepared.recipe)
        except (AccuracyError, InputError) as error:
            log.warning("No int8 build for %s is recorded with the calibration: %s", target, error)
            continue
        if recipe.check.status == "passed":
            passed = replace(recipe.check, detail=f"{recipe.check.detail}, when it was calibrated")
            raised = cast(Any, recipe.precisions.overrides)
            verdicts[builds.scheme.name] = Verdict(passed, raised, recipe.precisions.outliers)
    return replace(calibration, verdicts=verdicts)
