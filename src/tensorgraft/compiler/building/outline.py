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
from tensorgraft.graph.bounding.sources import source_of
from tensorgraft.graph.long_top_k import split_long_top_k
from tensorgraft.graph.masked_rows import with_masks_applied_last
from tensorgraft.graph.masked_writes import with_masked_writes_as_choices
from tensorgraft.graph.names import names_of
from tensorgraft.graph.random_numbers import with_numbers_from_seeds
from tensorgraft.graph.signature import signature
from tensorgraft.graph.specialise import specialise
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.ir.lowering import lower
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.ir.program import Program
from tensorgraft.partition.free_sizes import PRODUCTS, Specialised, with_free_sizes
from tensorgraft.partition.onnx import Part, Partition, partition
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.shapes.dim import BATCH, NotFixed
from tensorgraft.shapes.guards import fix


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
    specialised = partial(with_free_sizes, model, cut=cut, host_is_costly=not backend.runs_on_host)
    free = partial(SymbolicInputs.of, specs, shapes, options.ranges, fixed_batch=options.fixed_batch)
    found = plain = specialised(free)
    if not backend.runs_on_host and not standard:
        found = _with_counts_on_device(plain, options, cut)
        if _fixed_batch_may_help(found):
            plainer = specialised(partial(_with_batch_fixed, free))
            other = _with_counts_on_device(plainer, options, cut)
            if _host_products(other.partition) < _host_products(found.partition):
                plain, found, free = plainer, other, partial(_with_batch_fixed, free)
        found = _respecialised(found, read_back.with_sizes_read_back(found.model, found.inputs.scope), cut)
        found = _with_only_seeds_on_host(found, options, cut)
        if not read_back.is_unguarded(found.inputs.scope):
            found = _with_counts_on_device(specialised(free), options, cut)
            found = _with_only_seeds_on_host(found, options, cut)
        compiled = (node for part in found.partition.parts if part.compiled for node in part.nodes)
        if split_long_top_k(found.model, compiled):
            found = replace(found, partition=cut(found.model))
    segments = tuple(
        (part, _program(part, backend.fusion)) for part in found.partition.parts if part.compiled
    )
    return Outline(found.model, found.inputs, backend, found.partition, segments, plain.model)


def _with_counts_on_device(
    found: Specialised, options: Options, cut: Callable[[ir.Model], Partition]
) -> Specialised:
    """NonZero, NMS and what follows them at their upper bounds, if that leaves less to the host."""
    is_excluded = partial(_is_excluded, options)
    if not any(map(is_excluded, found.model.graph)):
        for rewrite in with_masked_writes_as_choices, with_masks_applied_last:
            found = _respecialised(found, rewrite(found.model), cut)
    if (padded := bounded(found.model, is_excluded)) is None:
        return found
    old, new = found.partition, cut(padded)
    better = len(new.fallbacks) < len(old.fallbacks) and _host_trips(new) <= max(_host_trips(old), 1)
    return replace(found, model=padded, partition=new) if better else found


def _fixed_batch_may_help(found: Specialised) -> bool:
    """Counts have bounds only under fixed shapes. A convolution or a GEMM on the host is worth that price."""
    only_batch = [symbol.name for symbol in found.inputs.free] == [BATCH]
    return (
        only_batch and _host_products(found.partition) > 0 and any(map(source_of, found.partition.refusals))
    )


def _with_batch_fixed(make_inputs: Callable[[], SymbolicInputs]) -> SymbolicInputs:
    inputs = make_inputs()
    batch = (symbol for symbol in inputs.free if symbol.name == BATCH)
    fix(batch, "sizes that depend on the data need a bound, or their layers would run on the host")
    return inputs


def _host_products(cut: Partition) -> int:
    return sum(fallback.op in PRODUCTS for fallback in cut.fallbacks)


def _with_only_seeds_on_host(
    found: Specialised, options: Options, cut: Callable[[ir.Model], Partition]
) -> Specialised:
    if any(_is_excluded(options, node) for node in found.model.graph):
        return found
    return _respecialised(found, with_numbers_from_seeds(found.model), cut)


def _is_excluded(options: Options, node: ir.Node) -> bool:
    return node.op_type in options.exclude_ops or not names_of(node).isdisjoint(options.exclude_nodes)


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
