"""Every job that a program's layers could become."""

from tensorgraft.backends.cuda.jobs import chains, convolutions, matmul, reductions, streaming, windows
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.layers.layer import Conv, Layer, MatMul, Pool, Reduce


def options(storage: Storage) -> list[list[Job]]:
    """For each layer that needs a kernel, the jobs that start with it. A job covers consecutive layers."""
    layers = [layer for layer in storage.program.layers if layer.output not in storage.aliases.free]
    singles = [_single(storage, layer) for layer in layers]
    found = [[job] for job in singles]
    for start, jobs in enumerate(found):
        for length in (2, 3):
            links = [
                job for job in singles[start : start + length] if isinstance(job, convolutions.Convolution)
            ]
            if len(links) == length and (chain := chains.chain(storage, links)):
                jobs.append(chain)
    return found


def _single(storage: Storage, layer: Layer) -> Job:
    match layer:
        case Conv(depthwise=True):
            return windows.depthwise(storage, layer)
        case Conv():
            return convolutions.convolution(storage, layer)
        case Pool() if reductions.is_global(storage, layer):
            return reductions.global_pool(storage, layer)
        case Pool():
            return windows.pool(storage, layer)
        case Reduce():
            return reductions.reduce(storage, layer)
        case MatMul():
            return matmul.matmul(storage, layer)
    return streaming.pointwise(storage, layer)
