"""Running a frozen graph in stages, some of them in engines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorgraft.compiler.hosted import Region
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.quiet import quietly, tf
from tensorgraft.integrations.tensorflow.calls import Tensors, as_op


@dataclass(frozen=True)
class Stage:
    """`inputs` and `outputs` map the names that stages share to those of tensors."""

    compiled: bool
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Staged:
    """The last stage gives the graph's outputs. In a `tf.function`, TensorFlow's stages become its ops."""

    def __init__(self, frozen: Frozen, stages: Sequence[Stage]) -> None:
        self.frozen, self.stages = frozen, tuple(stages)
        with quietly(), tf.init_scope():
            self._host = [
                None if stage.compiled else _step(frozen.part(stage.inputs, stage.outputs))
                for stage in stages
            ]

    def __call__(self, regions: Sequence[Region], tensors: Tensors) -> Tensors:
        values, engines = dict(tensors), iter(regions)
        for stage, host in zip(self.stages, self._host, strict=True):
            types = {name: self.frozen.tensor(tensor) for name, tensor in stage.outputs.items()}
            step = host or partial(as_op, next(engines), types)
            values |= step({name: values[name] for name in stage.inputs})
        return {name: values[name] for name in self.frozen.outputs}


def _step(part: Frozen) -> Callable[[Tensors], Tensors]:
    function = part.function()

    def run(tensors: Tensors) -> Tensors:
        return dict(zip(part.outputs, function(*(tensors[name] for name in part.inputs)), strict=True))

    return run
