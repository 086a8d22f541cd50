"""The accuracy check: a recipe goes in, and one that passed comes out."""

import heapq
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tensorgraft.compiler.build_cache import TrialBuilds
from tensorgraft.compiler.building.outline import Outline
from tensorgraft.compiler.building.recipe import Recipe, reduced
from tensorgraft.compiler.check_data import CheckData
from tensorgraft.compiler.checking.repair import fewest, most_harmful_first
from tensorgraft.compiler.checking.scorer import Scorer, Tolerance, require_numbers
from tensorgraft.errors import AccuracyError, InputError
from tensorgraft.ir.layer import Conv
from tensorgraft.ir.tensor import FLOAT16
from tensorgraft.progress import track
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.noise import suspected
from tensorgraft.quantize.precision import FLOAT16_MAX, Precision
from tensorgraft.runtime.inputs import shapes_of
from tensorgraft.summary import Check, Score

log = logging.getLogger(__name__)

Nodes = tuple[str, ...]  # those of one fused layer

# A repair must pass with room to spare, or it would be the one that the samples' noise happened to favour.
# The second margin is for when the real engine disagrees with the simulation.
_MARGINS = (0.9, 0.5)
_RANKING_BATCHES = 2
# A trial quantizes and loads every weight, so a large model gets fewer for the ranking.
_WEIGHTS_TRIED, _FEWEST_TRIALS = 2e8, 10
# On random inputs only a gross error counts. An overflow need not stay infinite: a division makes it 0.
_NO_OVERFLOW = Tolerance("relative", 0.25)


@dataclass(frozen=True, eq=False)
class AccuracyCheck:
    """Checks recipes that differ from `base` only in their precisions."""

    base: Recipe
    builds: TrialBuilds
    check_data: CheckData
    standard: Tolerance

    def approve(self, recipe: Recipe) -> Recipe:
        """The recipe with its verdict, and with sensitive layers raised if it would fail otherwise."""
        cut = self.builds.outline(recipe)
        if not reduced(cut, self.builds.segments(recipe, cut)):
            return recipe
        if self._scorer is None:
            return replace(recipe, check=Check("unchecked", self.check_data.source))

        too_large = self._beyond_fp16(recipe)
        recipe = _raised(recipe, too_large, "fp32")
        answers = self._answers(recipe)
        scores = self._scorer.scores(answers, recipe.precisions)
        if _within(scores):
            return self._passed(recipe, scores, too_large)

        log.info("%s fails the accuracy check: %s", recipe.precisions.default, _failures(scores))
        search = _Search(self.builds, self._scorer, self.check_data.samples, recipe)
        higher = search.sufficient_precision(scores)
        for margin in _MARGINS:
            layers = search.sensitive_layers(answers, higher, margin)
            repaired = _raised(recipe, layers, higher)
            scores = self._scorer.scores(self._answers(repaired), recipe.precisions)
            if _within(scores):
                return self._passed(repaired, scores, too_large + layers)
        raise AccuracyError(
            f"The engine fails the accuracy check ({_failures(scores)}) though its simulation passes. "
            "Use a higher precision, and please report this."
        )

    @cached_property
    def _scorer(self) -> Scorer | None:
        if not self.check_data.samples:
            return None
        try:
            expected = self.builds.expected(self.base, self.check_data.samples)
        except InputError:
            if self.check_data.real:
                raise
            return None  # random numbers need not be valid inputs
        if self.check_data.real:
            require_numbers(expected)
        standard = self.standard if self.check_data.real else _NO_OVERFLOW
        return Scorer(self.base.model, expected, standard, self.check_data.samples)

    def _beyond_fp16(self, recipe: Recipe) -> list[Nodes]:
        """The readers of tensors that calibration saw overflow, in samples that the judge may not have."""
        seen = recipe.scales.statistics if isinstance(recipe.scales, Calibration) else {}
        large = {origin for origin, statistics in seen.items() if statistics.largest > FLOAT16_MAX}
        return [
            reader.nodes
            for _, program in self.builds.segments(recipe, self.builds.outline(recipe))
            for name, tensor in program.tensors.items()
            if tensor.dtype == FLOAT16 and tensor.origin in large
            for reader in program.readers[name]
            if _free(recipe, reader.nodes)
        ]

    def _answers(self, recipe: Recipe) -> list[Batch]:
        if not self.builds.can_run(recipe, self.check_data.samples):
            return self.builds.simulate(recipe, self.check_data.samples)
        with self.builds.engine(recipe) as engine:
            return [engine.run(batch) for batch in track(self.check_data.samples, "Checking accuracy")]

    def _passed(self, recipe: Recipe, scores: tuple[Score, ...], layers: Sequence[Nodes]) -> Recipe:
        raised = tuple(dict.fromkeys(nodes[0] for nodes in layers))
        if not self.check_data.real:
            detail = "no data was given; all that is known is that random inputs do not overflow"
            return replace(recipe, check=Check("unchecked", detail, raised=raised))
        if not scores:
            return replace(recipe, check=Check("unchecked", "no output is an array; pass a `metric`"))
        run = "the engine" if self.builds.can_run(recipe, self.check_data.samples) else "a simulation"
        detail = f"{run} for {recipe.target}, on {self.check_data.source}"
        return replace(recipe, check=Check("passed", detail, scores, raised))


