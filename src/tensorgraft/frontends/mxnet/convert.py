"""From a symbol and its parameters to an ONNX model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from tensorgraft.errors import ModelError
from tensorgraft.frontends.mxnet.operators import movement, network, pointwise, windows  # noqa: F401
from tensorgraft.frontends.mxnet.operators.table import OPERATORS, OPSET, Call
from tensorgraft.frontends.mxnet.params import Array
from tensorgraft.frontends.mxnet.symbol import VARIABLE, Node, Reference, Symbol
from tensorgraft.frontends.mxnet.variables import declare, shape_inputs

# Of the nodes that an operator becomes, one of these bears its name, or else the last.
_PRINCIPAL = ("AveragePool", "Conv", "MatMul", "MaxPool", "ReduceMax", "ReduceMean", "ReduceSum", "Softmax")
_OUTPUT = re.compile(r"(.+)_output([0-9]{0,9})")


class _Names:
    """Makes names unique, since Gluon repeats a node's name when a block is called twice."""

    def __init__(self, taken: Sequence[str] = ()) -> None:
        self._uses = Counter(taken)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while self._uses[name]:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 1
        return name


def convert(
    symbol: Symbol, arrays: Mapping[str, Array], source: Path, outputs: Sequence[str] | None
) -> ir.Model:
    """`source` is the file of the arrays. With `outputs`, operators after those tensors are left out."""
    heads = _find(symbol, outputs or ()) or symbol.heads
    nodes = _needed(symbol, heads)
    _require_supported([node for node in nodes.values() if node.op != VARIABLE])
    weights = {
        nodes[reference.node].name
        for node in nodes.values()
        if node.op != VARIABLE and OPERATORS[node.op].weighted
        for reference in node.inputs[1:]
    }
    variables = declare(
        [node for _, node in sorted(nodes.items()) if node.op == VARIABLE], weights, arrays, source
    )
    graph = ir.Graph(
        [value for value in variables.values() if value.const_value is None],
        [],
        nodes=[],
        initializers=[value for value in variables.values() if value.const_value is not None],
        opset_imports={"": OPSET},
        name="mxnet",
    )
    results: dict[int, Sequence[ir.Value]] = {}

    def result(reference: Reference) -> ir.Value:
        if reference.output >= len(results[reference.node]):
            node = nodes[reference.node]
            raise ModelError(
                f"The symbol reads output {reference.output} of {node.op} node '{node.name}', which has "
                f"{len(results[reference.node])} at inference. Export the model again."
            )
        return results[reference.node][reference.output]

    names = _Names(), _Names(list(variables))
    for index, node in nodes.items():
        if node.op == VARIABLE:
            results[index] = [variables[node.name]]
        else:
            results[index] = _write(graph, Call(node, list(map(result, node.inputs))), *names)
    for value in map(result, heads):
        if value.is_graph_output():  # ONNX lists a value once
            again = Node("identity", f"{value.name}/again", (), {})
            (value,) = _write(graph, Call(again, [value]), *names)
        graph.outputs.append(value)
    shape_inputs(graph)
    return ir.Model(graph, ir_version=10)


def _find(symbol: Symbol, outputs: Sequence[str]) -> list[Reference] | None:
    """The outputs of these names, or None if one is no node's output and the whole model is needed."""
    places = {node.name: index for index, node in reversed(symbol.nodes.items())}
    matches = [_OUTPUT.fullmatch(name) for name in outputs]
    found = [Reference(places[m[1]], int(m[2] or 0)) for m in matches if m and m[1] in places]
    return found if len(found) == len(outputs) else None


def _needed(symbol: Symbol, heads: Sequence[Reference]) -> dict[int, Node]:
    """The nodes that the heads depend on, in topological order, without the labels."""
    wanted, nodes = {head.node for head in heads}, {}
    for index, node in reversed(symbol.nodes.items()):
        if index in wanted:
            labelled = node.op in OPERATORS and OPERATORS[node.op].labelled
            nodes[index] = replace(node, inputs=node.inputs[:1]) if labelled else node
            wanted.update(reference.node for reference in nodes[index].inputs)
    return dict(reversed(nodes.items()))


def _require_supported(nodes: Sequence[Node]) -> None:
    unknown = {node.op: node.name for node in reversed(nodes) if node.op not in OPERATORS}
    if unknown:
        listed = ", ".join(f"{op} (node '{name}')" for op, name in sorted(unknown.items())[:10])
        raise ModelError(
            f"The model uses MXNet operators that tensorgraft does not know: {listed}. "
            "End it before them with `outputs`; the result of a node is named '<node>_output'."
        )


def _write(graph: ir.Graph, call: Call, node_names: _Names, value_names: _Names) -> Sequence[ir.Value]:
    """Adds the call's nodes to the graph, under MXNet's names."""
    if not call.inputs:
        raise call.error("has no inputs. Export the model again")
    converted = OPERATORS[call.node.op].convert(call)
    call.require_all_read()
    results = [converted] if isinstance(converted, ir.Value) else converted
    name = call.node.name
    for index, value in enumerate(results):
        value.name = value_names.fresh(f"{name}_output{index if len(results) > 1 else ''}")
    principal = next((node for node in call.nodes if node.op_type in _PRINCIPAL), call.nodes[-1])
    for node in call.nodes:
        node.name = node_names.fresh(name if node is principal else f"{name}/{node.op_type}")
        for value in node.outputs:
            value.name = value.name or value_names.fresh(f"{name}/{node.op_type}")
    for value in call.constants:
        value.name = value_names.fresh(f"{name}/constant")
        graph.register_initializer(value)
    graph.extend(call.nodes)
    return results
