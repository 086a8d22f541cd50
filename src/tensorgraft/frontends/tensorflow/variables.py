"""Freezing a traced function."""

import re
from collections.abc import Sequence
from typing import Any

from tensorgraft.frontends.tensorflow.frozen import Frozen, node_name
from tensorgraft.frontends.tensorflow.quiet import constants
from tensorgraft.frontends.tensorflow.state import require_no_writes

_CALLS = re.compile(r"(?<![^/])(Stateful)?PartitionedCall(_\d+)?/")


def freeze(function: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Frozen:
    """The graph of a concrete function, with calls inlined and constants for what it captured."""
    traced = function.graph.as_graph_def()
    require_no_writes(traced.node, traced.library)
    frozen, definition = constants.convert_variables_to_constants_v2_as_graph(
        function, lower_control_flow=False, aggressive_inlining=True
    )
    names = _short_names([node.name for node in definition.node])

    def renamed(edge: str) -> str:
        return edge.replace(node_name(edge), names[node_name(edge)], 1)

    for node in definition.node:
        node.name = names[node.name]
        node.input[:] = map(renamed, list(node.input))
        node.attr.pop("_class", None)
    return Frozen(
        definition,
        {name: renamed(tensor.name) for name, tensor in zip(inputs, frozen.inputs, strict=False)},
        {name: renamed(tensor.name) for name, tensor in zip(outputs, frozen.outputs, strict=True)},
    )


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """Node names without the call-site prefixes that inlining puts before the user's layer names."""
    taken, short = set(names), {}
    for name in sorted(names):
        plain = _CALLS.sub("", name)
        short[name] = name if plain in taken or plain.startswith("_") else plain
        taken.add(short[name])
    return short
