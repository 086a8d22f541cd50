"""New weights for an engine: compiling again with the decisions, tactics and kernels that it already has."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tensorgraft.backends.cuda.reuse import reusing
from tensorgraft.compiler.build import Placement, build
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.check_data import stand_in
from tensorgraft.compiler.frameworks import hosting, is_pytorch
from tensorgraft.compiler.pixels import take_pixels
from tensorgraft.compiler.prepared_model import open_model, plan
from tensorgraft.compiler.request import Refit, Request
from tensorgraft.errors import AccuracyError, CalibrationError, ModelError
from tensorgraft.graph.signature import signature
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.runtime.engine.contents import Built
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.engine.stored import StoredRecipe
from tensorgraft.runtime.plan import Plan
from tensorgraft.summary import Summary
from tensorgraft.validation import require_choice

log = logging.getLogger(__name__)

T = TypeVar("T")


def refit_engine(engine: Engine, model: Any, options: Mapping[str, Any]) -> tuple[Recipe, list[Built]]:
    """The engine's recipe and builds for this model's weights. `options` are those of `Engine.refit`."""
    recipe, builds = recipe_of(engine), engine.builds
    usual = recipe.options.batches[1]
    first = next((item for item in builds if item.target == recipe.target), None)
    shapes = first and first.summary.shapes_at(usual)
    precision = recipe.precisions.default or "auto"
    request = Refit(
        **options, precision=precision, preprocessing=engine.preprocessing, previous=recipe, built=shapes
    )
    request = replace(request, skip_padding=recipe.options.skip_padding)
    device = engine.device
    placement = Placement(
        device=str(device), target=None if recipe.target == device.target else recipe.target
    )

    def compile(request: Refit) -> tuple[Recipe, list[Built]]:
        with (_from_module if is_pytorch(model) else _from_graph)(engine, model, request, placement) as new:
            fitted, done = recipe_of(new), iter(new.builds)
            return fitted, [next(done) if item is first else rebuilt(fitted, item) for item in builds]

    def rebuilt(fitted: Recipe, item: Built) -> Built:
        gpu = device.gpu if item.target == device.target else None
        return Built(item.target, *fitted.build(item.target, gpu, item.summary.shapes_at(usual)))

    return _refitted(compile, request, builds)


def refit_hosted(
    model: Any,
    request: Request,
    placement: Placement,
    recipe: Recipe,
    summary: Summary,
    builds: Iterable[Built],
    options: Mapping[str, Any],
) -> Any:
    """A framework's model, compiled as an earlier one was with this request and placement."""
    for name in options:
        require_choice("An option", name, ("check", "calibration", "metric", "tolerance", "example_inputs"))
    if (host := hosting(model)) is None:
        raise ModelError(
            "A compiled module takes a model of its own framework. For ONNX, save it and load it."
        )
    settings = {**vars(request), "precision": recipe.precisions.default or "auto", **options}
    again = Refit(**settings, previous=recipe, built=summary.shapes_at(recipe.options.batches[1]))
    return _refitted(lambda request: host.compile(model, request, placement), again, builds)


def _refitted(compile: Callable[[Refit], T], request: Refit, builds: Iterable[Built]) -> T:
    """The old scales get one try. After that it is calibrated anew, and only then may layers be raised."""
    with reusing([step for item in builds for step in item.variant.steps if isinstance(step, Plan)]):
        stale = isinstance(request.previous.scales, Calibration) and request.calibration is None
        if not stale or isinstance(request.check, bool):
            return compile(request)
        data = list(request.check) if isinstance(request.check, Iterator) else request.check
        try:
            return compile(replace(request, check=data, repair=False))
        except AccuracyError as error:
            log.info("With its old scales: %s", error)
            failure = str(error)
        try:
            return compile(replace(request, check=True, calibration=data))
        except CalibrationError as error:
            raise AccuracyError(
                f"{failure} It needs new scales, and the data cannot give them: {error}"
            ) from None


def recipe_of(engine: Engine) -> Recipe:
    recipe = engine.recipe.parsed if isinstance(engine.recipe, StoredRecipe) else engine.recipe
    assert isinstance(recipe, Recipe)
    return recipe


def _from_graph(engine: Engine, model: Any, request: Refit, placement: Placement) -> Engine:
    """It is cut, and given uint8 inputs, where the engine's own model was."""
    graph, scales = open_model(model, request)
    inputs, outputs = ([spec.name for spec in specs] for specs in (engine.inputs, engine.outputs))
    values = {value.name for node in graph.graph for value in (*node.inputs, *node.outputs) if value}
    ends = [[spec.name for spec in specs] for specs in signature(graph)]
    if ends != [inputs, outputs] and values.issuperset(inputs + outputs):
        graph, scales = open_model(model, replace(request, inputs=inputs, outputs=outputs))
    pairs = zip(signature(graph)[0], engine.inputs, strict=False)
    if pixels := [new.name for new, old in pairs if new.dtype != old.dtype == "uint8"]:
        take_pixels(graph, pixels, engine.preprocessing or Preprocessing())
    request = replace(request, uint8_images=pixels)
    return build(plan(graph, request, placement.wanted, scales), placement)


def _from_module(engine: Engine, model: Any, request: Refit, placement: Placement) -> Engine:
    if request.example_inputs is None and request.built:
        arrays = stand_in(engine.inputs, request.built)
        request = replace(request, example_inputs=arrays if len(arrays) > 1 else tuple(arrays.values()))
    ranges = request.previous.options.ranges
    shapes = {name: (low, request.built[name], high) for name, (low, high) in ranges.items() if request.built}
    host = hosting(model)
    assert host is not None
    whole: Engine = host.compile(model, replace(request, shapes=shapes or None), placement).grafted.whole()
    return whole
