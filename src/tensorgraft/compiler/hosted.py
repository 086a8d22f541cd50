"""A model that a framework runs around our regions, calibrated and checked as one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.base import Segments
from tensorgraft.compiler.build_cache import BuildCache, float_model
from tensorgraft.compiler.building.describe import mac_fraction
from tensorgraft.compiler.building.outline import Outline, fixed_inputs
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.graph.editor import Editor
from tensorgraft.partition.onnx import Partition
from tensorgraft.partition.regions import Cut
from tensorgraft.progress import track
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.quantize.fingerprint import fingerprint
from tensorgraft.quantize.recording.collect import Recorder
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import Shapes, shapes_of
from tensorgraft.runtime.variant import Spec
from tensorgraft.summary import Summary

Region = Callable[[Batch], Batch]


@dataclass(frozen=True, eq=False)
class Hosted:
    """A name that regions take or give means one tensor in all of them, and in `inputs` and `outputs`."""

    framework: str  # its name, for messages
    inputs: Sequence[Spec]
    outputs: Sequence[str]
    cut: Cut
    run: Callable[[Sequence[Region], Batch], Batch]  # the whole model, with these in place of its regions
    whole: Callable[[], ir.Model | None] = lambda: None  # the whole model as ONNX, if it has such a form

    @cached_property
    def skeleton(self) -> ir.Model:
        """The regions side by side between the model's inputs and outputs. It has names, but cannot run."""
        graphs = [model.graph for model in self.cut.models]
        _separate_names(graphs)
        written = {value.name: value for graph in graphs for value in graph.outputs}
        outputs = [written.get(name, ir.Value(name=name)) for name in self.outputs]
        nodes = [node for graph in graphs for node in graph]
        view = ir.GraphView(list(map(_value, self.inputs)), outputs, nodes=nodes)
        return ir.Model(cast(ir.Graph, view), ir_version=10)

    def collect(self, batches: Iterable[Batch]) -> Calibration:
        """One pass over the data calibrates every region, on what the float model gives it."""
        identity, samples = fingerprint(self.skeleton), 0
        recorders = list(map(Recorder, self.cut.models))
        for batch in track(batches, "Calibrating"):
            self.run([recorder.run for recorder in recorders], batch)
            samples += count_samples(batch)
        statistics = {
            key: s for recorder in recorders for key, s in recorder.calibration().statistics.items()
        }
        return Calibration(identity, samples, statistics)


class HostedWorkshop(BuildCache):
    """Trial builds of all regions at once. A recipe is that of the skeleton, and answers are the model's."""

    def __init__(
        self, hosted: Hosted, target: str, example: Batch, device: Device | None, *, tune: bool
    ) -> None:
        super().__init__(target, shapes_of(example), device, tune=tune)
        self._hosted = hosted
        self._floats = [float_model(Recipe(model)) for model in hosted.cut.models]
        self._shops = [
            BuildCache(target, shapes, device, tune=tune) for shapes in self._region_shapes(example)
        ]

    def regions(self, recipe: Recipe) -> list[tuple[BuildCache, Recipe]]:
        recipes = (replace(recipe, model=model) for model in self._hosted.cut.models)
        return list(zip(self._shops, recipes, strict=True))

    def outline(self, recipe: Recipe, shapes: Shapes | None = None) -> Outline:
        segments = tuple(s for shop, own in self.regions(recipe) for s in shop.outline(own).segments)
        inputs = fixed_inputs(self._hosted.inputs, self.shapes)
        return Outline(recipe.model, inputs, self.backend, Partition((), ()), segments)

    def segments(self, recipe: Recipe, cut: Outline) -> Segments:
        return [s for shop, own in self.regions(recipe) for s in shop.segments(own, shop.outline(own))]

    def summary(self, recipe: Recipe) -> Summary:
        cut, hosted = self.outline(recipe), self._hosted
        summary = recipe.summarise(cut, self.segments(recipe, cut), self.target)
        shares = mac_fraction(summary.segments, hosted.cut.left)
        return replace(summary, fallbacks=hosted.cut.fallbacks, mac_fraction=shares)

    def can_run(self, recipe: Recipe, samples: Sequence[Batch]) -> bool:
        return self.device is not None

    def engine(self, recipe: Recipe) -> Any:
        return _Trial(self._hosted, [shop.engine(own) for shop, own in self.regions(recipe)])

    def expected(self, recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]:
        return [self._hosted.run(self._floats, sample) for sample in samples]

    def simulator(self, recipe: Recipe) -> Region:
        return partial(self._hosted.run, [shop.simulator(own) for shop, own in self.regions(recipe)])

    def _region_shapes(self, example: Batch) -> list[Shapes]:
        found: dict[int, Shapes] = {}

        def noting(index: int, batch: Batch) -> Batch:
            found[index] = shapes_of(batch)
            return self._floats[index](batch)

        self._hosted.run([partial(noting, index) for index in range(len(self._floats))], example)
        return [found[index] for index in range(len(self._floats))]


class _Trial(ExitStack):
    """What the check and the race need of an engine."""

    def __init__(self, hosted: Hosted, engines: Sequence[Engine]) -> None:
        super().__init__()
        self.run = partial(hosted.run, [partial(_prepared_run, self.enter_context(e)) for e in engines])


def _prepared_run(engine: Engine, batch: Mapping[str, Any]) -> Batch:
    if all(0 not in shape for shape in shapes_of(batch).values()):
        engine.prepare(shapes_of(batch))
    return engine.run(batch)


def _value(spec: Spec) -> ir.Value:
    dtype = ir.DataType.from_numpy(np.dtype(spec.dtype))
    return ir.val(spec.name, dtype, None if spec.shape is None else ir.Shape(spec.shape))


def _separate_names(graphs: Sequence[ir.Graph]) -> None:
    """Scales and precisions go by name, and cleaning may have made up the same name in two regions."""
    ports = {value.name for graph in graphs for value in (*graph.inputs, *graph.outputs)}
    nodes: set[str | None] = set()
    values = set(ports)
    for number, graph in enumerate(graphs):
        fresh = Editor(graph).names.fresh
        for node in graph:
            if node.name in nodes:
                node.name = fresh(f"{node.name}/{number}")
            nodes.add(node.name)
            for value in node.outputs:
                if value.name and value.name in values and not value.is_graph_output():
                    value.name = fresh(f"{value.name}/{number}")
                values.add(value.name)
