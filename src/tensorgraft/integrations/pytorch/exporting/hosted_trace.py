"""A partitioned trace as the compiler's `Hosted`, which calibration and the check run on NumPy arrays."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from tensorgraft.compiler.hosted import Region
from tensorgraft.errors import InputError
from tensorgraft.integrations.pytorch.exporting.operations import is_random
from tensorgraft.integrations.pytorch.exporting.regions import (
    PartitionedTrace,
    as_tensor,
    as_traced,
    same_random_numbers,
)
from tensorgraft.integrations.pytorch.tracing.sizes import expression
from tensorgraft.integrations.pytorch.tracing.trace import value
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.runtime import foreign
from tensorgraft.runtime.variant import Spec

_HALF = (torch.float16, torch.bfloat16)


class HostedTrace:
    framework = "PyTorch"

    def __init__(self, partitioned: PartitionedTrace) -> None:
        self._division, self.cut = partitioned, partitioned.cut
        self._device = partitioned.operations.device
        self._code = partitioned.code(list(partitioned.outputs.values()))
        self.inputs: Sequence[Spec] = [partitioned.declare(*item) for item in partitioned.inputs.items()]
        self.outputs: Sequence[Spec] = [partitioned.declare(*item) for item in partitioned.outputs.items()]
        # PyTorch's own 16-bit rounding would count against an engine, and regions reorder random draws.
        nodes = partitioned.operations.nodes
        inexact = any(is_random(node) or getattr(value(node), "dtype", None) in _HALF for node in nodes)
        self.reference: Region | None = None if inexact else self.run_module

    def run(self, regions: Sequence[Region], batch: Batch) -> Batch:
        given = self._arguments(batch)
        calls = [partial(self._call, *pair) for pair in zip(regions, self.cut.models, strict=True)]
        with _exactly(self._device):
            results = self._code(calls, list(given.values()))
        return dict(zip(self._division.outputs, map(_array, results), strict=True))

    def run_module(self, batch: Batch) -> Batch:
        """The module's own Python, on copies of what it changes in place."""
        trace = self._division.trace
        given = {
            node: t.clone() if node in trace.changes else t for node, t in self._arguments(batch).items()
        }
        tensors = tuple(given.values())[: len(given) - len(trace.held)]
        state = {name: t.clone() for name, t in trace.source.named_buffers()} if trace.changes else {}
        try:
            with _exactly(self._device):
                results = torch.func.functional_call(trace.source, state, tensors)
        except Exception as error:  # the model's own code may raise anything
            raise InputError(f"The model fails on the samples: {error!r:.300}") from error
        found = {new: given[old] for old, new in trace.changes.items()}
        pairs = zip(trace.outputs, results, strict=True)
        found |= {trace.changes.get(node, node): result for node, result in pairs}
        return {name: _array(found[node]) for name, node in self._division.outputs.items()}

    def _arguments(self, batch: Batch) -> dict[fx.Node, torch.Tensor]:
        partitioned = self._division
        inputs = {
            node: as_tensor(batch[name]).to(value(node).device) for name, node in partitioned.inputs.items()
        }
        return {
            node: inputs[node] if node in inputs else partitioned.weights[node]
            for node in partitioned.trace.arguments
        }

    def host_macs(self) -> Counter[str]:
        partitioned = self._division
        firsts = (expression(dim) for node in partitioned.inputs.values() for dim in value(node).shape[:1])
        at_batch_1 = partitioned.sizes | dict.fromkeys(
            islice(filter(partitioned.sizes.__contains__, firsts), 1), 1
        )
        return partitioned.host_macs(at_batch_1)

    def to_onnx(self) -> tuple[ir.Model, Collection[str]]:
        return self._division.to_onnx()

    def _call(self, region: Region, model: ir.Model, *tensors: torch.Tensor) -> Any:
        names = (str(item.name) for item in model.graph.inputs)
        results = tuple(
            map(self._tensor, region(dict(zip(names, map(_array, tensors), strict=True))).values())
        )
        return results[0] if len(results) == 1 else results

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return as_tensor(array).to(self._device)


@contextmanager
def _exactly(device: torch.device) -> Iterator[None]:
    """As it was traced, with the same random numbers each time, and without TF32."""
    backends = torch.backends
    with ExitStack() as stack, as_traced(device), same_random_numbers(device):
        for flags in (
            (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn) if device.type == "cuda" else ()
        ):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "ieee"
        yield


def _array(tensor: torch.Tensor) -> np.ndarray:
    return foreign.host_view(tensor.detach().contiguous(), "A tensor")
