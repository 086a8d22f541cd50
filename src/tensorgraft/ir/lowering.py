"""From ONNX nodes to layers. Two tables are the only statement of what is supported.

A node takes its entry in `operators`, whose layers compute in float32 and fuse, if that is exact for it. Any
other takes its entry in `indexing`, which computes in the tensors' own types.
"""

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.custom_nodes import operator_of
from tensorgraft.graph.nodes import is_needed, reads, standard_op
from tensorgraft.graph.shapes import held_sizes, known_shape
from tensorgraft.ir import indexing  # noqa: F401  it fills its table
from tensorgraft.ir.indexing.indexer import GENERAL, Indexer, known_sizes, shape_of, type_of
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
from tensorgraft.ir.operators.program_builder import ProgramBuilder
from tensorgraft.ir.operators.table import LOWERINGS, Unsupported, dims, is_constant
from tensorgraft.ir.program import Program
from tensorgraft.shapes.dim import NotFixed, Symbol, symbols_of

__all__ = ["GENERAL", "LOWERINGS", "SERVES_THE_HOST", "activations", "lower", "refusal", "sizes_to_fix"]

SERVES_THE_HOST = "it computes with shapes for another node of the host"

_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.BOOL, *integers.TYPES


def lower(nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Program:
    """The unfused program, in the model's types, for nodes in running order of which none is refused."""
    builder = ProgramBuilder(nodes, inputs)
    for node in nodes:
        try:
            with builder.attempt():
                _lower_in_float32(builder, node)
        except Unsupported:
            if standard_op(node) not in GENERAL and not known_sizes(node.outputs[0]):
                raise
            builder.nodes.remove(node)
            _lower_generally(builder, node)
    return builder.finish(outputs)


def _lower_in_float32(builder: ProgramBuilder, node: ir.Node) -> None:
    if not (operator_of(node) or node.op_type in LOWERINGS) or known_sizes(node.outputs[0]):
        raise Unsupported("unsupported operator")
    outputs = node.outputs if node.op_type == "Split" or opaque.is_opaque(node) else node.outputs[:1]
    if traits.has(node, traits.Trait.RECURRENT):  # any of its outputs may be left out
        outputs = list(filter(is_needed, node.outputs))
    for extra in (x for x in node.outputs if is_needed(x) and x not in outputs):
        raise Unsupported(f"its extra output '{extra.name}' is used")
    inputs = [x for x in traits.data_inputs(node) if not is_constant(x)]
    if standard_op(node) in pointwise.FORMULAS:
        inputs = [x for x in inputs if not pointwise.from_sizes(x)]
    for value in (*inputs, *outputs):
        pixels = value.dtype == ir.DataType.UINT8 and value in inputs and node.op_type == "Cast"
        if value.dtype not in _TYPES and not pixels:
            raise Unsupported(f"'{value.name}' has type {type_of(value)}")
        dims(value, scalar=value in inputs)
    if not opaque.is_opaque(node) and (large := integers.inexact(node)):
        raise Unsupported(f"'{large.name}' has type {type_of(large)}, which float32 may not hold exactly")
    for value in inputs:
        if not builder.holds(value):
            _write_sizes(builder, value)
    if operator_of(node):
        opaque.custom(builder, node)
    elif not _is_recognised(builder, node):
        LOWERINGS[node.op_type](builder, node)


def _is_recognised(builder: ProgramBuilder, node: ir.Node) -> bool:
    try:
        return node.op_type in RECOGNISERS and RECOGNISERS[node.op_type](builder, node)
    except NotFixed:  # its pieces take the free size
        return False


def _lower_generally(builder: ProgramBuilder, node: ir.Node) -> None:
    if known_sizes(node.outputs[0]):
        _write_sizes(builder, node.outputs[0])
    else:
        indexer = Indexer(builder, node)
        GENERAL[node.op_type](indexer, node)
        indexer.finish()


def _write_sizes(builder: ProgramBuilder, value: ir.Value) -> None:
    """Make a tensor of a value that follows from the inputs' shapes."""
    node, sizes = value.producer(), known_sizes(value)
    assert node is not None and sizes is not None
    indexer = Indexer(builder, node)
    indexer.output(sizes.element)
    indexer.finish()


def activations(node: ir.Node) -> list[ir.Value]:
    """What a segment must hold to run the node. It knows constants and sizes without being given them."""
    values = dict.fromkeys(traits.data_inputs(node) if _is_in_a_table(node) else reads(node))
    if known_sizes(node.outputs[0]):
        return []
    return [x for x in values if not (is_constant(x) or known_sizes(x) or 0 in (known_shape(x) or ()))]


def refusal(node: ir.Node) -> str | None:
    """Why the node must stay with the host, or None if it can be lowered."""
    if not _is_in_a_table(node):
        return (
            "the host draws random numbers"
            if traits.has(node, traits.Trait.RANDOM)
            else "unsupported operator"
        )
    if _serves_the_host(node.outputs[0]):
        return SERVES_THE_HOST
    try:
        _lower_alone(node)
    except (Unsupported, NotFixed) as reason:
        return str(reason)
    return None


def sizes_to_fix(node: ir.Node) -> frozenset[Symbol]:
    """The symbols that keep a node from being lowered, if that is what does."""
    try:
        with suppress(Unsupported):
            if _is_in_a_table(node):
                _lower_alone(node)
    except NotFixed as error:
        return symbols_of(error.dim)
    return frozenset()


def _is_in_a_table(node: ir.Node) -> bool:
    return standard_op(node) in LOWERINGS or standard_op(node) in GENERAL or operator_of(node) is not None


def _serves_the_host(value: ir.Value) -> bool:
    """Whether it is shape arithmetic that no kernel needs, or that starts from a shape which is unknown."""
    if known_sizes(value):
        return not value.is_graph_output()
    node = value.producer()
    if node is None or held_sizes(value) is None:
        return False
    return node.op_type in ("Shape", "Size") or any(map(_serves_the_host, activations(node)))


def _lower_alone(node: ir.Node) -> None:
    inputs, outputs = activations(node), [*filter(is_needed, node.outputs)] or node.outputs[:1]
    for value in (*inputs, *outputs):
        type_of(value)
        shape_of(value)
    lower([node], inputs, outputs)
