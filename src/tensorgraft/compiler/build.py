"""From a project to an engine on a device."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.build_cache import BuildCache
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.prepared_model import PreparedModel
from tensorgraft.errors import InputError, ModelError
from tensorgraft.graph.signature import signature
from tensorgraft.graph.symbols import Ranges
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.runtime.device import Device, resolve
from tensorgraft.runtime.engine.contents import Built, Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import shapes_of
from tensorgraft.validation import require_count

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where an engine runs and how it takes calls. `tensorgraft.compile` describes the fields."""

    device: str = "auto"
    target: str | None = None
    cache_size: int = 8
    build_at_runtime: bool = True
    fallback: bool = True
    preprocessing: Preprocessing | None = None

    def __post_init__(self) -> None:
        require_count("cache_size", self.cache_size)
        backend_for(self.wanted).require()

    @cached_property
    def place(self) -> Device:
        return resolve(self.device)

    @property
    def wanted(self) -> str:
        """The target to build for."""
        return self.place.target if self.target is None else self.target

    @property
    def workbench(self) -> Device | None:
        """What trial builds can be run and timed on, if anything."""
        place = self.place
        return place if place.target == self.wanted and place.kind != "interpreter" else None

    def engine(self, recipe: Recipe, built: Sequence[Built], ranges: Ranges | None = None) -> Engine:
        policy = Policy(ranges or {}, self.cache_size, self.build_at_runtime, self.fallback)
        engine = Engine(recipe, self.place, *signature(recipe.model), built, policy, self.preprocessing)
        engine.target = self.target
        return engine


def build(prepared: PreparedModel, placement: Placement) -> Engine:
    ranges = prepared.recipe.options.ranges
    if prepared.shapes is None:
        return placement.engine(_checked_unbuilt(prepared, placement.wanted), [], ranges)
    builds = BuildCache(placement.wanted, prepared.shapes, placement.workbench, tune=placement.target is None)
    log.info("Building for %s, with inputs %s", placement.wanted, dict(prepared.shapes))
    recipe = prepared.decide(builds)  # partition, layers, quantize, accuracy check
    built = builds.built(recipe)  # backends
    summary = built.summary
    log.info("Built in %s; accuracy %s: %s", summary.precision, summary.check.status, summary.check.detail)
    for fallback in summary.fallbacks:
        log.debug("The host runs '%s': %s", fallback.node, fallback.reason)
    return placement.engine(recipe, [built], ranges)


def _checked_unbuilt(prepared: PreparedModel, target: str) -> Recipe:
    """The first call will give the sizes to build for. The check simulates a build at guessed ones."""
    if samples := prepared.check_data.samples:
        try:
            return prepared.decide(BuildCache(target, shapes_of(samples[0])))
        except (InputError, ModelError) as error:
            log.info("The model does not take the guessed sizes, so it is not checked: %s", error)
    return prepared.recipe
