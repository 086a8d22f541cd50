"""Calibrating and checking, as one model, the compiled regions of a model that a framework runs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.base import Segments
from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.build_cache import BuildCache, float_model
from tensorgraft.compiler.building.describe import compiled_fraction, mac_fraction
from tensorgraft.compiler.building.outline import Outline
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.symbols import SymbolicInputs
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
from tensorgraft.shapes.dim import BATCH
from tensorgraft.summary import Segment, Summary

Region = Callable[[Batch], Batch]
T = TypeVar("T")


class Hosted(Protocol):
    """A framework's model, partitioned into regions that are compiled and operations that it keeps.

    A tensor has the same name in every region, and in `inputs` and `outputs`.
    """

    framework: str  # its name, for messages
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    cut: Cut
    reference: Region | None  # the model as the framework runs it, if an engine can be held to that

    def run(self, regions: Sequence[Region], batch: Batch) -> Batch:
        """Run the whole model, calling these in place of its regions."""

    def host_macs(self) -> Counter[str]:
        """The multiply-accumulates of the operations that the framework keeps, by precision."""

    def to_onnx(self) -> tuple[ir.Model, Collection[str]]:
        """The whole model as one graph, and the names of the nodes that the framework runs.

        If there is no such graph, raises a ModelError with a clause that says why.
        """


def failed_region(error: BaseException) -> int | None:
    """The number of the region that was being built or run when the error was raised."""
    return vars(error).get("failed_region")


def in_region(number: int, function: Callable[..., T], *args: Any) -> T:
    """Call the function, and mark an error that it raises for `failed_region`."""
    try:
        return function(*args)
    except Exception as error:
        vars(error)["failed_region"] = number
        raise


def skeleton(hosted: Hosted) -> ir.Model:
    """The nodes of all regions in one graph, for looking up scales and precisions by name. It cannot run."""
    graphs = [model.graph for model in hosted.cut.models]
    _separate_names(graphs)
    written = {value.name: value for graph in graphs for value in graph.outputs}
    outputs = [written.get(spec.name, ir.Value(name=spec.name)) for spec in hosted.outputs]
    nodes = [node for graph in graphs for node in graph]
    view = ir.GraphView(list(map(_value, hosted.inputs)), outputs, nodes=nodes)
    return ir.Model(cast(ir.Graph, view), ir_version=10)


def collect(hosted: Hosted, batches: Iterable[Batch]) -> Calibration:
    """Calibrate every region in one pass over the data, on the tensors that the float model feeds it."""
    identity, samples = fingerprint(skeleton(hosted)), 0
    recorders = list(map(Recorder, hosted.cut.models))
    with ExitStack() as stack:
        regions = [
            partial(recorder.run, record=stack.enter_context(recorder.recording(1 / len(recorders))))
            for recorder in recorders
        ]
        for batch in track(batches, "Calibrating"):
            hosted.run(regions, batch)
            samples += count_samples(batch)
    statistics = {key: s for recorder in recorders for key, s in recorder.calibration().statistics.items()}
    return Calibration(identity, samples, statistics)


class HostedBuilds:
    """The `TrialBuilds` of a hosted model. Recipes hold the skeleton; outputs are the whole model's."""

    def __init__(
        self, hosted: Hosted, target: str, example: Batch, device: Device | None, *, tune: bool
    ) -> None:
        self.target, self.device, self.backend = target, device, backend_for(target)
        self.scheme = self.backend.scheme
        self.shapes: Shapes = shapes_of(example)
        self._hosted = hosted
        self._host_macs = hosted.host_macs()
        self._floats = [in_region(n, float_model, Recipe(model)) for n, model in enumerate(hosted.cut.models)]
        self._caches = [
            BuildCache(target, shapes, device, tune=tune) for shapes in self._region_shapes(example)
        ]

    def each(self, recipe: Recipe, step: Callable[[BuildCache, Recipe], T]) -> list[T]:
        """Apply a step to each region's cache and to the recipe with that region as its model."""
        pairs = enumerate(zip(self._caches, self._hosted.cut.models, strict=True))
        return [in_region(n, step, cache, replace(recipe, model=model)) for n, (cache, model) in pairs]

    def outline(self, recipe: Recipe, shapes: Shapes | None = None) -> Outline:
        segments = tuple(s for cut in self.each(recipe, BuildCache.outline) for s in cut.segments)
        inputs = SymbolicInputs.of(
            self._hosted.inputs, self.shapes, recipe.options.ranges, fixed_batch=recipe.options.fixed_batch
        )
        return Outline(recipe.model, inputs, self.backend, Partition((), (), {}), segments, recipe.model)

    def segments(self, recipe: Recipe, cut: Outline) -> Segments:
        parts = self.each(recipe, lambda cache, own: cache.segments(own, cache.outline(own)))
        return [segment for part in parts for segment in part]

    def summary(self, recipe: Recipe) -> Summary:
        cut = self.outline(recipe)
        summary = recipe.summarise(cut, self.segments(recipe, cut), self.target)
        host, fallbacks = self._host_macs, self._hosted.cut.fallbacks
        regions = self.each(recipe, BuildCache.summary)
        batch = _batch(summary)
        # A region's first axis may hold more than the batch, as after a reshape to rows of tokens.
        segments = tuple(
            _scaled(s, _batch(own) / batch if BATCH in own.sizes else 1)
            for own in regions
            for s in own.segments
        )
        return replace(
            summary,
            segments=segments,
            fallbacks=fallbacks,
            mac_fraction=mac_fraction(segments, host),
            compiled_fraction=compiled_fraction(segments, host, fallbacks),
            fixed={place: why for own in (summary, *regions) for place, why in own.fixed.items()},
        )

    def estimate(self, recipe: Recipe) -> float | None:
        times = [None] if self._hosted.cut.fallbacks else self.each(recipe, BuildCache.estimate)
        return None if None in times else sum(filter(None, times))

    def can_run(self, recipe: Recipe, samples: Sequence[Batch]) -> bool:
        return self.device is not None

    def engine(self, recipe: Recipe) -> Any:
        return _Trial(self._hosted, self.each(recipe, BuildCache.engine))

    def resident(self, recipe: Recipe, batch: Batch) -> Batch:
        return batch

    def expected(self, recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]:
        return [_run(self._hosted, self._floats, sample) for sample in samples]

    def simulate(self, recipe: Recipe, samples: Sequence[Batch]) -> list[Batch]:
        simulators = self.each(recipe, BuildCache.simulator)
        return [_run(self._hosted, simulators, sample) for sample in samples]

    def _region_shapes(self, example: Batch) -> list[Shapes]:
        found: dict[int, Shapes] = {}

        def noting(index: int, batch: Batch) -> Batch:
            found[index] = shapes_of(batch)
            return self._floats[index](batch)

        _run(self._hosted, [partial(noting, index) for index in range(len(self._floats))], example)
        return [found[index] for index in range(len(self._floats))]


class _Trial(ExitStack):
    """The engines of all regions, run and closed as one."""

    def __init__(self, hosted: Hosted, engines: Sequence[Engine]) -> None:
        super().__init__()
        self.run = partial(_run, hosted, [partial(_prepared_run, self.enter_context(e)) for e in engines])


def _batch(summary: Summary) -> int:
    return max(summary.sizes[BATCH].usual, 1) if BATCH in summary.sizes else 1


def _scaled(segment: Segment, factor: float) -> Segment:
    return replace(segment, layers=tuple(replace(x, macs=round(x.macs * factor)) for x in segment.layers))


def _run(hosted: Hosted, regions: Sequence[Region], batch: Batch) -> Batch:
    return hosted.run([partial(in_region, *numbered) for numbered in enumerate(regions)], batch)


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
