"""Trilu of a free size, as a choice by row and column numbers."""

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.nodes import operand, standard_op
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.shapes.dim import is_free


def spell_out_triangles(start: Rebuilder) -> None:
    for node in [node for node in start.model.graph if standard_op(node) == "Trilu"]:
        data, builder = node.inputs[0], start.at(node)
        shape, diagonal = known_shape(data), [0] if operand(node, 1) is None else sizes_in(node.inputs[1])
        if not (data and data.dtype and shape and diagonal and is_free(*shape, *diagonal)):
            continue
        rows = builder.reshape(builder.count(diagonal[0], shape[-2]), [shape[-2], 1])
        test = "GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual"
        kept = builder.add(test, builder.count(0, shape[-1]), rows)
        if data.dtype == ir.DataType.BOOL:
            builder.finish(builder.add("And", kept, data))
        else:
            builder.finish(builder.add("Where", kept, data, np.zeros((), data.dtype.numpy())))
