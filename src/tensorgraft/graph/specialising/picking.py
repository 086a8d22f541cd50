"""`x[arange(batch), scores.argmax(-1)]`, with which CLIP takes each text's last token, as a masked sum."""

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.nodes import standard_op, written_by
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.specialising.positions import PositionAnalysis, Positions
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.shapes.dim import Dim


def pick_by_summing(start: Rebuilder) -> None:
    positions = PositionAnalysis()
    for node in list(start.model.graph):
        positions.follow(node)
        if found := _flat(node, positions) or _by_coordinates(node, positions):
            _rewrite(start.at(node), *found)


def _flat(node: ir.Node, positions: PositionAnalysis) -> tuple[ir.Value, ir.Node] | None:
    if standard_op(node) != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return None
    flatten, total = written_by(node.inputs[0], "Flatten"), written_by(node.inputs[1], "Add")
    data = flatten.inputs[0] if flatten and flatten.attributes.get_int("axis", 1) == 2 else None
    if not data or not total or not (shape := known_shape(data)) or len(shape) != 3:
        return None
    for place, start in (total.inputs, total.inputs[::-1]):
        if (search := written_by(place, "ArgMax")) and _counts_samples(positions(start), data, shape[1]):
            return data, search
    return None


def _by_coordinates(node: ir.Node, positions: PositionAnalysis) -> tuple[ir.Value, ir.Node] | None:
    plain = standard_op(node) == "GatherND" and not node.attributes.get_int("batch_dims", 0)
    pairs = written_by(node.inputs[1], "Concat") if plain else None
    if not pairs or len(pairs.inputs) != 2 or pairs.attributes.get_int("axis") not in (1, -1):
        return None
    data, (samples, place) = node.inputs[0], map(_unsqueezed, pairs.inputs)
    search = written_by(place, "ArgMax")
    return (data, search) if data and search and _counts_samples(positions(samples), data, 1) else None


def _rewrite(builder: Rebuilder, data: ir.Value, search: ir.Node) -> None:
    scores, output = search.inputs[0], builder.node.outputs[0]
    if not scores or not data.shape or len(data.shape) != 3 or scores.shape != data.shape[:2]:
        return
    if search.attributes.get_int("axis", 0) not in (1, -1) or len(output.shape or ()) != 2:
        return
    if data.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or not (shape := known_shape(data)):
        return
    last = search.attributes.get_int("select_last_index", 0)
    place = builder.add("Unsqueeze", builder.add("ArgMax", scores, axis=1, select_last_index=last), [2])
    if isinstance(length := shape[1], int):
        numbers = builder.editor.constant("tokens", np.arange(length).reshape(1, -1, 1))
    else:
        numbers = builder.reshape(builder.count(0, length), [1, length, 1])
    chosen = builder.add("Equal", place, numbers)
    rows = builder.add("Where", chosen, data, np.zeros((), data.dtype.numpy()))
    builder.finish(builder.add("ReduceSum", rows, [1], keepdims=0))


def _counts_samples(places: Positions | None, data: ir.Value, step: Dim) -> bool:
    """Whether it is 0, `step`, twice that and so on, once for each sample of the data."""
    samples = (known_shape(data) or ())[:1]
    if (flat := places and places.reshaped(samples)) is None or not samples:
        return False
    return flat.table is None and flat.offset == 0 and (flat.steps == (step,) or samples == (1,))


def _unsqueezed(value: ir.Value | None) -> ir.Value | None:
    node = written_by(value, "Unsqueeze")
    return node.inputs[0] if node else value
