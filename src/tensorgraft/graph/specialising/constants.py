"""Folds the constants that cleaning left for their size, so that no call computes them."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph import traits
from tensorgraft.graph.nodes import constant, reads, standard_op, written_by
from tensorgraft.graph.serialise import extract
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.simplifying.folding import is_foldable
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.graph.traits import Trait
from tensorgraft.runtime import host
from tensorgraft.shapes.dim import quotient

_REPEATS = "ConstantOfShape", "Expand", "Tile"


def multiply_untiled(start: Rebuilder) -> None:
    """A product by a stack of constant matrices, repeated for each sample, reads the stack itself."""
    for node in [node for node in start.model.graph if standard_op(node) == "MatMul"]:
        left, right = node.inputs
        turn = written_by(right, "Transpose")
        order = tuple(turn.attributes.get_ints("perm", ())) if turn else (0, 1, 2)
        stack = _untiled(turn.inputs[0] if turn else right)
        given, tiled, result = known_shape(left), known_shape(right), known_shape(node.outputs[0])
        if stack is None or stack.ndim != 3 or order[:1] != (0,) or not (left and given and tiled and result):
            continue
        stack, samples = stack.transpose(order), quotient(tiled[0], len(stack))
        if samples and given[:-2] == tiled[:1] and tiled[1:] == stack.shape[1:]:
            builder = start.at(node)
            product = builder.add(
                "MatMul", builder.reshape(left, (samples, len(stack), *given[1:])), stack.copy()
            )
            builder.finish(builder.reshape(product, result))


def _untiled(value: ir.Value | None) -> NDArray[Any] | None:
    """The constant that a Tile repeats. An exporter may have done that already."""
    if tile := written_by(value, "Tile"):
        return constant(tile.inputs[0])
    if (whole := constant(value)) is None or whole.ndim != 3:
        return None
    periods = (n for n in range(1, len(whole)) if len(whole) % n == 0 and np.array_equal(whole[n], whole[0]))
    return next((whole[:n] for n in periods if np.array_equal(whole[n:], whole[:-n])), None)


def fold_large_constants(start: Rebuilder) -> None:
    """A node that only repeats a constant stays, since kernels read the small constant in its place."""
    repeating: dict[ir.Value, list[ir.Node]] = {}  # with the nodes that lead to each, in running order
    for node in list(start.model.graph):
        if not all(x.const_value is not None or x in repeating for x in reads(node)) or not is_foldable(node):
            continue
        nodes = [*dict.fromkeys(earlier for x in reads(node) for earlier in repeating.get(x, ())), node]
        if standard_op(node) in (*_REPEATS, "Transpose") or traits.has(node, Trait.RESHAPES):
            repeating[node.outputs[0]] = nodes
            continue
        session = host.session(extract(start.model, nodes, [], node.outputs), optimise=False)
        pairs = zip(node.outputs, host.run(session, {}), strict=True)
        start.editor.replace(node, [start.editor.constant(f"{x.name}/folded", array) for x, array in pairs])
