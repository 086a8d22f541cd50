"""A trace partitioned into regions, which are exported to ONNX, and operations that stay in PyTorch."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from tensorgraft.compiler.request import Request, as_names
from tensorgraft.errors import InputError, ModelError
from tensorgraft.graph.signature import spec
from tensorgraft.integrations.pytorch.exporting.export_check import ExportCheck
from tensorgraft.integrations.pytorch.exporting.exporter import Exporter, Refused
from tensorgraft.integrations.pytorch.exporting.host import HostCode, host_code
from tensorgraft.integrations.pytorch.exporting.macs import count_macs
from tensorgraft.integrations.pytorch.exporting.operations import RETURNED_VIEW, Operations, is_random
from tensorgraft.integrations.pytorch.exporting.translate import Translator
from tensorgraft.integrations.pytorch.inductor import Compiler
from tensorgraft.integrations.pytorch.tracing.sizes import (
    GuardPrinter,
    Sizes,
    evaluate,
    expression,
    is_free,
    shape_text,
    traced_sizes,
)
from tensorgraft.integrations.pytorch.tracing.trace import Trace, value
from tensorgraft.partition.regions import Cut, Untranslatable, find_regions
from tensorgraft.partition.segmenter import Stage
from tensorgraft.runtime import foreign
from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.inputs import Shape, matches
from tensorgraft.runtime.variant import UNNAMED, Spec

Tensors = tuple[torch.Tensor, ...]
Example = Mapping[fx.Node, torch.Tensor]  # for each argument of a trace, in order

_REASONS_SHOWN = 3
_SAMPLES = 2  # the fewest that a trace holds for


class PartitionedTrace:
    """The trace was made with the `given` tensors.

    `inputs` names those that differ from call to call, by position, and `outputs` names the results that are
    tensors. All other arguments are weights.
    """

    def __init__(
        self,
        trace: Trace,
        given: Sequence[torch.Tensor],
        inputs: Mapping[int, str],
        outputs: Mapping[int, str],
        request: Request,
    ) -> None:
        self.trace, arguments = trace, (*given, *trace.held)
        self.inputs = {name: trace.arguments[position] for position, name in inputs.items()}
        self.outputs = {
            name: trace.changes.get(trace.outputs[i], trace.outputs[i]) for i, name in outputs.items()
        }
        self.outputs |= {
            f"{n}/changed": trace.changes[a] for n, a in self.inputs.items() if a in trace.changes
        }
        pairs = zip(trace.arguments, arguments, strict=True)
        self.weights = {
            node: t.detach() for position, (node, t) in enumerate(pairs) if position not in inputs
        }
        device = next((tensor.device for tensor in arguments if tensor.is_cuda), torch.device("cpu"))
        self.operations = Operations(trace, self.weights, device)
        self.sizes = traced_sizes([value(node).shape for node in self.inputs.values()])
        self._request, self._nodes = request, self.operations.host_nodes()
        self._names = {node: name for name, node in (*reversed(self.outputs.items()), *self.inputs.items())}
        self.misexported: dict[int, str] = {}
        self._export(dict(zip(trace.arguments, arguments, strict=True)))
        self._translator = Translator(self.operations, self._exported, self._names, self.sizes)
        self.cut = self._find_cut()

    def holds(self, shapes: Sequence[Shape]) -> bool:
        """Whether the trace and its ONNX form are right for these shapes, with free sizes raised to 2."""
        expected = (
            tuple(UNNAMED if is_free(dim) else int(expression(dim)) for dim in value(node).shape)
            for node in self.inputs.values()
        )
        by_name = dict(zip(self.inputs, shapes, strict=True))
        return all(map(matches, shapes, expected)) and self.conditions.broken_by(by_name) is None

    def declare(self, name: str, node: fx.Node) -> Spec:
        return replace(spec(self._translator.declare(node)), name=name)

    def leave_region(self, number: int, reason: str) -> None:
        """Partition again, with the operations of this region kept in PyTorch."""
        region = [stage.nodes for stage in self.cut.stages if stage.compiled][number]
        self._leave(dict.fromkeys(region, reason))
        self.cut = self._find_cut()

    def left(self) -> list[int]:
        """The operations that PyTorch runs."""
        return [index for stage in self.cut.stages if not stage.compiled for index in stage.nodes]

    def host_macs(self, sizes: Sizes) -> Counter[str]:
        return count_macs((self.operations.nodes[index] for index in self.left()), sizes)

    def code(self, wanted: Any, compiler: Compiler | None = None) -> HostCode:
        def nodes(values: Sequence[ir.Value]) -> list[fx.Node]:
            return [self._translator.nodes[str(item.name)] for item in values]

        ports = [(nodes(model.graph.inputs), nodes(model.graph.outputs)) for model in self.cut.models]
        return host_code(self.operations, self.cut.stages, ports, wanted, compiler)

    def kept_weights(self) -> list[int]:
        """The places of the arguments that the regions have copies of."""
        compiled = (index for stage in self.cut.stages if stage.compiled for index in stage.nodes)
        kept = self.operations.constants_behind(self.operations.members(compiled))
        return [place for place, node in enumerate(self.trace.arguments) if node in kept]

    def to_onnx(self) -> tuple[ir.Model, Collection[str]]:
        """The whole trace as ONNX, and the names of the nodes that stand for PyTorch's operations."""
        operations, everything = self.operations, range(len(self._nodes))
        if not set(self.trace.changes) <= set(self.inputs.values()):
            raise ModelError("it changes its own buffers")
        random = {i: "it draws random numbers" for i in everything if is_random(operations.nodes[i])}
        try:
            if faults := random | self.misexported:
                raise Refused(faults)
            translator = self._translator
            if any(node.reason for node in self._nodes):
                exported = Exporter(operations, self.weights, self.sizes).export(everything)
                translator = Translator(operations, exported, self._names, self.sizes)
            model = translator.extract(operations.members(everything), self.outputs, [*self.inputs.values()])
        except Refused as error:
            reasons = {self._nodes[index].op: why for index, why in error.reasons.items()}
            shown = islice(reasons.items(), _REASONS_SHOWN)
            raise ModelError("; ".join(f"it uses {op}, and {why}" for op, why in shown)) from None
        except Untranslatable as error:
            raise ModelError(str(error)) from None
        left = {index for index in self.left() if self._nodes[index].reason != RETURNED_VIEW}
        return model, {name for name, index in translator.owners.items() if index in left}

    def _leave(self, reasons: Mapping[int, str]) -> None:
        self._nodes = [
            replace(node, reason=reasons.get(i, node.reason)) for i, node in enumerate(self._nodes)
        ]

    def _export(self, example: Example) -> None:
        """Export all operations that have no reason to stay, until the exporter gets all of them right."""
        exporter = Exporter(self.operations, self.weights, self.sizes)
        while True:
            try:
                self._exported = exporter.export([i for i, node in enumerate(self._nodes) if not node.reason])
            except Refused as error:
                faults = error.reasons
            else:
                self._settle_conditions(example)
                if self._request.check is False or not (faults := self._check_export(exporter, example)):
                    return
            self.misexported |= faults
            self._leave(faults)

    def _find_cut(self) -> Cut:
        return find_regions(
            self._nodes,
            self._translator.region,
            min_segment_size=self._request.min_segment_size,
            exclude_ops=as_names(self._request.exclude_ops),
            exclude_nodes=as_names(self._request.exclude_nodes),
        )

    def _settle_conditions(self, example: Example) -> None:
        traced = {name: value(node).shape for name, node in self.inputs.items()}
        printer = GuardPrinter(list(traced.values()), [shape_text(*pair) for pair in traced.items()])
        self.conditions = Conditions([*printer.assumptions(), *self._exported.assumptions(printer)])
        shapes = [tuple(example[node].shape) for node in self.inputs.values()]
        if not self.holds(shapes):
            raise InputError(f"The example inputs have the shapes {shapes}, which the model does not take.")

    def _check_export(self, exporter: Exporter, example: Example) -> Mapping[int, str]:
        """Check the export on the example's first samples, or on all if the model does not run on those."""
        sizes, shapes = self.sizes, [value(node).shape for node in self.inputs.values()]
        few = {**sizes, **{s: _SAMPLES for dims in shapes if dims and (s := expression(dims[0])) in sizes}}
        fits = few != sizes and self.holds([evaluate(dims, few) for dims in shapes])
        check = ExportCheck(self.operations, self._exported, exporter.constant)
        return check.wrong(self._export_inputs(example), (few, sizes) if fits else (sizes,))

    def _export_inputs(self, example: Example) -> Sequence[torch.Tensor]:
        """Values for the export's inputs. If PyTorch computes some of them, the whole trace is run."""
        wanted, device = list(self._exported.inputs), self.operations.device
        if all(node in example for node in wanted):
            return [example[node].detach() for node in wanted]
        everything = Stage(tuple(range(len(self.operations.nodes))), compiled=False)
        code = host_code(self.operations, [everything], [], wanted)
        with as_traced(device), same_random_numbers(device):
            return [tensor.detach() for tensor in code([], list(example.values()))]


def as_tensor(array: Any) -> torch.Tensor:
    return foreign.like(torch.empty(0), np.asarray(array))


@contextmanager
def as_traced(device: torch.device) -> Iterator[None]:
    """No gradients, and no autocast: the trace already contains autocast's casts."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Fork the generators, so that trial runs draw the same numbers and the user's are not advanced."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
