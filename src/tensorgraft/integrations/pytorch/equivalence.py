"""Telling whether two traces of one module compute the same, by value numbering."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tensorgraft.integrations.pytorch.trace import Trace
from tensorgraft.integrations.pytorch.weights import digest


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
            elif node.op == "call_function":
                hashes[node] = _hash((node.target, hashed(node.args), hashed(node.kwargs)))
        changes = {hashes[argument]: hashes[new] for argument, new in trace.changes.items()}
        return cls([str(hashed(output)) for output in trace.outputs], changes)


def _hash(item: object) -> str:
    return hashlib.blake2b(repr(item).encode(), digest_size=16).hexdigest()
