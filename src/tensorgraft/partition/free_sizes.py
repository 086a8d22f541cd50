"""Partitioning a model with as many of its input sizes free as can be without losing nodes to the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from tensorgraft.errors import InputError
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.expansion import can_expand
from tensorgraft.graph.nodes import reads, standard_op, writes
from tensorgraft.graph.shapes import known_shape, partial_shape
from tensorgraft.graph.specialise import specialise
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.ir.lowering import sizes_to_fix
from tensorgraft.partition.onnx import EXCLUDED, Partition
from tensorgraft.shapes.dim import BATCH, Dim, NotFixed, Symbol, shape_at, symbols_of
from tensorgraft.shapes.guards import fix

PRODUCTS = "Conv", "ConvTranspose", "Gemm", "MatMul"


@dataclass(frozen=True, eq=False)
class Specialised:
    model: ir.Model
    inputs: SymbolicInputs
    partition: Partition


def with_free_sizes(
    model: ir.Model,
    make_inputs: Callable[[], SymbolicInputs],
    cut: Callable[[ir.Model], Partition],
    *,
    host_is_costly: bool = True,
) -> Specialised:
    """Fixes sizes, one cause at a time, while a node stays with the host that would not if all were fixed.

    Unless the `host_is_costly`, as it is between GPU segments, only a convolution or a GEMM is worth that.
    """
    partitioned = partial(_partitioned, model, cut, expands=host_is_costly)
    reasons: dict[str, str] = {}
    unavoidable: Collection[str] | None = None
    while True:
        inputs = make_inputs()
        for symbol in inputs.scope.symbols:
            if symbol.name in reasons:
                fix([symbol], reasons[symbol.name])
        try:
            special, parts = partitioned(inputs.shapes)
        except NotFixed as error:
            reasons |= dict.fromkeys(_names(symbols_of(error.dim)), str(error))
            continue
        found = Specialised(special, inputs, parts)
        refused = found.partition.refusals
        if not (lost := [node for node in _reading_data(special) if node in refused]) or not inputs.free:
            return found
        if unavoidable is None:
            example = {name: shape_at(shape, {}) for name, shape in inputs.shapes.items()}
            unavoidable = {str(node.name) for node in partitioned(example)[1].refusals}
        lost = [node for node in lost if node.name not in unavoidable]
        if not any(host_is_costly or node.op_type in PRODUCTS for node in lost):
            return found
        cause = _first_cause(lost[0])
        why = refused.get(cause, "the shape of its output is not known")
        symbols = sizes_to_fix(cause) or _symbols_at(cause)
        names = _names(symbols.intersection(inputs.free) or inputs.free)
        reasons |= dict.fromkeys(names, f"{cause.op_type} node '{cause.name}' would run on the host: {why}")


def _partitioned(
    model: ir.Model,
    cut: Callable[[ir.Model], Partition],
    shapes: Mapping[str, Sequence[Dim]],
    *,
    expands: bool,
) -> tuple[ir.Model, Partition]:
    """If it `expands`, a refused node gives way to its body, so long as all of that can be compiled."""
    expanding: set[str] = set()
    futile: set[str] = set()
    while True:
        try:
            special = specialise(model, shapes, expanding - futile)
        except InputError:  # a branch that is never taken need not fit the shapes
            if expanding <= futile:
                raise
            futile |= expanding
            continue
        parts = cut(special)
        refused = [node for node, why in parts.refusals.items() if expands and why not in EXCLUDED]
        opset = special.opset_imports[""]
        if new := {str(x.name) for x in refused if can_expand(x, opset) and not sizes_to_fix(x)} - expanding:
            expanding |= new
            continue
        left = [str(node.name) for node in parts.refusals]
        if not (lost := {name for name in expanding - futile if any(x.startswith(f"{name}/") for x in left)}):
            return special, parts
        futile |= lost


def _names(symbols: Collection[Symbol]) -> list[str]:
    """The batch goes last, when nothing else is left to fix."""
    return [symbol.name for symbol in symbols if symbol.name != BATCH] or [BATCH]


def _reading_data(model: ir.Model) -> list[ir.Node]:
    """The nodes that depend on the inputs' values. The others can run on the host before any segment."""
    data, nodes = set(model.graph.inputs), []
    for node in model.graph:
        if standard_op(node) not in ("Shape", "Size") and not data.isdisjoint(reads(node)):
            data.update(node.outputs)
            nodes.append(node)
    return nodes


def _first_cause(node: ir.Node) -> ir.Node:
    """The node itself, or the earlier one at which a shape that it reads became unknown."""
    while unknown := [x.producer() for x in reads(node) if known_shape(x) is None and x.producer()]:
        assert unknown[0]
        node = unknown[0]
    return node


def _symbols_at(node: ir.Node) -> frozenset[Symbol]:
    values = (*reads(node), *writes(node))
    sizes = (size for value in values for size in (*(partial_shape(value) or ()), *(sizes_in(value) or ())))
    return symbols_of(*(size for size in sizes if size is not None))
