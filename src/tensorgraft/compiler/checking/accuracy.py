"""The accuracy check: a recipe goes in, and one that passed comes out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorgraft.compiler.build_cache import TrialBuilds
from tensorgraft.compiler.building.recipe import Recipe, reduced
from tensorgraft.compiler.building.verdicts import NOT_NEEDED
from tensorgraft.compiler.check_data import CheckData
from tensorgraft.compiler.checking.scorer import Scorer, Tolerance, require_numbers, without_numbers
from tensorgraft.compiler.checking.search import USUAL_AIM, Nodes, Search, is_free, raised
from tensorgraft.compiler.checking.trials import Trials
from tensorgraft.errors import AccuracyError, InputError, ModelError
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.precision import FLOAT16_MAX, Precision
from tensorgraft.summary import Check, Score

log = logging.getLogger(__name__)

# A repair must pass with room to spare, or it would be the one that the samples' noise happened to favour.
# The second is for when the real engine disagrees with the simulation.
_AIMS = (USUAL_AIM, 0.5)
_JITTER = 1e-6  # on the inputs: about what another order of summation does to a float32 result


@dataclass(frozen=True, eq=False)
class AccuracyCheck:
    """Checks recipes that differ from `base` only in their precisions."""

    base: Recipe
    builds: TrialBuilds
    check_data: CheckData
    tolerance: Tolerance

    def approve(self, recipe: Recipe, *, repair: bool = True) -> Recipe:
        """The recipe with its verdict. One that fails is repaired if `repair`, or is an `AccuracyError`."""
        cut = self.builds.outline(recipe)
        segments = self.builds.segments(recipe, cut)
        # Even the host alone runs an export, which the framework's own answers must bear out.
        if not segments and not (recipe.host_only and self.check_data.reference):
            return replace(recipe, check=replace(NOT_NEEDED, detail="the host runs the whole model"))
        if not self.check_data.samples:
            return recipe
        lossy = reduced(cut, segments)
        if isinstance(self._scorer, str):
            return self._unchecked(recipe, lossy, self._scorer)

        too_large = self._beyond_fp16(recipe) if lossy and repair else []
        recipe = raised(recipe, too_large, "fp32")
        trials = Trials(self.builds, self._scorer, self._bits(recipe, lossy))
        answers = trials.real(recipe)
        if not _pass(trials.scores(answers, strict=lossy and repair)) and (jittered := self._jittered):
            trials = replace(trials, scorer=jittered)
        if not (scores := trials.scores(answers)) or (trials.scorer.unsteady and recipe.precisions.bits == 8):
            reason = "the float model does not repeat its answers" if trials.scorer.unsteady else None
            return self._unchecked(recipe, lossy, reason or "no output is an array; pass a `metric`")
        if _pass(trials.scores(answers, strict=True)) or (_pass(scores) and not (lossy and repair)):
            return self._passed(recipe, trials, scores, too_large)

        log.info("%s fails the accuracy check: %s", recipe.precisions.default, _failures(scores))
        if not repair:
            raise AccuracyError(f"The engine fails the accuracy check ({_failures(scores)}).")
        if not lossy:
            return self._in_fp32(recipe, scores)
        if repaired := self._repaired(recipe, trials, answers, too_large):
            return repaired
        if _pass(scores):
            return self._passed(recipe, trials, scores, too_large)
        pinned = "loosen `layer_precisions`, " if self.base.precisions.overrides else ""
        raise AccuracyError(
            f"The engine fails the accuracy check ({_failures(scores)}), and raising layers to fp32 does not "
            f"mend it. You can {pinned}pass another `metric` or `tolerance`, or use precision='fp32'."
        )

    def _repaired(
        self, recipe: Recipe, trials: Trials, answers: Sequence[Batch], already: list[Nodes]
    ) -> Recipe | None:
        """First what keeps every product in 8 bits, and then layers raised, by as little as will do."""
        if split := self._with_outliers(recipe):
            found = trials.real(split) if self.builds.backend.runs_on_host else trials.quick(split)
            noise = [trials.scorer.noise(dict(enumerate(each)), ()) for each in (found, answers)]
            if noise[0] < 0.8 * noise[1]:
                recipe, answers = split, found
                if _pass(trials.scores(found, strict=True)) and _pass(
                    scores := trials.scores(trials.real(split))
                ):
                    return self._passed(recipe, trials, scores, already)
        step = self.builds.scheme.float_precision if recipe.precisions.bits == 8 else "fp32"
        ladder: list[Precision] = [step, "fp32"]
        for higher in dict.fromkeys(ladder):
            search = Search(trials, recipe, answers, higher)
            for aim in _AIMS:
                if (layers := search.layers_to_raise(aim)) is None:
                    break
                repaired = raised(recipe, layers, higher)
                if _pass(scores := trials.scores(trials.real(repaired))):
                    return self._passed(repaired, trials, scores, already + layers)
        return None

    def _with_outliers(self, recipe: Recipe) -> Recipe | None:
        """The recipe with outlier columns in float, if it has any."""
        if "int8" not in recipe.precisions.used or not self.builds.scheme.channel_scales:
            return None
        split = replace(recipe, precisions=replace(recipe.precisions, outliers=True))
        cut = self.builds.outline(recipe)
        plain, more = (sum(len(p.layers) for _, p in self.builds.segments(r, cut)) for r in (recipe, split))
        return split if more > plain else None

    def _in_fp32(self, recipe: Recipe, scores: Sequence[Score]) -> Recipe:
        """The model's own types failed: through TF32, through its own 16 bits, or through a fault of ours."""
        if recipe.precisions.default is None:
            note = f"It runs in fp32, as its own types failed the check ({_failures(scores)})."
            exact = replace(recipe.precisions, default="fp32")
            return self.approve(replace(recipe, precisions=exact, notes=(*recipe.notes, note)))
        raise AccuracyError(
            f"The engine differs from the model even in fp32 ({_failures(scores)}). That is a fault in "
            f"tensorgraft{' or the export' * bool(self.check_data.reference)}: please report it. "
            "To find the layer, compile with check=False and run "
            "`tensorgraft check`; `exclude_nodes` then leaves it to the host."
        )

    def _bits(self, recipe: Recipe, lossy: bool) -> int:
        """Which tolerances hold. They are a step looser where the comparison itself is rough."""
        programs = [program for _, program in self.builds.outline(recipe).segments]
        tf32 = recipe.with_tf32(programs[0], self.builds.backend).tf32
        bits = recipe.precisions.bits if lossy else 16 if tf32 else 32
        # ONNX Runtime rounds a model's own 16 bits at other places than an engine does.
        if any(t.dtype in (FLOAT16, BFLOAT16) for program in programs for t in program.tensors.values()):
            return 8
        # Where the model quantizes, a difference in the last bit can become a whole step.
        if any(node.op_type.endswith("QuantizeLinear") for node in recipe.model.graph):
            return 8
        return max(8, bits // 2) if self.check_data.kind == "noise" else bits

    @cached_property
    def _scorer(self) -> Scorer | str:
        """Or why there can be none."""
        samples, kind = self.check_data.samples, self.check_data.kind
        try:
            expected = self._expected(samples)
        except (InputError, ModelError) as error:
            if kind == "data":
                raise
            return (
                f"the float model cannot run on {self.check_data.source}: {str(error).splitlines()[0]:.200}"
            )
        if kind == "data" or (kind == "example" and self.base.precisions.default not in (None, "fp32")):
            require_numbers(expected)
        if name := without_numbers(expected):
            return f"the float model gives no finite value of '{name}' for {self.check_data.source}"
        tolerance = self.tolerance if kind != "noise" else Tolerance()
        return Scorer(self.base.model, expected, tolerance, samples, varied=kind == "data")

    @cached_property
    def _jittered(self) -> Scorer | None:
        """A scorer that allows for ties, cancellation and random numbers in the float model itself."""
        random, scorer = np.random.default_rng(0), self._scorer
        if isinstance(scorer, str) or callable(scorer.tolerance.metric):
            return None

        def jittered(array: np.ndarray) -> np.ndarray:
            if not isinstance(array, np.ndarray) or array.dtype != np.float32:
                return array
            moved = array * (1 + _JITTER * random.standard_normal(array.shape, np.float32))
            return np.where(array == np.round(array), array, moved)  # whole numbers may be sizes or masks

        samples = [{name: jittered(array) for name, array in batch.items()} for batch in scorer.samples]
        try:  # each session of ONNX Runtime starts at the same random numbers, so a first call uses some up
            return scorer.allowing_for(self._expected([samples[0], *samples])[1:])
        except InputError:
            return None

    def _expected(self, samples: Sequence[Batch]) -> list[Batch]:
        reference = self.check_data.reference
        return list(map(reference, samples)) if reference else self.builds.expected(self.base, samples)

    def _beyond_fp16(self, recipe: Recipe) -> list[Nodes]:
        """The readers of tensors that calibration saw overflow, in samples that the check may not have."""
        seen = recipe.scales.statistics if isinstance(recipe.scales, Calibration) else {}
        large = {origin for origin, statistics in seen.items() if statistics.largest > FLOAT16_MAX}
        return [
            reader.nodes
            for _, program in self.builds.segments(recipe, self.builds.outline(recipe))
            for name, tensor in program.tensors.items()
            if tensor.dtype == FLOAT16 and tensor.origin in large
            for reader in program.readers[name]
            if is_free(recipe, reader.nodes)
        ]

    def _unchecked(self, recipe: Recipe, lossy: bool, reason: str) -> Recipe:
        if lossy and recipe.precisions.bits == 8:
            raise AccuracyError(
                f"An 8-bit engine has to be checked, and this one cannot be: {reason}. "
                "Use precision='fp16', or check=False to build it all the same."
            )
        return replace(recipe, check=Check("unchecked", reason))

    def _passed(
        self, recipe: Recipe, trials: Trials, scores: tuple[Score, ...], layers: Sequence[Nodes]
    ) -> Recipe:
        run = "the engine" if self.builds.can_run(recipe, trials.samples) else "a simulation"
        detail = f"{run} for {recipe.target}, on {self.check_data.source}"
        if self.check_data.kind != "data" and recipe.precisions.default in ("fp16", "bf16"):
            detail += "; real data could still overflow"
        if unsteady := trials.scorer.unsteady:
            detail += f"; not judged, as the float model does not repeat them: {', '.join(sorted(unsteady))}"
        notes = ("Outlier columns of some weights are added in float.",) * recipe.precisions.outliers
        check = Check("passed", detail, scores, tuple(dict.fromkeys(nodes[0] for nodes in layers)))
        return replace(recipe, check=check, notes=tuple(dict.fromkeys(recipe.notes + notes)))


def _pass(scores: Sequence[Score]) -> bool:
    return all(score.passed for score in scores)


def _failures(scores: Sequence[Score]) -> str:
    return "; ".join(str(score) for score in scores if not score.passed)
