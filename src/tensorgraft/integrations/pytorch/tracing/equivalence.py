"""Telling whether two traces of one module compute the same, by value numbering."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tensorgraft.integrations.pytorch.tracing.sizes import Sizes, evaluate, expression
from tensorgraft.integrations.pytorch.tracing.trace import Trace, aten, value
from tensorgraft.integrations.pytorch.weights import digest

# These repeat their operand if they keep its shape. A trace has them or not by its strides and sizes.
_COPIES = (aten.alias, aten.clone, aten.contiguous, aten.detach, aten.expand, aten.reshape, aten.slice)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Fingerprint:
    """Two values have one hash if the same operations compute them from the same inputs and weights."""

    outputs: Sequence[str]
    changes: dict[str, str]  # for each tensor that is changed in place, its new value

    @classmethod
    def of(
        cls, trace: Trace, model: torch.nn.Module, inputs: Sequence[str], sizes: Sizes | None = None
    ) -> "Fingerprint":
        """With `sizes`, it is that of the trace at those sizes, and compares with a static trace's.

        A weight is known by its name, and a constant that the module makes by its values.
        """
        weights = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        held = (weights.get(id(tensor)) or digest(tensor) for tensor in trace.held)
        sources = [*(("input", name) for name in inputs), *(("held", identity) for identity in held)]
        numbering = _Numbering(trace, dict(zip(trace.arguments, map(_hash, sources), strict=True)), sizes)
        known = numbering.known
        changes = {known[argument]: known[new] for argument, new in trace.changes.items()}
        return cls([str(fx.map_arg(output, known.__getitem__)) for output in trace.outputs], changes)


class _Numbering:
    """`known` has the hash of each node, or its value if it is a number that `sizes` determines."""

    def __init__(self, trace: Trace, arguments: dict[fx.Node, Any], sizes: Sizes | None) -> None:
        self.known, self._sizes = arguments, sizes
        for node in trace.module.graph.nodes:
            if node.op == "get_attr":  # the body of a branch or a loop
                self.known[node] = _hash(trace.module.get_submodule(node.target).code)
            elif node.op == "call_function":
                self.known[node] = self._number(node)

    def _number(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.known.__getitem__)
        if self._sizes is not None and isinstance(value(node), _NUMBERS):
            if node.target is aten.sym_size.int:
                return self._shape(node.args[0])[args[1]]
            if not any(isinstance(self.known[source], str) for source in node.all_input_nodes):
                return node.target(*args, **kwargs)
        if (source := self._copied(node)) is not None:
            return self.known[source]
        return _hash((node.target, args, kwargs, None if self._sizes is None else self._shape(node)))

    def _copied(self, node: fx.Node) -> fx.Node | None:
        """The operand whose values a node only repeats, as does appending to an empty cache."""
        if node.target is aten.cat.default:
            parts = [part for part in node.args[0] if self._shape(part) != (0,)]
            return parts[0] if len(parts) == 1 and value(parts[0]).dtype == value(node).dtype else None
        is_copy = getattr(node.target, "overloadpacket", None) in _COPIES
        return node.args[0] if is_copy and self._shape(node) == self._shape(node.args[0]) else None

    def _shape(self, node: fx.Node) -> tuple[Any, ...]:
        shape, sizes = getattr(value(node), "shape", ()), self._sizes or {}
        return tuple(
            evaluate([dim], sizes)[0] if expression(dim).free_symbols <= sizes.keys() else expression(dim)
            for dim in shape
        )


def _hash(item: object) -> str:
    return hashlib.blake2b(repr(item).encode(), digest_size=16).hexdigest()
