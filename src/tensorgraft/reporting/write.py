"""`tensorgraft.report`: gathering an engine's layers, errors and times, and rendering the page."""

import os
from collections.abc import Sequence
from typing import Any

import jinja2

from tensorgraft import sources
from tensorgraft.compiler.build_cache import BuildCache
from tensorgraft.compiler.check_data import samples_from, stand_in
from tensorgraft.compiler.compare import layer_errors
from tensorgraft.compiler.reopen import reopen
from tensorgraft.compiler.request import Request
from tensorgraft.errors import InputError
from tensorgraft.files import replacing
from tensorgraft.graph.signature import signature
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.profile import Profile
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.reporting import lanes, steps
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.summary import printable
from tensorgraft.validation import require_count


def report(
    engine: Engine,
    path: str | os.PathLike[str],
    data: Any = None,
    *,
    batch: int | None = None,
    preprocessing: Preprocessing | None = None,
    title: str = "Engine",
) -> None:
    """Write one self-contained web page: the graph, and each layer's precision, time, error and range.

    Errors need `data`, in any form that `compile` calibrates on. Times need the device that the engine was
    built for, and are for `batch` samples: by default, the usual number.
    """
    engine, recipe = reopen(engine)
    summary = engine.summary()
    if batch is not None:
        require_count("batch", batch)
    shapes = summary.shapes_at(batch or recipe.options.batches[1])
    request = Request(preprocessing=preprocessing or engine.preprocessing)
    with sources.recording(path):
        sources.note(*engine.made_from)
        samples = () if data is None else samples_from(data, signature(recipe.model)[0], request)

    builds = BuildCache(recipe.backend_for(summary.device).target, shapes)
    cut = builds.outline(recipe)
    segments = [(part, recipe.with_tf32(p, cut.backend)) for part, p in builds.segments(recipe, cut)]
    stages = steps.stages(cut, segments, summary.fallbacks, recipe.scales)
    rows = [step for stage in stages for step in stage.steps]

    errors = {each.tensor: each for each in layer_errors(recipe, summary.device, samples)} if samples else {}
    for step in rows:
        step.error = errors.get(step.writes[0])
    profile = _profile(engine, shapes, samples)
    page = _template().render(
        title=title,
        summary=summary,
        stages=stages,
        steps=rows,
        row={step: number for number, step in enumerate(rows)},
        crossings=list(lanes.crossings(rows)),
        most_lanes=lanes.MOST_LANES,
        outputs={spec.name for spec in engine.outputs},
        samples=sum(map(count_samples, samples)),
        profile=profile if isinstance(profile, Profile) else None,
        untimed=profile if isinstance(profile, str) else "",
        other_time=steps.add_times(rows, profile.kernels) if isinstance(profile, Profile) else 0.0,
    )
    with replacing(path) as file:
        file.write(page.encode())


def _profile(engine: Engine, shapes: Shapes, samples: Sequence[Batch]) -> Profile | str:
    """The times, or why there are none."""
    target = engine.summary().device
    if target != engine.device.target:
        return f"it was built for {target}, and is loaded on {engine.device}"
    if engine.device.kind == "interpreter":
        return "it runs in the interpreter"
    if any(spec.name not in shapes for spec in engine.inputs):
        return "not all of its inputs are arrays"
    try:
        return engine.profile(stand_in(engine.inputs, shapes, samples))
    except InputError:
        return "the model refuses stand-in inputs"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html")
