"""Every job that a program's layers could become."""

from tensorgraft.backends.cuda.jobs import elements, products
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.layers.layer import Conv, Copy, Layer, Pointwise, Pool


def options(storage: Storage) -> list[list[Job]]:
    """For each layer that needs a kernel, the jobs that start with it. A job covers consecutive layers."""
    singles = [
        _single(storage, layer) for layer in storage.program.layers if layer.output not in storage.views
    ]
    found = [[job] for job in singles]
    for start, jobs in enumerate(found):
        for length in (2, 3):
            links = [job for job in singles[start : start + length] if isinstance(job, products.Convolution)]
            if len(links) == length and (chain := products.chain(storage, links)):
                jobs.append(chain)
    return found


def _single(storage: Storage, layer: Layer) -> Job:
    match layer:
        case Conv(depthwise=True):
            return elements.depthwise(storage, layer)
        case Conv():
            return products.convolution(storage, layer)
        case Pool():
            return elements.pool(storage, layer)
        case Pointwise() | Copy():
            return elements.pointwise(storage, layer)
    raise NotImplementedError(type(layer).__name__)
