"""A frozen graph partitioned into regions, which are converted to ONNX, and ops that stay in TensorFlow."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.compiler.building.describe import host_macs
from tensorgraft.compiler.request import Request, as_names
from tensorgraft.errors import InputError, ModelError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.probe import Probe
from tensorgraft.frontends.tensorflow.quiet import tf
from tensorgraft.frontends.tensorflow.translate import NoOnnxForm, is_known, translate
from tensorgraft.graph.editor import Names
from tensorgraft.partition.regions import HostNode, Translation, Untranslatable, find_regions
from tensorgraft.runtime.inputs import shapes_of

_WEIGHTLESS = ("Identity", "Snapshot", "StopGradient")
_MULTIPLYING = re.compile("Conv|MatMul|Einsum|LSTM|GRU|RNN|While$|If$")
Ports = dict[str, str]


class PartitionedGraph:
    """`names` gives each tensor that passes between stages one name: the user's, if it has one."""

    def __init__(self, frozen: Frozen, probe: Probe, request: Request) -> None:
        self.frozen, self._probe = frozen, probe
        self._ops = _computing(frozen.graph.get_operations())
        self._index = {op.name: index for index, op in enumerate(self._ops)}
        fresh = Names([*frozen.inputs, *frozen.outputs]).fresh
        own = {tensor: name for name, tensor in reversed([*frozen.outputs.items()])}
        self.names = {t.name: own.get(t.name) or fresh(t.name) for op in self._ops for t in op.outputs}
        self.names |= {tensor: name for name, tensor in frozen.inputs.items()}
        self.cut = find_regions(
            list(map(self._host_node, self._ops)),
            self._region,
            min_segment_size=request.min_segment_size,
            exclude_ops=as_names(request.exclude_ops),
            exclude_nodes=as_names(request.exclude_nodes),
        )

    def ports(self, indices: Iterable[int]) -> tuple[Ports, Ports]:
        """The tensors that these ops take from the rest of the graph, and those they give it."""
        ops = [self._ops[index] for index in indices]
        inside, results = set(ops), set(self.frozen.outputs.values())
        taken = (t.name for op in ops for t in op.inputs if t.op not in inside and t.name in self.names)
        given = (t.name for op in ops for t in op.outputs if t.name in results or set(t.consumers()) - inside)
        return {self.names[name]: name for name in taken}, {self.names[name]: name for name in given}

    def host_macs(self) -> Counter[str]:
        """Of the ops that TensorFlow keeps, each counted in its own ONNX form. One without counts as none."""
        macs: Counter[str] = Counter()
        for index in (index for stage in self.cut.stages if not stage.compiled for index in stage.nodes):
            if _MULTIPLYING.search(self._ops[index].type):
                with suppress(Untranslatable, ModelError, InputError):
                    macs += host_macs(self._region([index]).specialised().model.graph)
        return macs

    def _host_node(self, op: Any) -> HostNode:
        sources = {self._index[t.op.name] for t in op.inputs if t.op.name in self._index}
        reason = None
        if not is_known(op.type):
            reason = "it has no ONNX form"
        elif odd := [t.dtype.name for t in (*op.inputs, *op.outputs) if not _is_plain(t.dtype)]:
            reason = f"it works on {odd[0]} tensors"
        return HostNode(op.name, op.type, sorted(sources), reason, int(op.type not in _WEIGHTLESS))

    def _region(self, indices: Sequence[int]) -> Translation:
        try:
            model, owners = self._translate(indices)
        except NoOnnxForm as error:
            raise self._blame(indices, str(error)) from error
        shapes = shapes_of(self._probe.values(self.ports(indices)[0]))
        return Translation(model, shapes, {name: self._index.get(op, -1) for name, op in owners.items()})

    def _translate(self, indices: Sequence[int]) -> tuple[ir.Model, dict[str, str]]:
        inputs, outputs = self.ports(indices)
        # After an op that TensorFlow knows nothing about, only a run tells the rank.
        ranks = {
            name: [None] * np.ndim(value)
            for name, value in self._probe.values(inputs).items()
            if self.frozen.tensor(inputs[name]).shape.rank is None
        }
        model, owners = translate(self.frozen.part(inputs, outputs, ranks))
        self._probe.verify(model, inputs, outputs)
        return model, owners

    def _blame(self, indices: Sequence[int], why: str) -> Untranslatable:
        """The ops that fail alone for the same reason as the first that does, or else all of them."""
        faults = {}
        for index in indices if len(indices) > 1 else ():
            try:
                self._translate([index])
            except NoOnnxForm as error:
                faults[index] = str(error)
        why = next(iter(faults.values()), why)
        return Untranslatable(why, [index for index, fault in faults.items() if fault == why] or indices)


def _computing(ops: Sequence[Any]) -> list[Any]:
    """The ops that are neither inputs nor constants. TensorFlow imports a graph in running order."""
    return [op for op in ops if op.type not in ("Placeholder", "Const")]


def _is_plain(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype == tf.bool)
