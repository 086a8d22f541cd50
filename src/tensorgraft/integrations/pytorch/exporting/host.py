"""Generating the FX code that runs PyTorch's operations, and calls the regions between them."""

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import fx

from tensorgraft.integrations.pytorch.exporting.operations import Operations
from tensorgraft.integrations.pytorch.inductor import Compiler
from tensorgraft.partition.segmenter import Stage

Ports = tuple[Sequence[fx.Node], Sequence[fx.Node]]  # a region's inputs and outputs
# From the regions, which are called as engines are, and the trace's arguments to the wanted results.
HostCode = Callable[[Sequence[Callable[..., Any]], Sequence[Any]], Any]


def host_code(
    operations: Operations,
    stages: Sequence[Stage],
    ports: Sequence[Ports],
    wanted: Any,
    compiler: Compiler | None = None,
) -> HostCode:
    """`wanted` is any nest of nodes and constants. No argument is changed.

    A `compiler` is given each stage between the regions as a graph of its own.
    """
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
    pieces: list[Callable[..., Any]] = []
    for stage in stages:
        members = operations.members(stage.nodes)
        if not stage.compiled and compiler:
            piece, (inputs, outputs) = _subgraph(operations, members, {*copies, *positions})
            function = item(regions, len(ports) + len(pieces))
            results = graph.call_method("__call__", (function, *map(copy, inputs)))
            copies |= {node: item(results, index) for index, node in enumerate(outputs)}
            pieces.append(compiler(piece))
            continue
        if not stage.compiled:
            for node in members:
                copy(node)
            continue
        number, (inputs, outputs) = next(remaining)
        results = graph.call_method("__call__", (item(regions, number), *map(copy, inputs)))
        for index, node in enumerate(outputs):
            copies[node] = results if len(outputs) == 1 else item(results, index)
    graph.output(fx.map_arg(wanted, copy))
    code: HostCode = fx.GraphModule(operations.trace.module, graph).forward
    return (lambda engines, given: code((*engines, *pieces), given)) if pieces else code


def _subgraph(
    operations: Operations, members: Sequence[fx.Node], known: Container[fx.Node]
) -> tuple[fx.GraphModule, Ports]:
    """These nodes, with the constants and sizes that they need, as a function of those already `known`."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    inputs: list[fx.Node] = []

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies and node in known:
            with graph.inserting_after(copies[inputs[-1]]) if inputs else graph.inserting_before():
                copies[node] = graph.placeholder(node.name)
            inputs.append(node)
        elif node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in members:
        copy(node)
    inside, results = set(members), set(operations.results)
    outputs = [node for node in members if node in results or not inside.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(operations.trace.module, graph), (inputs, outputs)
