"""A frozen graph with engines in place of its regions."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, NoReturn

from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.grafted import GraftedModel, graft
from tensorgraft.compiler.hosted import Region, skeleton
from tensorgraft.compiler.request import Refit, Request
from tensorgraft.errors import InputError, ModelError
from tensorgraft.frontends.tensorflow.quiet import problem, tf
from tensorgraft.graph.matching import adopt_names
from tensorgraft.integrations.tensorflow.reference import reference
from tensorgraft.integrations.tensorflow.regions import PartitionedGraph
from tensorgraft.integrations.tensorflow.stages import Stage, Staged
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.runtime import foreign
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import arguments, host_inputs, named
from tensorgraft.runtime.variant import Spec

_OPS_SHOWN = 5


class HostedGraph:
    """A partitioned graph as the compiler's `Hosted`: it runs on NumPy arrays."""

    framework = "TensorFlow"

    def __init__(self, partitioned: PartitionedGraph) -> None:
        frozen, self.cut = partitioned.frozen, partitioned.cut
        stages = [Stage(stage.compiled, *partitioned.ports(stage.nodes)) for stage in partitioned.cut.stages]
        # A last stage supplies the outputs that are constants, inputs or repeats of other outputs.
        known = {
            name: tensor for tensor, name in partitioned.names.items() if tensor in frozen.outputs.values()
        }
        self.staged = Staged(frozen, [*stages, Stage(False, known, frozen.outputs)])
        self.reference = reference(frozen)
        self._host_macs = partitioned.host_macs()
        self.inputs: Sequence[Spec] = frozen.specs()
        self.outputs: Sequence[Spec] = frozen.output_specs()

    def run(self, regions: Sequence[Region], batch: Batch) -> Batch:
        try:
            with tf.init_scope():
                results = self.staged(regions, {name: tf.constant(array) for name, array in batch.items()})
                return {name: _array(tensor) for name, tensor in results.items()}
        except tf.errors.OpError as error:
            raise InputError(f"TensorFlow cannot run its part on these inputs: {problem(error)}.") from error

    def host_macs(self) -> Counter[str]:
        return self._host_macs

    def to_onnx(self) -> NoReturn:
        """A graph that has an ONNX form is compiled as that, and is never hosted."""
        ops = dict.fromkeys(fallback.op for fallback in self.cut.fallbacks)
        raise ModelError(f"it runs {', '.join(islice(ops, _OPS_SHOWN))}, not all of which have an ONNX form")


@Engine.register
class GraftedGraph(GraftedModel):
    """An engine for a model of which TensorFlow runs a part."""

    def __init__(self, partitioned: PartitionedGraph, request: Request, placement: Placement) -> None:
        hosted = HostedGraph(partitioned)
        if isinstance(request, Refit):
            _require_same_names(hosted, request)
        self.staged, self.device = hosted.staged, placement.place
        self.grafted = graft(hosted, request, placement)

    def __call__(self, *inputs: Any, **by_name: Any) -> Any:
        if by_name:
            inputs = arguments(inputs, by_name, self.inputs)
        results = tuple(self.run(inputs).values())
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        self.grafted.require_open()
        if out is not None:
            raise InputError("TensorFlow runs part of this model and allocates its results. Leave out `out`.")
        first = next(iter(named(inputs, self.inputs).values()), None)
        results = self.grafted.hosted.run(self.regions, host_inputs(inputs, self.inputs))
        return {name: foreign.like(first, array) for name, array in results.items()}

    @property
    def regions(self) -> list[Region]:
        return [engine.run for engine in self.grafted.engines]


def _require_same_names(hosted: HostedGraph, request: Refit) -> None:
    """A refit gives the regions' tensors their earlier names, which TensorFlow's stages would not know."""
    model = skeleton(hosted)
    ports = [*model.graph.inputs, *(value for region in hosted.cut.models for value in region.graph.outputs)]
    names = [value.name for value in ports]
    adopt_names(model, request.previous.model)
    for name, value in zip(names, ports, strict=True):
        if name != value.name:
            raise ModelError(
                f"TensorFlow runs part of this model, so a refit needs the same names: '{name}' was "
                f"'{value.name}'. Give the first model the new weights, as with set_weights, and pass that."
            )


def _array(tensor: Any) -> Any:
    return foreign.host_view(tensor.numpy(), "A result")
