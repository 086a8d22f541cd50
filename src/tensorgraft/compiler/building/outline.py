"""A model cut into fused segments for one set of shapes, before any precision is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from tensorgraft.backends.base import Backend, FusionPolicy
from tensorgraft.compiler.building.options import Options
from tensorgraft.graph.signature import signature
from tensorgraft.graph.specialise import specialise
from tensorgraft.ir.lowering import lower
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.ir.program import Program
from tensorgraft.partition.onnx import Part, Partition, partition
from tensorgraft.runtime.inputs import UNNAMED, Shapes
from tensorgraft.runtime.variant import BATCH, Spec


@dataclass(frozen=True, eq=False)
class Outline:
    model: ir.Model  # specialised
    inputs: tuple[Spec, ...]
    backend: Backend
    partition: Partition
    segments: tuple[tuple[Part, Program], ...]


def outline(model: ir.Model, options: Options, backend: Backend, shapes: Shapes) -> Outline:
    inputs = fixed_inputs(signature(model)[0], shapes)
    model = specialise(model, {spec.name: spec.shape for spec in inputs if spec.shape is not None})
    cut = partition(
        model,
        min_segment_size=options.min_segment_size,
        exclude_ops=options.exclude_ops,
        exclude_nodes=options.exclude_nodes,
    )
    segments = tuple((part, _program(part, backend.fusion)) for part in cut.parts if part.compiled)
    return Outline(model, inputs, backend, cut, segments)


def _program(part: Part, fusion: FusionPolicy) -> Program:
    program = lower(part.nodes, part.inputs, part.outputs)
    return fuse(program, side_inputs=fusion.side_inputs, composites=fusion.composites)


def fixed_inputs(inputs: Sequence[Spec], shapes: Shapes) -> tuple[Spec, ...]:
    """The inputs with these shapes, apart from a free batch."""
    batched = batched_inputs(inputs, shapes)

    def fixed(spec: Spec) -> Spec:
        shape = shapes.get(spec.name)  # sequences and maps have none
        return replace(spec, shape=(BATCH, *shape[1:]) if shape and spec.name in batched else shape)

    return tuple(map(fixed, inputs))


def batched_inputs(inputs: Sequence[Spec], shapes: Shapes) -> list[str]:
    """The inputs whose first dimension is the free batch: the first that has one, and those as long."""
    if len(inputs) == 1 and inputs[0].shape is None:  # a dense network takes samples of any rank
        return [inputs[0].name] if len(shapes.get(inputs[0].name, ())) > 1 else []
    inner = {dim for spec in inputs for dim in (spec.shape or ())[1:]} - {UNNAMED}
    free = [
        spec.name
        for spec in inputs
        if spec.shape and isinstance(spec.shape[0], str) and spec.shape[0] not in inner
    ]
    return [name for name in free if shapes[name][0] == shapes[free[0]][0]]
