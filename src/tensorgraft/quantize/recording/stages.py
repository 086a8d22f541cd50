"""Running a model a few nodes at a time, so that the values to record need not all exist at once.

A free batch is cut into pieces anyway. This is for fixed batches, and for samples that are large alone.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from tensorgraft.graph import serialise
from tensorgraft.graph.nodes import reads, writes
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.runtime import host

STAGE_BYTES = 1 << 30  # of wanted values


@dataclass(frozen=True)
class _Stage:
    session: host.Session
    inputs: Sequence[str]
    outputs: Sequence[str]
    spent: Collection[str]  # the values that no later stage reads


class Stages:
    def __init__(self, model: ir.Model, wanted: Collection[str], *, serial: bool = False) -> None:
        model = model.clone()
        nodes = list(model.graph)
        last_reader = {value: place for place, node in enumerate(nodes) for value in reads(node)}
        cuts = [0, *_cuts(nodes, last_reader, wanted), len(nodes)]
        for node in nodes:
            for value in writes(node):
                value.shape = None  # a declared one may be wrong, which ONNX Runtime refuses in an input
        self._wanted, self._stages = wanted, list[_Stage]()
        for start, end in pairwise(cuts):
            written = dict.fromkeys(value for node in nodes[start:end] for value in writes(node))
            read = dict.fromkeys(value for node in nodes[start:end] for value in reads(node))
            inputs = [x for x in read if x not in written and not x.is_initializer()]
            if outputs := [x for x in written if x.name in wanted or last_reader.get(x, 0) >= end]:
                part = serialise.extract(model, nodes[start:end], inputs, outputs)
                spent = [str(x.name) for x in (*inputs, *outputs) if last_reader.get(x, 0) < end]
                # Each session's arena would keep its own peak.
                session = host.session(part, arena=len(cuts) == 2, serial=serial)
                self._stages.append(_Stage(session, part.inputs, part.outputs, spent))

    def __len__(self) -> int:
        return len(self._stages)

    def run(self, batch: Batch) -> Iterator[Batch]:
        """The wanted values of each stage in turn."""
        values = dict(batch)
        for stage in self._stages:
            feeds = {name: values[name] for name in stage.inputs}
            values.update(zip(stage.outputs, stage.session.run(feeds, stage.outputs), strict=True))
            yield {name: values[name] for name in stage.outputs if name in self._wanted}
            for name in stage.spent:
                del values[name]


def _cuts(
    nodes: Sequence[ir.Node], last_reader: dict[ir.Value, int], wanted: Collection[str]
) -> Iterator[int]:
    """The places where stages end. Only tensors of a known type can pass between two."""
    nbytes = earliest = 0
    for place, node in enumerate(nodes):
        if nbytes >= STAGE_BYTES and place > earliest:
            yield place
            nbytes = 0
        for value in writes(node):
            if not isinstance(value.type, ir.TensorType):
                earliest = max(earliest, last_reader.get(value, 0))
            elif value.name in wanted:
                elements = math.prod(size for size in value.shape or () if isinstance(size, int))
                nbytes += int(elements * value.type.dtype.itemsize)
