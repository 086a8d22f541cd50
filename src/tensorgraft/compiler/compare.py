"""Comparing an engine with its float model, layer by layer."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorgraft.backends.onnxruntime.graft import simulate, tap
from tensorgraft.compiler.build_cache import BuildCache, float_answers
from tensorgraft.compiler.building.describe import layer_precision
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.check_data import samples_from
from tensorgraft.compiler.checking.scorer import Metric, Scorer, require_numbers
from tensorgraft.compiler.reopen import reopen
from tensorgraft.compiler.request import Request
from tensorgraft.graph.signature import signature
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.progress import track
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.runtime import host
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import shapes_of
from tensorgraft.summary import Score, table


@dataclass(frozen=True)
class LayerError:
    name: str
    tensor: str  # its output
    precision: str
    error: float  # of its output, relative to the float model's, with all that earlier layers caused
    added: float  # how much more that is than the error of what it reads


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table."""

    samples: int
    layers: tuple[LayerError, ...]
    scores: tuple[Score, ...]  # of the engine's real outputs

    @property
    def passed(self) -> bool:
        return all(score.passed for score in self.scores)

    def __repr__(self) -> str:
        rows = [(x.name, x.precision, f"{x.error:.2%}", f"{x.added:+.2%}") for x in self.layers]
        verdicts = [("passed" if score.passed else "FAILED", score) for score in self.scores]
        layers = table([("Layer", "Precision", "Error", "Added"), *rows])
        return f"{layers}\n\nOutputs, on {self.samples} samples:\n{table(verdicts)}"


def compare(
    engine: Engine,
    data: Any,
    *,
    preprocessing: Preprocessing | None = None,
    metric: Metric = "auto",
    tolerance: float | None = None,
) -> Comparison:
    """Run the accuracy check on an engine, and show where along the model its error arises.

    The arguments are as in `compile`. Inner tensors are simulated, as an engine does not keep them.
    """
    engine, recipe = reopen(engine)
    request = Request(preprocessing=preprocessing or engine.preprocessing, metric=metric, tolerance=tolerance)
    samples = samples_from(data, signature(recipe.model)[0], request)
    answers = []
    for batch in track(samples, "Running the engine"):
        engine.prepare(shapes_of(batch))  # or the host might answer in its place
        answers.append(engine.run(batch))
    scorer = Scorer(recipe.model, float_answers(recipe, samples), request.standard, samples)
    require_numbers(scorer.expected)
    backend = recipe.backend_for(engine.device.target)
    precisions, _ = recipe.decided_for(backend)
    layers = tuple(layer_errors(recipe, backend.target, samples))
    return Comparison(sum(map(count_samples, samples)), layers, scorer.scores(answers, precisions.bits))


def layer_errors(recipe: Recipe, target: str, samples: Sequence[Batch]) -> Iterator[LayerError]:
    builds = BuildCache(target, shapes_of(samples[0]))
    cut = builds.outline(recipe)
    segments = builds.segments(recipe, cut)
    names = [layer.output for _, program in cut.segments for layer in program.layers] if segments else []
    sessions = [host.session(simulate(cut.model, side, names)) for side in (cut.segments, segments)]

    noise: Counter[str] = Counter()
    signal: Counter[str] = Counter()
    for batch in track(samples if names else (), "Comparing layers"):
        if builds.outline(recipe, shapes_of(batch)) is cut:
            tapped = (host.run(session, batch, list(map(tap, names))) for session in sessions)
            for name, expected, actual in zip(names, *tapped, strict=True):
                finite = np.isfinite(expected)
                noise[name] += np.square(actual[finite] - expected[finite], dtype=float).sum()
                signal[name] += np.square(expected[finite], dtype=float).sum()

    errors: dict[str, float] = {}
    for _, program in segments:
        for layer in program.layers:
            inherited = max((errors.get(name, 0.0) for name in layer.reads), default=0.0)
            error = (
                math.sqrt(noise[layer.output] / signal[layer.output]) if signal[layer.output] else inherited
            )
            errors[layer.output] = error = math.inf if math.isnan(error) else error
            if layer.nodes:
                added = error - inherited if math.isfinite(inherited) else 0.0
                yield LayerError(layer.nodes[0], layer.output, layer_precision(program, layer), error, added)
