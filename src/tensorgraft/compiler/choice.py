"""`precision="auto"`: the fastest build that passes the accuracy check."""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tensorgraft.compiler.build_cache import TrialBuilds, for_usual_batch
from tensorgraft.compiler.building.outline import Outline
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.check_data import stand_in
from tensorgraft.compiler.checking.accuracy import AccuracyCheck
from tensorgraft.errors import AccuracyError, InputError
from tensorgraft.graph.signature import signature
from tensorgraft.ir.layer import Conv
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.progress import track
from tensorgraft.quantize.noise import on_tokens
from tensorgraft.quantize.precision import Precision, Precisions

log = logging.getLogger(__name__)

_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 200, 0.5
_MANY_MACS = 2 * 10**8  # from so many on, a GPU's time is more than that of its launches
_FEW_KERNELS = 100  # microseconds
_COULD_WIN = 1.06  # times the least estimate; a slower candidate is not built
_WORTHWHILE = 0.97  # the share of a more exact build's time that a less exact one must get under


def fastest(accuracy_check: AccuracyCheck, precisions: Sequence[Precision | None]) -> Recipe:
    """`precisions` run from the least exact to the most. Where none can be timed, the first to pass wins.

    A candidate is checked only once it is the fastest left, and races again if the check changed it. Fp8 is
    no faster than int8, whose single layers may take it anyway, so it races only if int8 fails as it stands.
    Likewise a large model's own float32 races only if fp16 fails as it stands.
    """
    base = accuracy_check.base
    cut = accuracy_check.builds.outline(base)
    may_mix = "fp8" in precisions and any(on_tokens(p, layer) for _, p in cut.segments for layer in p.layers)
    recipes = {
        p: replace(base, precisions=Precisions(p, base.precisions.overrides, mixed=may_mix and p == "int8"))
        for p in precisions
    }
    reserve = recipes.pop("fp8", None)
    if not cut.segments:
        return [*recipes.values()][-1]
    outclassed = "fp16" in recipes and _float32_macs(cut) * base.options.batches[1] >= _MANY_MACS
    last_resort = recipes.pop(None, None) if outclassed else None
    candidates = list(recipes.values())
    may_lose = cut.backend.has_kernels and (cut.backend.runs_on_host or cut.partition.fallbacks)
    if may_lose and accuracy_check.builds.device:
        candidates.append(replace(base, precisions=Precisions(None), host_only=True))

    approved: list[Recipe] = []
    while True:
        best, notes = _race(accuracy_check, candidates)
        if best in approved:
            return replace(best, notes=best.notes + notes)
        if reserve and may_mix and best.precisions.default == "int8":  # for the next race, if there is one
            candidates.insert(1, reserve)
            reserve = None
        if last_resort and best.precisions.default == "fp16":
            candidates.insert(candidates.index(best) + 1, last_resort)
            last_resort = None
        try:
            checked = accuracy_check.approve(best)
        except AccuracyError as error:
            log.info("%s", error)
            candidates.remove(best)
            if not candidates:
                raise
            continue
        if checked.precisions == best.precisions and not checked.check.raised:
            return replace(checked, notes=checked.notes + notes)
        candidates[candidates.index(best)] = checked
        approved.append(checked)


def _float32_macs(cut: Outline) -> int:
    convs = ((p, layer) for _, p in cut.segments for layer in p.layers if isinstance(layer, Conv))
    return sum(program.macs(conv) for program, conv in convs if conv.weight.dtype == FLOAT32)


def _race(accuracy_check: AccuracyCheck, candidates: Sequence[Recipe]) -> tuple[Recipe, tuple[str, ...]]:
    if len(candidates) == 1:
        return candidates[0], ()
    batch, builds = accuracy_check.base.options.batches[1], accuracy_check.builds
    if guessed := _estimates(builds, candidates):
        candidates = [c for c in candidates if guessed[c] <= _COULD_WIN * min(guessed.values())]
        if len(candidates) == 1:
            return candidates[0], (f"Estimated at batch {batch}: {_listed(guessed.items())}.",)
    seconds = _timings(accuracy_check, candidates) if builds.device else None
    if seconds is None:
        return candidates[0], ("The precision was chosen without timing, which cannot be done here.",)
    best = len(candidates) - 1
    for index in reversed(range(best)):
        if seconds[index] < _WORTHWHILE * seconds[best]:
            best = index
    return candidates[best], (f"Timed at batch {batch}: {_listed(zip(candidates, seconds, strict=True))}.",)


def _estimates(builds: TrialBuilds, candidates: Sequence[Recipe]) -> dict[Recipe, float]:
    """The seconds of each, or of none: a model with few kernels is quick to build, and timing is surer."""
    found = {}
    for recipe in candidates:
        microseconds = builds.device and builds.estimate(recipe)
        if not microseconds or microseconds < _FEW_KERNELS:
            return {}
        found[recipe] = 1e-6 * microseconds
    return found


def _timings(accuracy_check: AccuracyCheck, candidates: Sequence[Recipe]) -> list[float] | None:
    """The best time of each. They take turns, so that a busy machine slows all alike."""
    builds = accuracy_check.builds
    batch = stand_in(
        signature(accuracy_check.base.model)[0], builds.shapes, accuracy_check.check_data.samples
    )
    batch = builds.resident(accuracy_check.base, batch)
    best = [float("inf")] * len(candidates)
    with ExitStack() as stack:
        trials = track(candidates, "Building candidates")
        engines = [stack.enter_context(builds.engine(for_usual_batch(recipe))) for recipe in trials]
        try:
            for engine in engines:
                engine.run(batch)
        except InputError:
            return None  # a stand-in need not be a valid input
        deadline = time.perf_counter() + _SECONDS
        for done in range(_MOST_ROUNDS):
            if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for index, engine in enumerate(engines):
                for _ in range(2):  # the first call finds the caches and the thread pool cold
                    start = time.perf_counter()
                    engine.run(batch)
                    best[index] = min(best[index], time.perf_counter() - start)
    return best


def _listed(seconds: Iterable[tuple[Recipe, float]]) -> str:
    return ", ".join(f"{_label(recipe)} {1000 * each:.3g} ms" for recipe, each in seconds)


def _label(recipe: Recipe) -> str:
    return "the host alone" if recipe.host_only else recipe.precisions.default or "the model's own types"
