"""Every job that a program's layers could become."""

from itertools import takewhile
from typing import assert_never

from tensorgraft.backends.cuda.bit_masks import BitMask
from tensorgraft.backends.cuda.jobs import (
    attention,
    bit_masks,
    chains,
    convolutions,
    custom,
    gates,
    matmul,
    memory_bound,
    moments,
    normalisation,
    packing,
    prologues,
    recurrent,
    reductions,
    selection,
    strips,
    sums,
    tma_attention,
    tma_gemm,
    warp_specialised,
    windows,
)
from tensorgraft.backends.cuda.jobs.fusibility import races_on_flags, sets_flags
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.packing import FindSpans, IndexTokens
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.graph.custom_nodes import operator_of
from tensorgraft.ir.layer import (
    Attention,
    Composite,
    Concat,
    Conv,
    Copy,
    ExtraOutput,
    Indexed,
    Iota,
    Layer,
    Lookup,
    MatMul,
    Normalise,
    Opaque,
    Pointwise,
    Pool,
    Recurrent,
    Reduce,
    Resample,
    Take,
    kind_of,
)

# Each takes the jobs of consecutive layers, and yields fused jobs that cover the first few.
_FUSIONS = (
    chains.chains,
    strips.pooled,
    strips.expanded,
    gates.gated,
    normalisation.converted,
    normalisation.embedded,
    normalisation.gathered,
    prologues.prologues,
    tma_gemm.gated_unit,
)
_MOST_FUSED = 4
_OPAQUE = {
    "TopK": selection.top_k,
    "PaddedNMS": selection.padded_nms,
    "PaddedNonZero": selection.padded_non_zero,
    "EfficientNMS_TRT": selection.efficient_nms,
}
# Each takes a job, and yields alternatives for the same layers that use one architecture's features.
_SPECIALISED = tma_attention.tma_attention, tma_gemm.tma_gemm, warp_specialised.warp_specialised


def options(storage: Storage, target: Target) -> list[list[Job]]:
    """For each layer that needs a kernel, the jobs that start with it. A job covers consecutive layers."""
    steps = {job.layers[0]: job for each in storage.moments for job in moments.moments(storage, each)}
    covered = {layer for each in storage.moments for layer in each.layers}
    singles = [
        steps.get(layer) or _single(storage, layer, target)
        for layer in storage.program.layers
        if layer in steps or not (layer in covered or layer.output in storage.aliases.free)
    ]
    found = []
    for start, single in enumerate(singles):
        run = list(takewhile(_is_planar, singles[start : start + _MOST_FUSED]))
        fused = (job for fuse in _FUSIONS if run for job in fuse(run, target))
        jobs = [single, *(job for job in fused if not races_on_flags(job))]
        jobs += [
            other
            for job in jobs
            if not sets_flags(job)
            for offer in _SPECIALISED
            for other in offer(job, target)
        ]
        found.append([single, *filter(packing.suits_layout, jobs[1:])])
    return found


def _is_planar(job: Job) -> bool:
    """The fused kernels take no 3-D window."""
    return all(layer.window.rank == 2 for layer in job.layers if isinstance(layer, Conv | Pool))


def _opaque(storage: Storage, layer: Opaque) -> Job:
    operator = operator_of(layer.node)
    if operator is not None and operator.kernel is not None:
        return custom.custom(storage, layer, operator)
    return _OPAQUE[layer.node.op_type](storage, layer)


def _single(storage: Storage, layer: Layer, target: Target) -> Job:
    if isinstance(layer, BitMask):
        return bit_masks.bit_mask(storage, layer)
    if isinstance(layer, FindSpans | IndexTokens):
        return packing.indexing(storage, layer)
    match known := kind_of(layer):
        case Conv(depthwise=True):
            return windows.depthwise(storage, known)
        case Conv():
            return convolutions.convolution(storage, known)
        case Pool() if reductions.is_global(storage, known):
            return sums.global_pool(storage, known)
        case Pool():
            return windows.pool(storage, known)
        case Reduce():
            return reductions.reduce(storage, known)
        case MatMul():
            return matmul.matmul(storage, known)
        case Attention():
            return attention.attention(storage, known, target)
        case Recurrent():
            return recurrent.recurrence(storage, known)
        case Normalise():
            return normalisation.normalise(storage, known)
        case Pointwise() | Copy() | Resample() | Concat() | Lookup() | Take() | Iota():
            return memory_bound.pointwise(storage, known)
        case Opaque():
            return _opaque(storage, known)
        case ExtraOutput():
            raise AssertionError("it has no kernel of its own")
        case Indexed():
            return memory_bound.indexed(storage, known)
        case Composite():
            raise AssertionError("fusion puts a composite layer's steps in its place")
        case _:
            assert_never(known)
