"""Turns a function of one tensor of positions into a look-up, if kernels would not round it as the host does.

Relative position buckets truncate a logarithm, so its last bit decides which embedding a pair of tokens gets.
The host computes them once, for every distance that the range of lengths allows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph import traits
from tensorgraft.graph.nodes import constant, standard_op, written_by
from tensorgraft.graph.serialise import extract
from tensorgraft.graph.shapes import held_sizes, known_shape, set_value_range, value_range
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.graph.traits import Trait
from tensorgraft.runtime import host
from tensorgraft.shapes.dim import upper
from tensorgraft.shapes.guards import limit

_FARTHEST = 1 << 15


@dataclass(frozen=True)
class _Function:
    root: ir.Value
    nodes: tuple[ir.Node, ...]  # in running order
    rounds: bool


def tabulate_positions(start: Rebuilder) -> None:
    functions: dict[ir.Value | None, _Function] = {}
    for node in start.model.graph:
        on_positions = traits.has(node, Trait.ELEMENTWISE) and held_sizes(node.outputs[0]) is None
        if on_positions and (found := _function(node, functions)):
            functions[node.outputs[0]] = found
    wanted = [
        function
        for value, function in functions.items()
        if value and function.rounds
        if value.is_graph_output() or any(node.outputs[0] not in functions for node in value.consumers())
    ]
    for function in reversed(wanted):  # a later one may be computed from an earlier
        _look_up(start.at(function.nodes[-1]), function)


def _function(node: ir.Node, functions: dict[ir.Value | None, _Function]) -> _Function | None:
    varying = [value for value in node.inputs if value is not None and _uniform(value) is None]
    parts = [functions.get(value) or _Function(value, (), False) for value in varying]
    if len({part.root for part in parts}) != 1 or value_range(root := parts[0].root) is None:
        return None
    if known_shape(root) != known_shape(output := node.outputs[0]) or not output.dtype:
        return None
    op, source = standard_op(node), varying[0].dtype
    truncates = op in ("Div", "Mod") or (op == "Cast" and source and source.is_floating_point())
    rounds = op in ("Ceil", "Floor", "Round") or (output.dtype.is_integer() and bool(truncates))
    nodes = tuple(dict.fromkeys((*(each for part in parts for each in part.nodes), node)))
    return _Function(root, nodes, rounds or any(part.rounds for part in parts))


def _uniform(value: ir.Value) -> NDArray[Any] | None:
    """The one number that the value holds throughout."""
    if (filler := written_by(value, "ConstantOfShape")) is not None:
        given = filler.attributes.get_tensor("value")
        return np.zeros((), np.float32) if given is None else given.numpy().reshape(())
    expand = written_by(value, "Expand")
    array = constant(expand.inputs[0] if expand else value)
    return array.reshape(()) if array is not None and array.size == 1 else None


def _look_up(builder: Rebuilder, function: _Function) -> None:
    ends, dtype = value_range(function.root), function.root.dtype
    assert ends and dtype
    reason = f"the table for {builder.node.op_type} node '{builder.node.name}' ends there"
    if not (limit(-ends[0], _FARTHEST, reason) and limit(ends[1], _FARTHEST, reason)):
        return
    first, last = -upper(-ends[0]), upper(ends[1])
    copies = {function.root: ir.val("positions", dtype)}
    feeds = {"positions": np.arange(first, last + 1, dtype=dtype.numpy())}
    nodes = []
    for node in function.nodes:
        for value in node.inputs:
            if value is not None and value not in copies and (number := _uniform(value)) is not None:
                copies[value], feeds[str(value.name)] = ir.Value(name=value.name, type=value.type), number
        output = copies[node.outputs[0]] = ir.Value(name=node.outputs[0].name, type=node.outputs[0].type)
        inputs = [value and copies[value] for value in node.inputs]
        nodes.append(ir.node(node.op_type, inputs, node.attributes, outputs=[output], name=node.name))
    given = [value for value in copies.values() if value.name in feeds]
    (table,) = host.run(host.session(extract(builder.model, nodes, given, [output]), optimise=False), feeds)
    places = builder.add("Sub", function.root, np.array(first, dtype.numpy()))
    set_value_range(places, (ends[0] - first, ends[1] - first))
    builder.finish(builder.add("Gather", table, places))
