"""A model cut into fused segments for a range of shapes, before any precision is chosen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from tensorgraft.backends.base import Backend, FusionPolicy
from tensorgraft.compiler.building.options import Options
from tensorgraft.errors import InputError
from tensorgraft.graph import read_back
from tensorgraft.graph.bounding.bound import bounded
from tensorgraft.graph.long_top_k import split_long_top_k
from tensorgraft.graph.masked_rows import with_masks_applied_last
from tensorgraft.graph.names import names_of
from tensorgraft.graph.signature import signature
from tensorgraft.graph.specialise import specialise
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.ir.lowering import lower
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.ir.program import Program
from tensorgraft.partition.free_sizes import Specialised, with_free_sizes
from tensorgraft.partition.onnx import Part, Partition, partition
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.shapes.dim import NotFixed


@dataclass(frozen=True, eq=False)
class Outline:
    model: ir.Model  # specialised
    inputs: SymbolicInputs
    backend: Backend
    partition: Partition
    segments: tuple[tuple[Part, Program], ...]
    unpadded: ir.Model  # `model` as it was before sizes that depend on the data were given bounds


def outline(
    model: ir.Model, options: Options, backend: Backend, shapes: Shapes, *, standard: bool = False
) -> Outline:
    """A `standard` one adds none of our own operators to the model."""
    specs = signature(model)[0]
    cut = partial(
        partition,
        min_segment_size=options.min_segment_size,
        exclude_ops=options.exclude_ops,
        exclude_nodes=options.exclude_nodes,
        declines=backend.declines,
    )
    specialised = partial(
        with_free_sizes,
        model,
        partial(SymbolicInputs.of, specs, shapes, options.ranges, fixed_batch=options.fixed_batch),
        cut,
        host_is_costly=not backend.runs_on_host,
    )
    found = specialised()
    unpadded = found.model
    if not backend.runs_on_host and not standard:
        found = _with_counts_on_device(found, options, cut)
        found = _respecialised(found, read_back.with_sizes_read_back(found.model, found.inputs.scope), cut)
        if not read_back.is_unguarded(found.inputs.scope):
            found = _with_counts_on_device(specialised(), options, cut)
        compiled = (node for part in found.partition.parts if part.compiled for node in part.nodes)
        if split_long_top_k(found.model, compiled):
            found = replace(found, partition=cut(found.model))
    segments = tuple(
        (part, _program(part, backend.fusion)) for part in found.partition.parts if part.compiled
    )
    return Outline(found.model, found.inputs, backend, found.partition, segments, unpadded)


def _with_counts_on_device(
    found: Specialised, options: Options, cut: Callable[[ir.Model], Partition]
) -> Specialised:
    """NonZero, NMS and what follows them at their upper bounds, if that leaves less to the host."""

    def is_excluded(node: ir.Node) -> bool:
        return node.op_type in options.exclude_ops or not names_of(node).isdisjoint(options.exclude_nodes)

    if not any(map(is_excluded, found.model.graph)):
        found = _respecialised(found, with_masks_applied_last(found.model), cut)
    if (padded := bounded(found.model, is_excluded)) is None:
        return found
    old, new = found.partition, cut(padded)
    better = len(new.fallbacks) < len(old.fallbacks) and _host_trips(new) <= max(_host_trips(old), 1)
    return replace(found, model=padded, partition=new) if better else found


def _respecialised(
    found: Specialised, rewritten: ir.Model | None, cut: Callable[[ir.Model], Partition]
) -> Specialised:
    if rewritten is None:
        return found
    try:
        model = specialise(rewritten, found.inputs.shapes)
    except (InputError, NotFixed):
        return found
    return replace(found, model=model, partition=cut(model))


def _host_trips(cut: Partition) -> int:
    return sum(not part.compiled for part in cut.parts)


def _program(part: Part, fusion: FusionPolicy) -> Program:
    program = lower(part.nodes, part.inputs, part.outputs)
    return fuse(program, side_inputs=fusion.side_inputs, composites=fusion.composites)
