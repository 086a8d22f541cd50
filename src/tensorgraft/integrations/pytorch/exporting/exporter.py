"""One run of PyTorch's ONNX exporter for all regions of a trace.

The operations that stay in PyTorch are cut out, and their results become inputs. Every other result is made
an output, which tells the ONNX value of each node whatever the exporter decomposes or renames.
"""

import logging
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from tensorgraft.graph.nodes import standard_op
from tensorgraft.integrations.pytorch.exporting.custom_ops import onnx_call, operator_of
from tensorgraft.integrations.pytorch.exporting.decompositions import EXPORT_DECOMPOSITIONS, ExportedWrongly
from tensorgraft.integrations.pytorch.exporting.operations import Operations
from tensorgraft.integrations.pytorch.tracing.sizes import Dim, GuardPrinter, Sizes, evaluate, free_axes
from tensorgraft.integrations.pytorch.tracing.trace import (
    FlatModule,
    aten,
    export,
    last_shapes,
    quietly,
    value,
)

log = logging.getLogger(__name__)

NEEDS_FIXED_SIZES = "PyTorch's exporter writes it as ONNX only at fixed sizes"

_PERMUTING = (aten.permute.default, aten.transpose.int)
_CONTIGUOUS = {"memory_format": torch.contiguous_format}


class Refused(Exception):
    """Some operations must stay in PyTorch. `reasons` has each one's, by its index."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__()
        self.reasons = reasons


@dataclass(frozen=True, eq=False)
class Exported:
    """An ONNX export. It computes bfloat16 in float32, for which ONNX Runtime has kernels."""

    model: ir.Model
    values: Mapping[fx.Node, ir.Value]  # in running order; a copy has the value of its source
    inputs: Sequence[fx.Node]
    traced: Sequence[Sequence[Dim]]  # the shapes of the inputs, as the exporter's own trace has them

    def assumptions(self, printer: GuardPrinter) -> Iterator[str]:
        """The guards of the exporter's own trace. `printer` is that of the original trace."""
        return GuardPrinter(
            self.traced, [printer.shape(value(node).shape) for node in self.inputs]
        ).assumptions()


class Exporter:
    def __init__(self, operations: Operations, weights: Mapping[fx.Node, torch.Tensor], sizes: Sizes) -> None:
        self._operations, self._sizes = operations, sizes
        self._constants: dict[fx.Node, Any] = dict(weights)

    def export(self, indices: Sequence[int]) -> Exported:
        """Raises Refused, for some operations at fault, if the exporter fails."""
        if isinstance(result := self._attempt(indices), Exported):
            return result
        nodes = self._operations.nodes
        kinds: dict[str, list[int]] = {}
        for index in indices:
            kinds.setdefault(kind(nodes[index]), []).append(index)
        alike = {members[0]: members for members in kinds.values()}
        # An export takes a second, so the operator that the error names is tried before all are bisected.
        named = set(re.findall(r"\w+\.\w+", _message(result)))
        suspects = [first for first in alike if str(nodes[first].target).rpartition(".")[0] in named]
        faulty = (suspects and self._faulty(suspects)) or self._faulty(list(alike))
        reasons = {first: self._reason(first, error) for first, error in faulty.items()}
        together = "PyTorch's exporter fails on the graph as a whole, though on none of its operations alone"
        raise Refused(
            {index: why for first, why in reasons.items() for index in alike[first]}
            or dict.fromkeys(indices, together)
        )

    def _faulty(self, indices: Sequence[int]) -> dict[int, Exception]:
        if isinstance(result := self._attempt(indices), Exported):
            return {}
        half = len(indices) // 2
        return self._faulty(indices[:half]) | self._faulty(indices[half:]) if half else {indices[0]: result}

    def _reason(self, index: int, error: Exception) -> str:
        log.debug("The export of '%s' failed.", self._operations.nodes[index], exc_info=error)
        if isinstance(error, ExportedWrongly):
            return "PyTorch's exporter is known to write it wrongly"
        if self._sizes and isinstance(self._attempt([index], fixed=True), Exported):
            return NEEDS_FIXED_SIZES
        return "PyTorch's exporter cannot write it as ONNX"

    def _attempt(self, indices: Sequence[int], *, fixed: bool = False) -> Exported | Exception:
        members = self._operations.members(indices)
        inside = set(members)
        inputs = [node for node in self._operations.reads(members) if node not in inside]
        outputs = [node for node in members if _is_wanted(node)]
        if not outputs:
            return Exported(ir.Model(ir.Graph([], [], nodes=[]), ir_version=10), {}, [], [])
        examples = [_empty(evaluate(t.shape, self._sizes), t.dtype) for t in map(value, inputs)]
        free = [[] if fixed else free_axes(value(node).shape) for node in inputs]
        with quietly(), torch.autocast("cpu", enabled=False):
            module = self._module(inputs, members, outputs)
            try:
                program = torch.onnx.export(export(module, examples, free), verbose=False)
            except Exception as error:  # a translation may raise anything
                return error
        graph = program.model.graph
        values = dict(zip([*inputs, *outputs], map(_source, [*graph.inputs, *graph.outputs]), strict=True))
        return Exported(program.model, values, inputs, last_shapes(program.exported_program, len(inputs)))

    def _module(
        self, inputs: Sequence[fx.Node], members: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> FlatModule:
        """The nodes on the CPU, with copies of their constants."""
        graph, root = fx.Graph(), torch.nn.Module()
        copies = {node: graph.placeholder(node.name) for node in inputs}

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies and node in self._operations.constants:
                tensor = self.constant(node)
                root.register_buffer(node.name, _empty(tensor.shape, tensor.dtype).copy_(tensor))
                copies[node] = graph.get_attr(node.name)
            elif node not in copies:
                own = EXPORT_DECOMPOSITIONS.get(node.target, node.target), node.args, node.kwargs
                target, *given = onnx_call(node, custom) if (custom := operator_of(node)) else own
                args, kwargs = fx.node.map_aggregate(fx.map_arg(given, copy), portable)
                copies[node] = graph.call_function(target, tuple(args), dict(kwargs))
                if node.target in _PERMUTING:  # or the exporter would spell out the strides of what follows
                    copies[node] = graph.call_function(aten.clone.default, (copies[node],), _CONTIGUOUS)
            return copies[node]

        for node in members:
            copy(node)
        graph.output([copies[node] for node in outputs])
        return FlatModule(operator.call, fx.GraphModule(root, graph))

    def constant(self, node: fx.Node) -> Any:
        if node not in self._constants:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.constant)
            with torch.autocast(self._operations.device.type, enabled=False):
                self._constants[node] = node.target(*args, **kwargs)
        return self._constants[node]


def _message(error: BaseException) -> str:
    """That of the root cause. The outer ones quote the whole graph."""
    return _message(error.__cause__) if error.__cause__ else str(error)


def _is_wanted(node: fx.Node) -> bool:
    return isinstance(value(node), torch.Tensor) and bool(node.users)


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=wide(dtype), device="cpu")


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bfloat16 else dtype


def portable(argument: Any) -> Any:
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    return wide(argument) if isinstance(argument, torch.dtype) else argument


def kind(node: fx.Node) -> str:
    """A key that is equal for nodes with the same operator, shapes and options."""
    return repr((node.target, fx.map_arg((node.args, node.kwargs), value)))


def _source(result: ir.Value) -> ir.Value:
    while (node := result.producer()) and standard_op(node) == "Identity" and node.inputs[0] is not None:
        result = node.inputs[0]
    return result
