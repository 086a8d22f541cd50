"""Folds the constants that cleaning left for their size, so that no call computes them."""

import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.nodes import reads, standard_op
from tensorgraft.graph.serialise import extract
from tensorgraft.graph.simplifying.folding import is_foldable
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.graph.traits import Trait
from tensorgraft.runtime import host

_REPEATS = "ConstantOfShape", "Expand", "Tile"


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
