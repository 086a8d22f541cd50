"""The jobs that compute a program, in running order."""

from collections.abc import Iterator
from typing import assert_never

from tensorgraft.backends.cpu.jobs import movement, winograd
from tensorgraft.backends.cpu.jobs.attention import AttentionJob
from tensorgraft.backends.cpu.jobs.bands import banded
from tensorgraft.backends.cpu.jobs.convolution import Convolution
from tensorgraft.backends.cpu.jobs.depthwise import Depthwise
from tensorgraft.backends.cpu.jobs.indexed import IndexCheck, IndexedJob
from tensorgraft.backends.cpu.jobs.job import Job
from tensorgraft.backends.cpu.jobs.pools import Pooling
from tensorgraft.backends.cpu.jobs.products import BatchedGemm
from tensorgraft.backends.cpu.jobs.reductions import Normalisation, Reduction
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.ir import layer as kinds
from tensorgraft.ir.passes.index_checks import unchecked
from tensorgraft.shapes.dim import Values, evaluate


def jobs(storage: Storage, at: Values) -> list[Job]:
    """Where there is a choice, it is the fastest by the cost model at these sizes."""
    layers = (layer for layer in storage.program.layers if layer.output not in storage.aliases.free)
    return banded([job for layer in layers for job in _jobs(storage, layer, at)], at)


def cycles(job: Job, at: Values) -> int:
    tiling = job.tiling
    rows, columns = tiling.granules, 100 * tiling.columns - tiling.column_slack
    column = tiling.column_cycles + rows * tiling.cell_cycles
    return evaluate(rows * tiling.row_cycles + columns * column // 100, at)


def _jobs(storage: Storage, layer: kinds.Layer, at: Values) -> Iterator[Job]:
    yield from (IndexCheck(storage, layer, *indices) for indices in unchecked(layer))
    match known := kinds.kind_of(layer):
        case kinds.Conv() if known.depthwise and known.window.rank == 2:
            yield Depthwise(storage, known)
        case kinds.Conv():
            yield min(
                [Convolution(storage, known), *winograd.variants(storage, known)],
                key=lambda job: cycles(job, at),
            )
        case kinds.Pool():
            yield Pooling(storage, known)
        case kinds.Pointwise():
            yield movement.PointwiseJob(storage, known)
        case kinds.Iota():
            yield movement.IotaJob(storage, known)
        case kinds.Lookup():
            yield movement.LookupJob(storage, known)
        case kinds.Copy():
            yield movement.CopyJob(storage, known)
        case kinds.Resample():
            yield movement.ResampleJob(storage, known)
        case kinds.Take():
            yield movement.TakeJob(storage, known)
        case kinds.Concat():
            yield from (movement.ConcatPart(storage, known, number) for number in range(len(known.inputs)))
        case kinds.Reduce():
            yield Reduction(storage, known)
        case kinds.Normalise():
            yield Normalisation(storage, known)
        case kinds.MatMul():
            yield BatchedGemm(storage, known)
        case kinds.Attention():
            yield AttentionJob(storage, known)
        case kinds.Indexed():
            yield IndexedJob(storage, known)
        case kinds.Recurrent() | kinds.Opaque() | kinds.ExtraOutput():
            raise AssertionError("the backend leaves their nodes to the host")
        case kinds.Composite():
            raise AssertionError("fusion puts a composite layer's steps in its place")
        case _:
            assert_never(known)
