"""Trial builds of one model for one target, which share the work that they have in common."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Protocol, cast

from tensorgraft.backends.base import Backend, Segments
from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.building.outline import Outline, outline
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.simulation import on_host, simulator
from tensorgraft.graph.signature import signature
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.engine.contents import Built, Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import Shapes, shapes_of
from tensorgraft.runtime.variant import HostModel, Variant
from tensorgraft.summary import Summary
from tensorgraft.transfer import TransferManager


class TrialBuilds(Protocol):
    """What the accuracy check and the choice of precision need. `BuildCache` documents the members."""

    target: str
    shapes: Shapes
    device: Device | None
    backend: Backend
    scheme: Scheme

    def outline(self, recipe: Recipe, shapes: Shapes | None = None) -> Outline: ...
    def segments(self, recipe: Recipe, cut: Outline) -> Segments: ...
    def summary(self, recipe: Recipe) -> Summary: ...
    def estimate(self, recipe: Recipe) -> float | None: ...
    def can_run(self, recipe: Recipe, samples: Sequence[Batch]) -> bool: ...
    def engine(self, recipe: Recipe) -> Engine: ...
    def resident(self, recipe: Recipe, batch: Batch) -> Batch: ...
    def expected(self, recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]: ...
    def simulate(self, recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]: ...


class BuildCache:
    """Every recipe given to one cache has the same model, scales and partitioning options.

    `device` is what the target's code can be run and timed on here, if anything.
    """

    def __init__(
        self,
        target: str,
        shapes: Shapes,
        device: Device | None = None,
        *,
        tune: bool = True,
        standard: bool = False,
    ) -> None:
        self.target, self.shapes, self.device = target, shapes, device
        self.backend = backend_for(target)
        self._standard = standard  # whether the model is to be exported
        self.scheme = self.backend.scheme
        self._gpu = device.gpu if device and tune else None
        self._outlines: list[Outline] = []
        self._segments: dict[object, tuple[object, Segments]] = {}
        self._variants: dict[object, tuple[object, Variant]] = {}

    def outline(self, recipe: Recipe, shapes: Shapes | None = None) -> Outline:
        """The outline for the usual shapes, unless its guards rule these out."""
        for wanted in (self.shapes, self.shapes if shapes is None else shapes):
            found = next((cut for cut in self._outlines if cut.inputs.served().misfit(wanted) is None), None)
            if found is None:
                found = outline(recipe.model, recipe.options, self.backend, wanted, standard=self._standard)
                self._outlines.append(found)
        assert found
        return found

    def segments(self, recipe: Recipe, cut: Outline) -> Segments:
        # Only the latest trial of each default precision is kept: each is as large as the model.
        slot = recipe.precisions.default, recipe.host_only
        key = cut, recipe.precisions
        if slot not in self._segments or self._segments[slot][0] != key:
            self._segments[slot] = key, recipe.quantize(cut)
        return self._segments[slot][1]

    def variant(self, recipe: Recipe) -> Variant:
        slot = recipe.precisions.default, recipe.host_only
        key = recipe.precisions, self.backend.runs_on_host or recipe.options.tune_range
        if slot not in self._variants or self._variants[slot][0] != key:
            cut = self.outline(recipe)
            gpu = self._gpu if recipe.options.tune_range else None
            variant = recipe.assemble(cut, self.segments(recipe, cut), gpu)
            self._variants[slot] = key, variant
        return self._variants[slot][1]

    def summary(self, recipe: Recipe) -> Summary:
        cut = self.outline(recipe)
        return recipe.summarise(cut, self.segments(recipe, cut), self.target)

    def estimate(self, recipe: Recipe) -> float | None:
        """The microseconds of a call, if that can be told without building it."""
        cut = self.outline(recipe)
        return None if self.backend.runs_on_host else recipe.estimate(cut, self.segments(recipe, cut))

    def built(self, recipe: Recipe) -> Built:
        return Built(self.target, self.variant(recipe), self.summary(recipe))

    def can_run(self, recipe: Recipe, samples: Sequence[Batch]) -> bool:
        built = self.outline(recipe)
        return self.device is not None and all(self.outline(recipe, shapes_of(s)) is built for s in samples)

    def engine(self, recipe: Recipe) -> Engine:
        assert self.device is not None
        inputs, outputs = signature(recipe.model)
        built = [self.built(recipe)]
        return Engine(
            recipe, self.device, inputs, outputs, built, Policy(build_at_runtime=False, fallback=False)
        )

    def resident(self, recipe: Recipe, batch: Batch) -> Batch:
        """The batch on the GPU, if the whole model runs there. Copies would hide how precisions differ."""
        if not self.device or not self.device.gpu or self.outline(recipe).partition.fallbacks:
            return batch
        with TransferManager(self.device) as transfers:
            return cast(Batch, transfers.to_device(batch))

    def expected(self, recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]:
        """What the float model answers."""
        return float_answers(recipe, samples)

    def simulate(self, recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]:
        """What the engine would answer, worked out on the CPU with no GPU kernel built."""
        return list(map(self.simulator(recipe), samples))

    def simulator(self, recipe: Recipe) -> Callable[[Batch], Batch]:
        simulation = cache(lambda cut: simulator(recipe, cut, self.segments(recipe, cut)))
        return lambda batch: simulation(self.outline(recipe, shapes_of(batch)))(batch)


def float_answers(recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]:
    return list(map(float_model(recipe), samples))


def float_model(recipe: Recipe) -> Callable[[Batch], Batch]:
    (model,) = recipe.host().steps
    assert isinstance(model, HostModel)
    return on_host(model)


def for_usual_batch(recipe: Recipe) -> Recipe:
    """The recipe with no autotuning to do: it takes the cost model's tactics, at the usual sizes alone."""
    return replace(recipe, options=replace(recipe.options, tune_range=False))
