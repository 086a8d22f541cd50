"""A frozen graph with engines in place of its regions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.grafted import GraftedModel, graft
from tensorgraft.compiler.hosted import Hosted, Region
from tensorgraft.compiler.request import Request
from tensorgraft.errors import InputError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.quiet import problem, quietly, tf
from tensorgraft.quantize.data import Batch
from tensorgraft.runtime import foreign
from tensorgraft.runtime.inputs import host_inputs, named
from tensorgraft.tensorflow.calls import Tensors, as_op
from tensorgraft.tensorflow.regions import Division

Step = Callable[[Tensors], Tensors]


class GraftedGraph(GraftedModel):
    """An engine for a model of which TensorFlow runs a part."""

    def __init__(self, division: Division, request: Request, placement: Placement) -> None:
        self._frozen, self._stages = division.frozen, division.cut.stages
        self._ports = [division.ports(stage.nodes) for stage in self._stages]
        # Outputs that are constants, inputs or other outputs again come from no stage.
        known = {
            name: tensor for tensor, name in division.names.items() if tensor in self._frozen.outputs.values()
        }
        self._last = (known, dict(self._frozen.outputs))
        with quietly(), tf.init_scope():
            self._host = {
                index: _step(self._frozen.part(*ports))
                for index, (stage, ports) in enumerate(zip(self._stages, self._ports, strict=True))
                if not stage.compiled
            }
            self._finish = _step(self._frozen.part(*self._last))
        specs = self._frozen.specs()
        hosted = Hosted("TensorFlow", specs, list(self._frozen.outputs), division.cut, self._on_arrays)
        super().__init__(graft(hosted, request, placement), placement)

    def __call__(self, *inputs: Any, **by_name: Any) -> Any:
        results = tuple(self.run(by_name or inputs).values())
        return results[0] if len(results) == 1 else results

    def run(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        self.require_open()
        if out is not None:
            raise InputError("TensorFlow runs part of this model and allocates its results. Leave out `out`.")
        first = next(iter(named(inputs, self.inputs).values()), None)
        results = self._on_arrays(
            [engine.run for engine in self.grafted.engines], host_inputs(inputs, self.inputs)
        )
        return {name: foreign.like(first, array) for name, array in results.items()}

    def on_tensors(self, tensors: Tensors) -> Tensors:
        """Works eagerly and in a graph, where TensorFlow's stages become ops of that graph."""
        return self._stitch([engine.run for engine in self.grafted.engines], tensors)

    def _on_arrays(self, regions: Sequence[Region], batch: Batch) -> Batch:
        try:
            with tf.init_scope():
                results = self._stitch(regions, {name: tf.constant(array) for name, array in batch.items()})
                return {name: _array(tensor) for name, tensor in results.items()}
        except tf.errors.OpError as error:
            raise InputError(f"TensorFlow cannot run its part on these inputs: {problem(error)}.") from error

    def _stitch(self, regions: Sequence[Region], tensors: Tensors) -> Tensors:
        values, engines = dict(tensors), iter(regions)
        for index, (inputs, outputs) in enumerate(self._ports):
            types = {name: self._frozen.tensor(tensor) for name, tensor in outputs.items()}
            step = self._host.get(index) or partial(as_op, next(engines), types)
            values |= step({name: values[name] for name in inputs})
        return self._finish({name: values[name] for name in self._last[0]})


def _step(part: Frozen) -> Step:
    function = part.function()

    def run(tensors: Mapping[str, Any]) -> Tensors:
        return dict(zip(part.outputs, function(*(tensors[name] for name in part.inputs)), strict=True))

    return run


def _array(tensor: Any) -> Any:
    return foreign.host_view(tensor.numpy(), "A result")
