"""Writing a quantized model in the formats that other tools read."""

import importlib
import os
from dataclasses import replace
from typing import Any, Literal, get_args

from tensorgraft import sources
from tensorgraft.backends.onnxruntime import graft
from tensorgraft.backends.onnxruntime.backend import ONNXRUNTIME_BACKEND, TENSORRT_BACKEND
from tensorgraft.compiler.build_cache import BuildCache
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.check_data import gather
from tensorgraft.compiler.checking.accuracy import AccuracyCheck
from tensorgraft.compiler.prepared_model import Model, prepare
from tensorgraft.compiler.reopen import reopen
from tensorgraft.compiler.request import Request
from tensorgraft.errors import CalibrationError, InputError
from tensorgraft.graph import serialise
from tensorgraft.quantize.interchange.tensorrt import write_cache
from tensorgraft.quantize.precision import EIGHT_BITS
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.summary import Check, Summary
from tensorgraft.validation import require_choice

Format = Literal["onnx", "tensorrt-cache", "triton"]

_CHECK_OPTIONS = ("check", "metric", "tolerance", "preprocessing")
_NO_PAIRS = "The engine is not in 8 bits, so the file has no Q/DQ. Build with precision='int8' for that."
_NO_PRECISIONS = "A cache holds no precisions: keep the raised and pinned layers in float in TensorRT."


def export(
    source: Engine | Model,
    path: str | os.PathLike[str],
    *,
    format: Format = "onnx",
    symmetric: bool = False,
    **options: Any,
) -> Summary:
    """Write Q/DQ ONNX, a TensorRT calibration cache or a Triton model repository, and say what it holds.

    An engine is written with its own scales. A model is calibrated, checked and repaired first, with the
    `options` of `compile` that do not concern a device. `symmetric` gives the form that TensorRT requires:
    no zero points, and one scale a tensor. A cache is always so, and so is a model in fp8. Those are
    new scales for an engine, which then needs `check`.

    "triton" takes an engine or its file, and the options `name` and `max_batch_size`.
    """
    require_choice("format", format, get_args(Format))
    if format == "triton":
        return _to_triton(source, path, options | ({"symmetric": True} if symmetric else {}))
    for_tensorrt = symmetric or format == "tensorrt-cache"
    with sources.recording(path):
        if isinstance(source, Engine):
            recipe, builds = _from_engine(source, options, for_tensorrt)
        else:
            recipe, builds = _from_model(source, options, for_tensorrt)
    if recipe.scales is None:
        raise CalibrationError("The engine has no scales to export. Build it with calibration data.")

    if format == "tensorrt-cache" and "fp8" in recipe.precisions.used:
        raise InputError(
            "A TensorRT calibration cache holds only int8 scales. Export fp8 with format='onnx'."
        )

    # Nothing checks the guards of an exported model, so its batch alone stays free.
    ranges = {name: (shape, shape) for name, shape in builds.shapes.items()}
    fixed = replace(recipe, options=replace(recipe.options, ranges=ranges))
    builds = BuildCache(builds.target, builds.shapes, standard=True)
    summary = builds.summary(fixed)
    if format == "onnx":
        cut = builds.outline(fixed)
        serialise.save(graft.export(cut.model, builds.segments(fixed, cut)), path)
        notes = () if recipe.precisions.bits == 8 else (_NO_PAIRS,)
    else:
        write_cache(path, recipe.scales, recipe.options.method)
        notes = (_NO_PRECISIONS,) if recipe.precisions.overrides else ()
    return replace(summary, notes=summary.notes + notes)


def _to_triton(source: Any, path: str | os.PathLike[str], options: dict[str, Any]) -> Summary:
    for name in options:
        require_choice("An option of the format 'triton'", name, ("name", "max_batch_size"))
    repository = importlib.import_module("tensorgraft.integrations.triton_server.repository")  # a later stage
    summary: Summary = repository.export(source, path, **options)
    return summary


def _from_engine(engine: Engine, options: dict[str, Any], for_tensorrt: bool) -> tuple[Recipe, BuildCache]:
    for name in options.keys() - (_CHECK_OPTIONS if for_tensorrt else ()):
        raise InputError(f"`{name}` applies to a model; an engine is exported as it was built.")
    engine, recipe = reopen(engine)
    sources.note(*engine.made_from)
    built = engine.summary()
    backend = TENSORRT_BACKEND if for_tensorrt else recipe.backend_for(built.device)
    builds = BuildCache(backend.target, built.shapes_at(1))
    if not for_tensorrt or recipe.scales is None:
        return recipe, builds
    # TensorRT's symmetric scales are far coarser than those which the engine was checked with.
    request = Request.of({"preprocessing": engine.preprocessing, **options})
    if request.check is True and recipe.check.status == "passed" and recipe.precisions.bits == 8:
        raise CalibrationError(
            "TensorRT's form has other scales than the engine was checked with. Give some real samples as "
            "`check` (--check-data), or export the model with its data. check=False writes it unchecked."
        )
    unchecked = Check(
        "unchecked", "it has TensorRT's scales, and no data was given", raised=recipe.check.raised
    )
    recipe = replace(recipe, target=builds.target, checked_by=None, check=unchecked, notes=())
    data = gather(recipe.model, replace(request, precision="fp32"), None)
    return AccuracyCheck(recipe, builds, data, request.standard).approve(recipe), builds


def _from_model(model: Model, options: dict[str, Any], for_tensorrt: bool) -> tuple[Recipe, BuildCache]:
    request = Request.of({"precision": "int8", **options})
    require_choice("The precision of an export", request.precision, EIGHT_BITS)
    target = (TENSORRT_BACKEND if for_tensorrt or "fp8" in request.precisions else ONNXRUNTIME_BACKEND).target
    prepared = prepare(model, request, target)
    if prepared.shapes is None:
        raise InputError("The model leaves dimensions other than the batch free. Fix them with `shapes`.")
    builds = BuildCache(target, prepared.shapes)
    return prepared.decide(builds), builds
