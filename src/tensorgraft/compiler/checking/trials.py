"""Running trial builds on the check's samples, and scoring their answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorgraft.compiler.build_cache import TrialBuilds
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.checking.scorer import Scorer
from tensorgraft.progress import track
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.summary import Score


@dataclass(frozen=True, eq=False)
class Trials:
    builds: TrialBuilds
    scorer: Scorer
    bits: int  # which of each metric's tolerances holds

    @property
    def samples(self) -> Sequence[Batch]:
        return self.scorer.samples

    def real(self, recipe: Recipe) -> list[Batch]:
        """The engine's own answers if it can run here, and otherwise a simulation's."""
        if not self.builds.can_run(recipe, self.samples):
            return self.builds.simulate(recipe, self.samples)
        return self._run(recipe, track(self.samples, "Checking accuracy"))

    def quick(self, recipe: Recipe, batches: Sequence[int] | None = None) -> list[Batch]:
        """Answers that take no kernel to be compiled, for all batches or for those with these indices."""
        samples = self.samples if batches is None else [self.samples[index] for index in batches]
        if self.builds.backend.runs_on_host and self.builds.can_run(recipe, samples):
            return self._run(recipe, samples)
        return self.builds.simulate(recipe, samples)

    def scores(self, answers: Sequence[Batch], *, strict: bool = False) -> tuple[Score, ...]:
        return self.scorer.scores(answers, self.bits, strict=strict)

    def _run(self, recipe: Recipe, samples: Iterable[Batch]) -> list[Batch]:
        with self.builds.engine(recipe) as engine:
            return [engine.run(batch) for batch in samples]
