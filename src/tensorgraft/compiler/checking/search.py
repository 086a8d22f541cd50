"""Repairing a recipe that failed the check: trial builds that find the layers to raise."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensorgraft.compiler.building.outline import Outline
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.checking.repair import by_role, by_worth, cheapest, harms
from tensorgraft.compiler.checking.scorer import strain
from tensorgraft.compiler.checking.trials import Trials
from tensorgraft.ir.layer import Conv, Layer
from tensorgraft.ir.program import Program
from tensorgraft.progress import track
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.quantize.noise import on_tokens, suspected
from tensorgraft.quantize.precision import Precision
from tensorgraft.runtime.inputs import shapes_of
from tensorgraft.shapes.dim import per_sample

Nodes = tuple[str, ...]  # those of one fused layer

_RANKING_SAMPLES = 8
# What the trials for the ranking may cost in all, in multiply-accumulates. Loading a weight counts as many.
_WORK, _LOADING = 3e11, 1000
_FEWEST_TRIALS, _MOST_TRIALS = 44, 64
_MOVING = 16  # multiply-accumulates that take as long as moving one more byte
# Shares of the multiply-accumulates. A repair stops at one if it passes there with the allowance for chance.
# A transformer has only the second: its GEMMs lose less speed in float than a network's early layers do.
_BUDGETS = (0.148, 0.248)
USUAL_AIM = 0.9
_CLEARLY = 0.8  # of the aim. Among many trials near the aim, one with fewer layers passes by chance


@dataclass(frozen=True, eq=False)
class Search:
    trials: Trials
    recipe: Recipe
    answers: Sequence[Batch]  # the recipe's own
    higher: Precision
    _tried: dict[frozenset[Nodes], tuple[float, float]] = field(default_factory=dict)

    def layers_to_raise(self, aim: float) -> list[Nodes] | None:
        """Few layers with which no score uses more than `aim` of its tolerance. None if there are none."""
        macs, costs = self._work
        ranked = by_worth(self._harms, costs)
        in_gemms = sum(macs[x.nodes] for _, p in self._outline.segments for x in p.layers if on_tokens(p, x))
        sufficient: list[Nodes] = []
        for budget in _BUDGETS[in_gemms > 0.5 :]:
            affordable = _within(ranked, macs, budget - self._float_share)
            # Only where the harm that would be left might pass.
            left = sum(harm for layer, harm in self._harms.items() if layer not in affordable)
            if affordable and not self._strain(())[1] ** 2 * left > 3 * sum(self._harms.values()):
                strict, lenient = self._strain(affordable)
                if strict <= aim:
                    sufficient, aim = affordable, max(strict, _CLEARLY * aim)
                    break
                if lenient <= aim / USUAL_AIM:
                    return affordable
        return cheapest(self._harms, costs, lambda layers: self._strain(layers)[0], aim, sufficient)

    def _strain(self, layers: Sequence[Nodes]) -> tuple[float, float]:
        """The worst score's share of its tolerance, without and with the allowance for chance."""
        if (key := frozenset(layers)) not in self._tried:
            found = self.trials.quick(raised(self.recipe, layers, self.higher)) if layers else self.answers
            strict, lenient = (self.trials.scores(found, strict=strict) for strict in (True, False))
            self._tried[key] = max(map(strain, strict)), max(map(strain, lenient))
        return self._tried[key]

    @cached_property
    def _harms(self) -> dict[Nodes, float]:
        """By a smooth error on a few samples. The verdict is by the metrics, on all."""
        scorer, samples = self.trials.scorer, self.trials.samples
        failed = {score.output for score in self.trials.scores(self.answers, strict=True) if not score.passed}
        count = -(-_RANKING_SAMPLES // max(1, count_samples(samples[0])))
        worst = heapq.nlargest(
            count, range(len(samples)), lambda i: scorer.noise({i: self.answers[i]}, failed)
        )
        suspects = list(self._suspects())
        priors = {layer.nodes: guess for _, layer, guess in suspects}

        def harm(low: Sequence[Nodes]) -> float:
            if len(low) == len(priors):
                return scorer.noise({index: self.answers[index] for index in worst}, failed)
            trial = raised(self.recipe, [layer for layer in priors if layer not in low], self.higher)
            return scorer.noise(dict(zip(worst, self.trials.quick(trial, worst), strict=True)), failed)

        work = sum(_trial_work(program, layer) for program, layer, _ in suspects)
        trials = min(max(_WORK / (work or 1), _FEWEST_TRIALS), _MOST_TRIALS)
        groups = by_role({layer.nodes: _role(program, layer) for program, layer, _ in suspects})
        found = harms(groups, priors, self._work[1], harm, trials)
        return dict(track(found, "Finding sensitive layers", len(priors)))

    def _suspects(self) -> Iterator[tuple[Program, Layer, float]]:
        """The layers that raising would change, each with a guess at its harm."""
        builds = self.trials.builds
        from_8_bits = self.recipe.precisions.bits == 8 and self.higher == builds.scheme.float_precision
        scales = self.recipe.scales if isinstance(self.recipe.scales, Calibration) else None
        for _, program in builds.segments(self.recipe, self._outline):
            for layer in (layer for layer in program.layers if is_free(self.recipe, layer.nodes)):
                if (guess := suspected(program, layer, scales) if from_8_bits else 1.0) is not None:
                    yield program, layer, guess

    @cached_property
    def _work(self) -> tuple[dict[Nodes, float], dict[Nodes, float]]:
        """Each layer's share of the multiply-accumulates, and of the cost of raising layers."""
        macs: Counter[Nodes] = Counter()
        costs: Counter[Nodes] = Counter()
        for _, program in self._outline.segments:
            for layer in program.layers:
                moved = (program.tensors[name] for name in (*layer.reads, layer.output))
                elements = sum(per_sample(t.rows * t.channels) for t in moved)
                macs[layer.nodes] += program.macs(layer)
                costs[layer.nodes] += program.macs(layer) + int(_MOVING * elements)
        shares = [{layer: n / (c.total() or 1) for layer, n in c.items()} for c in (macs, costs)]
        return shares[0], shares[1]

    @cached_property
    def _float_share(self) -> float:
        shares = self.trials.builds.summary(self.recipe).mac_fraction
        return 1 - shares.get("int8", 0) - shares.get("fp8", 0) if self.recipe.precisions.bits == 8 else 0

    @cached_property
    def _outline(self) -> Outline:
        return self.trials.builds.outline(self.recipe, shapes_of(self.trials.samples[0]))


def _within(ranked: Sequence[Nodes], macs: dict[Nodes, float], budget: float) -> list[Nodes]:
    """The first layers that fit in the budget, passing over those that no longer do."""
    chosen = []
    for layer in ranked:
        if macs[layer] <= budget:
            chosen.append(layer)
            budget -= macs[layer]
    return chosen


def _trial_work(program: Program, layer: Layer) -> int:
    weights = layer.weight.size if isinstance(layer, Conv) else 0
    return _RANKING_SAMPLES * int(program.macs(layer)) + _LOADING * weights


def _role(program: Program, layer: Layer) -> object:
    """What the same layer of each of a model's repeated blocks has, such as each projection to values."""
    readers = tuple((type(x), x.reads.index(layer.output)) for x in program.readers[layer.output])
    return type(layer), isinstance(layer, Conv) and layer.weight.shape, readers


def is_free(recipe: Recipe, nodes: Nodes) -> bool:
    """Whether the layer is the model's own, and not pinned."""
    return bool(nodes) and recipe.precisions.overrides.keys().isdisjoint(nodes)


def raised(recipe: Recipe, layers: Sequence[Nodes], precision: Precision) -> Recipe:
    overrides = {node: precision for nodes in layers for node in nodes} | dict(recipe.precisions.overrides)
    return replace(recipe, precisions=replace(recipe.precisions, overrides=overrides))
