"""A trace divided between regions, which have an ONNX form, and PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from tensorgraft.compiler.hosted import Region
from tensorgraft.compiler.request import Request, as_names
from tensorgraft.errors import InputError
from tensorgraft.graph.signature import spec
from tensorgraft.integrations.pytorch.exporter import Exporter
from tensorgraft.integrations.pytorch.host import host_code
from tensorgraft.integrations.pytorch.operations import Operations
from tensorgraft.integrations.pytorch.probe import Probe
from tensorgraft.integrations.pytorch.sizes import (
    Sizes,
    Speller,
    evaluate,
    expression,
    is_free,
    spell,
    traced_sizes,
)
from tensorgraft.integrations.pytorch.trace import Trace, value
from tensorgraft.integrations.pytorch.translate import Translator
from tensorgraft.partition.regions import Cut, Untranslatable, find_regions
from tensorgraft.partition.segmenter import Stage
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.runtime import foreign
from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.inputs import UNNAMED, Shape, matches
from tensorgraft.runtime.variant import Spec

Tensors = tuple[torch.Tensor, ...]
Example = Mapping[fx.Node, torch.Tensor]  # for each argument of a trace, in order

_SAMPLES = 2  # the fewest that a trace holds for


class Division:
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
        self.cut = self._find_cut(dict(zip(trace.arguments, arguments, strict=True)), request)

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

    def code(self, wanted: Any) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        def nodes(values: Sequence[ir.Value]) -> list[fx.Node]:
            return [self._translator.nodes[str(item.name)] for item in values]

        ports = [(nodes(model.graph.inputs), nodes(model.graph.outputs)) for model in self.cut.models]
        return host_code(self.operations, self.cut.stages, ports, wanted)

    def kept_weights(self) -> list[int]:
        """The places of the arguments that the regions have copies of."""
        compiled = (index for stage in self.cut.stages if stage.compiled for index in stage.nodes)
        kept = self.operations.constants_behind(self.operations.members(compiled))
        return [place for place, node in enumerate(self.trace.arguments) if node in kept]

    def _find_cut(self, example: Example, request: Request) -> Cut:
        sizes = traced_sizes([value(node).shape for node in self.inputs.values()])
        nodes, exporter = self.operations.host_nodes(), Exporter(self.operations, self.weights, sizes)
        while True:
            try:
                self._exported = exporter.export([i for i, node in enumerate(nodes) if not node.reason])
                self._settle_conditions(example)
                if request.check is not False and (wrong := self._exported_wrongly(exporter, example, sizes)):
                    raise Untranslatable("its ONNX form gives other answers than PyTorch", wrong)
                break
            except Untranslatable as error:
                nodes = [
                    replace(n, reason=str(error)) if i in error.nodes else n for i, n in enumerate(nodes)
                ]
        names = {node: name for name, node in (*reversed(self.outputs.items()), *self.inputs.items())}
        self._translator = Translator(self.operations, self._exported, names, sizes)
        return find_regions(
            nodes,
            self._translator.region,
            min_segment_size=request.min_segment_size,
            exclude_ops=as_names(request.exclude_ops),
            exclude_nodes=as_names(request.exclude_nodes),
        )

    def _settle_conditions(self, example: Example) -> None:
        traced = {name: value(node).shape for name, node in self.inputs.items()}
        speller = Speller(list(traced.values()), [spell(*pair) for pair in traced.items()])
        self.conditions = Conditions([*speller.assumptions(), *self._exported.assumptions(speller)])
        shapes = [tuple(example[node].shape) for node in self.inputs.values()]
        if not self.holds(shapes):
            raise InputError(f"The example inputs have the shapes {shapes}, which the model does not take.")

    def _exported_wrongly(self, exporter: Exporter, example: Example, sizes: Sizes) -> list[int]:
        """Tried on the first samples of the example, or on all of it if the model does not run on those."""
        shapes = [value(node).shape for node in self.inputs.values()]
        few = {**sizes, **{s: _SAMPLES for dims in shapes if dims and (s := expression(dims[0])) in sizes}}
        fits = few != sizes and self.holds([evaluate(dims, few) for dims in shapes])
        probe = Probe(self.operations, self._exported, exporter.constant)
        return probe.wrong(self._export_inputs(example), (few, sizes) if fits else (sizes,))

    def _export_inputs(self, example: Example) -> Sequence[torch.Tensor]:
        """Some may be results of operations that stay in PyTorch, and then all of the trace is run."""
        wanted, device = list(self._exported.inputs), self.operations.device
        if all(node in example for node in wanted):
            return [example[node].detach() for node in wanted]
        everything = Stage(tuple(range(len(self.operations.nodes))), compiled=False)
        code = host_code(self.operations, [everything], [], wanted)
        with as_traced(device), same_random_numbers(device):
            return [tensor.detach() for tensor in code([], list(example.values()))]

    def to_onnx(self) -> ir.Model | None:
        members = self.operations.members(range(len(self.operations.nodes)))
        if not set(self._exported.inputs) <= set(self.inputs.values()):
            return None
        try:
            return self._translator.extract(members, self.outputs, list(self.inputs.values()))
        except Untranslatable:
            return None


class HostedTrace:
    """A division as the compiler's `Hosted`: it runs on NumPy arrays, for calibration and the check."""

    framework = "PyTorch"

    def __init__(self, division: Division) -> None:
        self._division, self.cut = division, division.cut
        self._device = division.operations.device
        self._code = division.code(list(division.outputs.values()))
        self.inputs: Sequence[Spec] = [division.declare(*item) for item in division.inputs.items()]
        self.outputs: Sequence[Spec] = [division.declare(*item) for item in division.outputs.items()]

    def run(self, regions: Sequence[Region], batch: Batch) -> Batch:
        division = self._division
        given = division.weights | {node: self._tensor(batch[name]) for name, node in division.inputs.items()}
        calls = [partial(self._call, *pair) for pair in zip(regions, self.cut.models, strict=True)]
        with as_traced(self._device), same_random_numbers(self._device):
            results = self._code(calls, [given[node] for node in division.trace.arguments])
        return dict(zip(division.outputs, map(_array, results), strict=True))

    def to_onnx(self) -> ir.Model | None:
        return self._division.to_onnx()

    def _call(self, region: Region, model: ir.Model, *tensors: torch.Tensor) -> Any:
        names = (str(item.name) for item in model.graph.inputs)
        results = tuple(
            map(self._tensor, region(dict(zip(names, map(_array, tensors), strict=True))).values())
        )
        return results[0] if len(results) == 1 else results

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return as_tensor(array).to(self._device)


def as_tensor(array: Any) -> torch.Tensor:
    return foreign.like(torch.empty(0), np.asarray(array))


@contextmanager
def as_traced(device: torch.device) -> Iterator[None]:
    """The trace has autocast's conversions in it already."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Trial runs draw alike, so that they can be compared, and leave the user's generators as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


def _array(tensor: torch.Tensor) -> np.ndarray:
    return foreign.host_view(tensor.contiguous(), "A tensor")
