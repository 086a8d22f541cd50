"""A model cut into fused segments for a range of shapes, before any precision is chosen."""

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from tensorgraft.backends.base import Backend, FusionPolicy
from tensorgraft.compiler.building.options import Options
from tensorgraft.graph.signature import signature
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.ir.lowering import lower
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.ir.program import Program
from tensorgraft.partition.free_sizes import with_free_sizes
from tensorgraft.partition.onnx import Part, Partition, partition
from tensorgraft.runtime.inputs import Shapes


@dataclass(frozen=True, eq=False)
class Outline:
    model: ir.Model  # specialised
    inputs: SymbolicInputs
    backend: Backend
    partition: Partition
    segments: tuple[tuple[Part, Program], ...]


def outline(model: ir.Model, options: Options, backend: Backend, shapes: Shapes) -> Outline:
    specs = signature(model)[0]
    found = with_free_sizes(
        model,
        partial(SymbolicInputs.of, specs, shapes, options.ranges, fixed_batch=options.fixed_batch),
        partial(
            partition,
            min_segment_size=options.min_segment_size,
            exclude_ops=options.exclude_ops,
            exclude_nodes=options.exclude_nodes,
            declines=backend.declines,
        ),
        host_is_costly=not backend.runs_on_host,
    )
    segments = tuple(
        (part, _program(part, backend.fusion)) for part in found.partition.parts if part.compiled
    )
    return Outline(found.model, found.inputs, backend, found.partition, segments)


def _program(part: Part, fusion: FusionPolicy) -> Program:
    program = lower(part.nodes, part.inputs, part.outputs)
    return fuse(program, side_inputs=fusion.side_inputs, composites=fusion.composites)
