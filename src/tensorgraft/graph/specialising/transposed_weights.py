"""Writes `values @ softmax(scores).T` the usual way round, so that it is recognised as attention.

Attention between the pixels of a channels-first image is often written so.
"""

from tensorgraft.graph.nodes import standard_op, written_by
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.specialising.rebuilding import Rebuilder


def put_weights_first(start: Rebuilder) -> None:
    for node in [node for node in start.model.graph if standard_op(node) == "MatMul"]:
        values, turn = node.inputs[0], written_by(node.inputs[1], "Transpose")
        weights = turn.inputs[0] if turn else None
        if not (values and turn and weights and written_by(weights, "Softmax")):
            continue
        rank = len(known_shape(weights) or ())
        swap = [*range(rank - 2), rank - 1, rank - 2]
        if list(turn.attributes.get_ints("perm", ())) == swap and len(known_shape(values) or ()) == rank:
            builder = start.at(node)
            product = builder.add("MatMul", weights, builder.add("Transpose", values, perm=swap))
            builder.finish(builder.add("Transpose", product, perm=swap))
