"""The job of an `Opaque` layer: one launch with one tactic, on contiguous tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorgraft.backends.cuda.arguments import Packed, Stored, Tactic
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.graph import custom_nodes
from tensorgraft.ir.layer import ExtraOutput, Opaque
from tensorgraft.ir.operators.table import dims
from tensorgraft.shapes.dim import Dim, Values, product, shape_at


@dataclass(frozen=True, eq=False, kw_only=True)
class OpaqueJob(Job):
    """It has a block for each of its `rows`."""

    tactic: Tactic
    timed = False  # it has no choice to make, and noise could be a bad index to it

    def tactics(self, target: Target) -> list[Tactic]:
        return [self.tactic]

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(self.rows, 1, 1)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        return self.microseconds(cost.memory_bound(tactic, 1024, 1024, 1), tactic, at, target)


def job(
    storage: Storage, layer: Opaque, kernel: str, arguments: NamedTuple, blocks: Dim, tactic: Tactic
) -> Job:
    def workload(at: Values) -> str:
        tensors = (storage.program.tensors[name] for name in layer.reads)
        return f"{layer.node.op_type} {', '.join(f'{t.dtype} {shape_at(t.shape, at)}' for t in tensors)}"

    return OpaqueJob(
        kernel=kernel,
        storage=storage,
        layers=(layer,),
        arguments=arguments,
        rows=blocks,
        workload=workload,
        tactic=tactic,
    )


def inputs(storage: Storage, layer: Opaque) -> list[Stored | Packed | None]:
    """A pointer for each of the node's inputs, or None where it leaves one out."""
    return [
        storage.pointer(name)
        if name
        else None
        if array is None
        else Packed(np.array(array, ndmin=1, order="C"))
        for name, array in zip(layer.inputs, layer.constants, strict=True)
    ]


def outputs(storage: Storage, layer: Opaque) -> list[Stored]:
    """A pointer for each output of the node's operator. One that nothing reads goes to scratch memory."""
    node, readers = layer.node, storage.program.readers[layer.output]
    names = {0: layer.output} | {x.index: x.output for x in readers if isinstance(x, ExtraOutput)}
    types: list[tuple[Any, Any]] = [(dims(x), x.dtype and x.dtype.numpy()) for x in node.outputs]
    if operator := custom_nodes.operator_of(node):  # the node may leave out the last ones
        found = operator.output_types(custom_nodes.input_types(node), custom_nodes.attributes(node))
        types = [(each.shape, each.dtype) for each in found]
    return [
        storage.pointer(names[index]) if index in names else storage.scratch(product(shape), dtype)
        for index, (shape, dtype) in enumerate(types)
    ]
