"""From ONNX nodes to layers. The table in `operators` is the only statement of what is supported."""

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.custom_nodes import operator_of
from tensorgraft.graph.nodes import is_needed, reads, standard_op
from tensorgraft.graph.shapes import held_sizes
from tensorgraft.ir.operators import (  # noqa: F401  they fill the table
    attention,
    embeddings,
    generators,
    integers,
    logic,
    movement,
    normalization,
    opaque,
    pointwise,
    products,
    recurrent,
    reductions,
    resize,
    selection,
    windows,
)
from tensorgraft.ir.operators.matcher import RECOGNISERS
from tensorgraft.ir.operators.program_builder import ProgramBuilder, natural
from tensorgraft.ir.operators.table import LOWERINGS, Unsupported, dims, is_constant
from tensorgraft.ir.program import Program
from tensorgraft.shapes.dim import NotFixed, Symbol, symbols_of

__all__ = ["LOWERINGS", "activations", "lower", "refusal", "sizes_to_fix"]

_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.BOOL, *integers.TYPES


def lower(nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Program:
    """The unfused program, in the model's types, for nodes in running order of which none is refused."""
    builder = ProgramBuilder(nodes, inputs)
    for node in nodes:
        _write_sizes(builder, node)
        if operator_of(node):
            opaque.custom(builder, node)
        elif not _is_recognised(builder, node):
            LOWERINGS[node.op_type](builder, node)
    return builder.finish(outputs)


def _write_sizes(builder: ProgramBuilder, node: ir.Node) -> None:
    """Gives a tensor to each size that the node reads as data, such as the position of a new token."""
    for value in () if standard_op(node) in pointwise.FORMULAS else _operands(node):
        if not builder.holds(value) and (size := pointwise.from_sizes(value)):
            builder.pointwise(node, value, natural(len(dims(value))), size)


def _is_recognised(builder: ProgramBuilder, node: ir.Node) -> bool:
    try:
        return node.op_type in RECOGNISERS and RECOGNISERS[node.op_type](builder, node)
    except NotFixed:  # its pieces take the free size
        return False


def activations(node: ir.Node) -> list[ir.Value]:
    """What a segment must hold to run the node. It knows constants and sizes without being given them."""
    return [x for x in _operands(node) if not is_constant(x) and not pointwise.from_sizes(x)]


def _operands(node: ir.Node) -> list[ir.Value]:
    return list(dict.fromkeys(traits.data_inputs(node) if node.op_type in LOWERINGS else reads(node)))


def refusal(node: ir.Node) -> str | None:
    """Why the node must stay with the host, or None if it can be lowered."""
    if (node.domain or node.op_type not in LOWERINGS) and not operator_of(node):
        return "unsupported operator"
    if held_sizes(node.outputs[0]) is not None or pointwise.from_sizes(node.outputs[0]):
        return "it computes with shapes for another node of the host"
    outputs = node.outputs if node.op_type == "Split" or opaque.is_opaque(node) else node.outputs[:1]
    if traits.has(node, traits.Trait.RECURRENT):  # any of its outputs may be left out
        outputs = list(filter(is_needed, node.outputs))
    for extra in (x for x in node.outputs if x not in outputs):
        if extra.uses() or extra.is_graph_output():
            return f"its extra output '{extra.name}' is used"
    inputs = activations(node)
    for value in (*inputs, *outputs):
        if value.dtype is None or not isinstance(value.type, ir.TensorType):
            return f"'{value.name}' is not known to be a tensor"
        pixels = value.dtype == ir.DataType.UINT8 and value in inputs and node.op_type in ("Cast", "Expand")
        if value.dtype not in _TYPES and not pixels:
            return f"'{value.name}' has type {value.dtype.name.lower()}"
    if not opaque.is_opaque(node) and (large := integers.inexact(node)) and large.dtype:
        return f"'{large.name}' has type {large.dtype.name.lower()}, and float32 may not compute it exactly"
    try:
        lower([node], inputs, [x for x in outputs if is_needed(x)] or outputs[:1])
    except (Unsupported, NotFixed) as reason:
        return str(reason)
    return None


def sizes_to_fix(node: ir.Node) -> frozenset[Symbol]:
    """The symbols that keep a node from being lowered, if that is what does."""
    try:
        with suppress(Unsupported):
            if (not node.domain and node.op_type in LOWERINGS) or operator_of(node):
                lower([node], activations(node), node.outputs[:1])
    except NotFixed as error:
        return symbols_of(error.dim)
    return frozenset()
