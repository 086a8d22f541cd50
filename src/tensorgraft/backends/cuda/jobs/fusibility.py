"""Conditions under which consecutive layers can be fused into one kernel."""

from collections.abc import Sequence

from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.ir.expression import Constant, Expression, Load, Parameter, loads, walk
from tensorgraft.ir.layer import Conv, InputLayer, Layer


def private(job: Job, reader: Job) -> bool:
    """Whether nothing else needs the job's output, so that it need not be stored."""
    name = job.layers[-1].output
    return name not in job.storage.ports and job.storage.program.readers[name] == [reader.layers[0]]


def feeds(job: Job, reader: Job) -> bool:
    """Whether the reader's input is the job's output, and its epilogue does not read that too."""
    name, layer = job.layers[-1].output, reader.layers[0]
    reads = isinstance(layer, InputLayer) and layer.input == name and name not in loads(layer.epilogue)
    return reads and not any(map(_supplied, (*job.layers, layer)))


def independent(jobs: Sequence[Job]) -> bool:
    """Whether no epilogue loads from a buffer that one of the jobs writes."""
    storage, layers = jobs[0].storage, [layer for job in jobs for layer in job.layers]
    written = {storage.pointer(layer.output).buffer for layer in layers}
    loaded = storage.sources(name for each in layers for name in loads(each.epilogue))
    return not any(storage.pointer(name).buffer in written for name in loaded)


def sets_flags(job: Job) -> bool:
    """Whether an epilogue tests for NaN and infinity. The Gluon kernels cannot."""
    return any(layer.output in check.tested for check in job.storage.flags for layer in job.layers)


def uses_flags(job: Job) -> bool:
    """Whether an epilogue tests for NaN and infinity or reads the outcome. Both need the row."""
    names = {layer.output for layer in job.layers}
    return any(not names.isdisjoint({*check.tested, *check.poisoned}) for check in job.storage.flags)


def races_on_flags(job: Job) -> bool:
    """Whether it would read a check's flags in the kernel that sets them, before other blocks have."""
    names = {layer.output for layer in job.layers}
    return any(names & {*check.tested} and names & check.poisoned for check in job.storage.flags)


def same_at_each_pixel(epilogue: Expression) -> bool:
    """Whether it reads only the result and constants for each channel."""
    return not any(
        isinstance(node, Load) or (isinstance(node, Constant) and node.value.ndim > 1)
        for node in walk(epilogue)
    )


def _supplied(layer: Layer) -> bool:
    """Whether its weights or constants are given at each run, and so cannot be packed another way."""
    given = isinstance(layer, Conv) and layer.supplied is not None
    return given or any(isinstance(node, Parameter) for node in walk(layer.epilogue))