@dataclass(frozen=True, eq=False)
class _Search:
    builds: TrialBuilds
    scorer: Scorer
    samples: Sequence[Batch]
    recipe: Recipe

    @cached_property
    def _outline(self) -> Outline:
        return self.builds.outline(self.recipe, shapes_of(self.samples[0]))

    @cached_property
    def layers(self) -> list[Nodes]:
        fused = (layer.nodes for _, program in self._outline.segments for layer in program.layers)
        return [nodes for nodes in dict.fromkeys(fused) if _free(self.recipe, nodes)]

    def sufficient_precision(self, failed: Sequence[Score]) -> Precision:
        """The cheapest precision that passes when every layer is raised to it."""
        step = self.builds.scheme.float_precision if self.recipe.precisions.bits == 8 else "fp32"
        ladder: list[Precision] = [step, "fp32"]
        for precision in dict.fromkeys(ladder):
            if _within(self._scores(self.layers, precision)):
                return precision
        pinned = "loosen `layer_precisions`, " if self.recipe.precisions.overrides else ""
        raise AccuracyError(
            f"The engine fails the accuracy check ({_failures(failed)}), and raising layers to fp32 does not "
            f"mend it. You can {pinned}pass another `metric` or `tolerance`, or use precision='fp32'."
        )

    def sensitive_layers(self, answers: Sequence[Batch], higher: Precision, margin: float) -> list[Nodes]:
        # Layers are ranked by a smooth error on the worst few samples; the verdict is by the metric on all.
        scores = self.scorer.scores(answers, self.recipe.precisions)
        noise = partial(self.scorer.noise, outputs=[score.output for score in scores if not score.passed])
        worst = heapq.nlargest(_RANKING_BATCHES, range(len(answers)), key=lambda i: noise(i, answers[i]))

        suspects, weights = self._suspects(higher)

        def harm(low: Sequence[Nodes]) -> float:
            trial = _raised(self.recipe, [layer for layer in suspects if layer not in low], higher)
            found = self.builds.simulate(trial, [self.samples[index] for index in worst])
            return sum(map(noise, worst, found))

        ranked = most_harmful_first(suspects, harm, max(_FEWEST_TRIALS, _WEIGHTS_TRIED / (weights or 1)))
        return fewest(ranked, lambda layers: _within(self._scores(layers, higher), margin))

    def _suspects(self, higher: Precision) -> tuple[list[Nodes], int]:
        """The layers that raising would change, the likeliest culprits first, and the count of weights."""
        segments = self.builds.segments(self.recipe, self._outline)
        layers = [(program, layer) for _, program in segments for layer in program.layers]
        weights = sum(layer.weight.size for _, layer in layers if isinstance(layer, Conv))
        if self.recipe.precisions.bits != 8 or higher != self.builds.scheme.float_precision:
            return self.layers, weights
        scales = self.recipe.scales if isinstance(self.recipe.scales, Calibration) else None
        guesses = {
            layer.nodes: guess
            for program, layer in layers
            if _free(self.recipe, layer.nodes) and (guess := suspected(program, layer, scales)) is not None
        }
        return sorted(guesses, key=lambda nodes: -guesses[nodes]), weights

    def _scores(self, layers: Sequence[Nodes], precision: Precision) -> tuple[Score, ...]:
        answers = self.builds.simulate(_raised(self.recipe, layers, precision), self.samples)
        return self.scorer.scores(answers, self.recipe.precisions, strict=True)


def _free(recipe: Recipe, nodes: Nodes) -> bool:
    """Whether the layer is the model's own, and not pinned."""
    return bool(nodes) and recipe.precisions.overrides.keys().isdisjoint(nodes)


def _raised(recipe: Recipe, layers: Sequence[Nodes], precision: Precision) -> Recipe:
    overrides = {node: precision for nodes in layers for node in nodes} | dict(recipe.precisions.overrides)
    return replace(recipe, precisions=replace(recipe.precisions, overrides=overrides))


def _within(scores: Sequence[Score], margin: float = 1) -> bool:
    return all(score.passed and score.error <= margin * score.tolerance for score in scores)


def _failures(scores: Sequence[Score]) -> str:
    return "; ".join(str(score) for score in scores if not score.passed)
