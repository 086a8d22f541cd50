"""Constants that are repeated for each sample of a free batch, such as a class token.

Exporters take the batch size from whichever tensor is at hand. Each becomes an Expand that takes it from an
input of the model, so that a segment, which knows its batch, needs none of that arithmetic.
"""

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.shapes import KnownShape, batch_dim, known_shape
from tensorgraft.graph.specialising.rebuilding import Rebuilder

_SOURCE = "tensorgraft.batch_source"


def settle_repeats(model: ir.Model, editor: Editor) -> None:
    batched = [v for v in model.graph.inputs if (s := known_shape(v)) and s.batched and len(s.dims) > 1]
    for node in list(model.graph) if batched else ():
        shape = known_shape(node.outputs[0]) if node.outputs else None
        if not shape or not shape.batched or (unit := _repeated(node, shape)) is None:
            continue
        builder = Rebuilder(model, editor, node)
        # A Tile may give each sample several places along the first axis, which an Expand cannot.
        several = unit.ndim == len(shape.dims) and len(unit) > 1
        first, *rest = (1, *shape.dims) if several else shape.dims
        size = builder.add("Gather", builder.add("Shape", batched[0]), np.zeros(1, np.int64))
        size = builder.add("Mul", size, np.array([first], np.int64))
        value = builder.add("Expand", unit, builder.add("Concat", size, np.array(rest, np.int64), axis=0))
        value.shape = ir.Shape([batch_dim(first), *rest])
        editor.added[-1].meta[_SOURCE] = batched[0]
        builder.finish(builder.reshape(value, [-1, *shape.dims[1:]]))


def batch_source(node: ir.Node) -> ir.Value | None:
    """The model's input whose batch the node repeats a constant for."""
    source: ir.Value | None = node.meta.get(_SOURCE)
    return source


def _repeated(node: ir.Node, shape: KnownShape) -> np.ndarray | None:
    op = standard_op(node)
    if op == "ConstantOfShape":
        value = node.attributes.get_tensor("value")
        return np.zeros((), np.float32) if value is None else value.numpy().reshape(())
    unit = constant(node.inputs[0]) if op in ("Expand", "Tile") else None
    if op == "Tile" and unit is not None and unit.shape != shape.dims:
        return None
    return unit
