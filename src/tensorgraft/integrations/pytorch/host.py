"""What PyTorch still runs of a trace: Python code that calls the regions between its own operations."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from tensorgraft.integrations.pytorch.operations import Operations
from tensorgraft.partition.segmenter import Stage

Ports = tuple[Sequence[fx.Node], Sequence[fx.Node]]  # a region's inputs and outputs
# From the regions, which are called as engines are, and the trace's arguments to the wanted results.
HostCode = Callable[[Sequence[Callable[..., Any]], Sequence[Any]], Any]


def host_code(
    operations: Operations, stages: Sequence[Stage], ports: Sequence[Ports], wanted: Any
) -> HostCode:
    """`wanted` is any nest of nodes and constants. No argument is changed."""
    graph = fx.Graph()
    regions, arguments = graph.placeholder("regions"), graph.placeholder("arguments")
    positions = {node: position for position, node in enumerate(operations.trace.arguments)}
    copies: dict[fx.Node, fx.Node] = {}

    def item(sequence: fx.Node, index: int) -> fx.Node:
        return graph.call_function(operator.getitem, (sequence, index))

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = (
                item(arguments, positions[node]) if node in positions else graph.node_copy(node, copy)
            )
        return copies[node]

    remaining = enumerate(ports)
    for stage in stages:
        if not stage.compiled:
            for node in operations.members(stage.nodes):
                copy(node)
            continue
        number, (inputs, outputs) = next(remaining)
        results = graph.call_method("__call__", (item(regions, number), *map(copy, inputs)))
        for index, node in enumerate(outputs):
            copies[node] = results if len(outputs) == 1 else item(results, index)
    graph.output(fx.map_arg(wanted, copy))
    return fx.GraphModule(operations.trace.module, graph).forward
