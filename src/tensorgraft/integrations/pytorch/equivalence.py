"""Telling whether two traces of one module compute the same, by value numbering."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tensorgraft.integrations.pytorch.trace import Trace, aten, value
from tensorgraft.integrations.pytorch.weights import digest

_COPIES = (aten.alias.default, aten.clone.default, aten.contiguous.default, aten.detach.default)


@dataclass(frozen=True)
class Fingerprint:
    """Two values have one hash if the same operations compute them from the same inputs and weights."""

    outputs: Sequence[str]
    changes: dict[str, str]  # for each tensor that is changed in place, its new value

    @classmethod
    def of(cls, trace: Trace, model: torch.nn.Module, inputs: Sequence[str]) -> "Fingerprint":
        """A weight is known by its name, and a constant that the module makes by its values."""
        weights = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        held = (weights.get(id(tensor)) or digest(tensor) for tensor in trace.held)
        sources = [*(("input", name) for name in inputs), *(("held", identity) for identity in held)]
        hashes = dict(zip(trace.arguments, map(_hash, sources), strict=True))

        def hashed(item: Any) -> Any:
            return fx.map_arg(item, hashes.__getitem__)

        for node in trace.module.graph.nodes:
            if node.op == "get_attr":  # the body of a branch or a loop
                hashes[node] = _hash(trace.module.get_submodule(node.target).code)
            elif (source := _copied(node)) is not None:
                hashes[node] = hashes[source]
            elif node.op == "call_function":
                hashes[node] = _hash((node.target, hashed(node.args), hashed(node.kwargs)))
        changes = {hashes[argument]: hashes[new] for argument, new in trace.changes.items()}
        return cls([str(hashed(output)) for output in trace.outputs], changes)


def _copied(node: fx.Node) -> fx.Node | None:
    """The operand whose values a node only repeats, as does appending to an empty cache."""
    if node.target is aten.cat.default:
        parts = [part for part in node.args[0] if str(tuple(value(part).shape)) != "(0,)"]
        return parts[0] if len(parts) == 1 and value(parts[0]).dtype == value(node).dtype else None
    return node.args[0] if node.target in _COPIES else None


def _hash(item: object) -> str:
    return hashlib.blake2b(repr(item).encode(), digest_size=16).hexdigest()
