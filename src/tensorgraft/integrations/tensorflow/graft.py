"""A frozen graph with engines in place of its regions."""

from collections.abc import Sequence
from typing import Any

from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.grafted import GraftedModel, graft
from tensorgraft.compiler.hosted import Hosted, Region
from tensorgraft.compiler.request import Request
from tensorgraft.errors import InputError
from tensorgraft.frontends.tensorflow.quiet import problem, tf
from tensorgraft.integrations.tensorflow.regions import Division
from tensorgraft.integrations.tensorflow.stages import Stage, Staged
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.runtime import foreign
from tensorgraft.runtime.inputs import arguments, host_inputs, named


class GraftedGraph(GraftedModel):
    """An engine for a model of which TensorFlow runs a part."""

    def __init__(self, division: Division, request: Request, placement: Placement) -> None:
        frozen = division.frozen
        stages = [Stage(stage.compiled, *division.ports(stage.nodes)) for stage in division.cut.stages]
        # Outputs that are constants, inputs or other outputs again come from none of those.
        known = {name: tensor for tensor, name in division.names.items() if tensor in frozen.outputs.values()}
        self.staged = Staged(frozen, [*stages, Stage(False, known, frozen.outputs)])
        hosted = Hosted("TensorFlow", frozen.specs(), list(frozen.outputs), division.cut, self._on_arrays)
        super().__init__(graft(hosted, request, placement), placement)

    def __call__(self, *inputs: Any, **by_name: Any) -> Any:
        if by_name:
            inputs = arguments(inputs, by_name, self.inputs)
        results = tuple(self.run(inputs).values())
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        self.require_open()
        if out is not None:
            raise InputError("TensorFlow runs part of this model and allocates its results. Leave out `out`.")
        first = next(iter(named(inputs, self.inputs).values()), None)
        results = self._on_arrays(self.regions, host_inputs(inputs, self.inputs))
        return {name: foreign.like(first, array) for name, array in results.items()}

    @property
    def regions(self) -> list[Region]:
        return [engine.run for engine in self.grafted.engines]

    def _on_arrays(self, regions: Sequence[Region], batch: Batch) -> Batch:
        try:
            with tf.init_scope():
                results = self.staged(regions, {name: tf.constant(array) for name, array in batch.items()})
                return {name: _array(tensor) for name, tensor in results.items()}
        except tf.errors.OpError as error:
            raise InputError(f"TensorFlow cannot run its part on these inputs: {problem(error)}.") from error


def _array(tensor: Any) -> Any:
    return foreign.host_view(tensor.numpy(), "A result")
