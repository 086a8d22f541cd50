"""Random tensors as arithmetic on one seed, so that the host draws a single number for each in a call.

The generator is Widynski's Squares, which is counter-based and needs no operator newer than opset 13. A node
with a `seed` attribute is left alone, so that it gives the numbers that it gives in ONNX Runtime.
"""

import math

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import standard_op
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.size_nodes import SizeNodes
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.shapes.dim import Dims, product, usual

_DRAWS = "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"
_KEY = 0xC8E4FD154CE32F6D  # odd, with no pattern in its digits
_BITS = 24  # of each uniform number, which float32 then holds exactly
_DOUBLE, _UINT64 = ir.DataType.DOUBLE, ir.DataType.UINT64


def with_numbers_from_seeds(model: ir.Model) -> ir.Model | None:
    """A copy of a specialised model, which is yet to be specialised again, or None if nothing changes."""
    if not any(map(_drawn_shape, model.graph)):
        return None
    model = model.clone()
    editor = Editor(model.graph)
    start = Rebuilder(model, editor, SizeNodes(editor), model.graph[0])
    for node in list(model.graph):
        if shape := _drawn_shape(node):
            _draw(start.at(node), shape)
    model.graph.sort()
    return model


def _drawn_shape(node: ir.Node) -> Dims | None:
    shape = known_shape(node.outputs[0]) if standard_op(node) in _DRAWS else None
    return shape if shape and usual(product(shape)) > 1 and "seed" not in node.attributes else None


def _draw(builder: Rebuilder, shape: Dims) -> None:
    add, node = builder.add, builder.node
    number = node.attributes.get_float
    if "Normal" in node.op_type:  # by the Box-Muller transform
        pairs = _uniform(builder, (2, *shape))
        first, second = (add("Gather", pairs, np.int64(index)) for index in (0, 1))
        radius = add("Sqrt", add("Mul", add("Log", add("Sub", 1.0, first)), -2.0))
        unit = add("Mul", radius, add("Sin", add("Mul", second, 2 * math.pi)))
        offset, scale = number("mean", 0.0), number("scale", 1.0)
    else:
        unit, offset = _uniform(builder, shape), number("low", 0.0)
        scale = number("high", 1.0) - offset
    builder.editor.rewrite(
        node, "Cast", add("Add", add("Mul", unit, scale), offset), to=node.outputs[0].dtype
    )


def _uniform(builder: Rebuilder, shape: Dims) -> ir.Value:
    """Numbers from 0 up to 1, in float64 so that no precision of an engine rounds them."""
    add = builder.add

    def shifted(value: ir.Value, bits: int, direction: str = "RIGHT") -> ir.Value:
        return add("BitShift", value, np.uint64(bits), direction=direction)

    even = add("Cast", add("RandomUniform", shape=[1], dtype=_DOUBLE, high=2.0**62), to=_UINT64)
    for axis, size in enumerate(shape):  # each axis steps the counter by a power of the key
        places = builder.reshape(builder.count(0, size), [size, *[1] * (len(shape) - 1 - axis)])
        step = np.uint64(pow(_KEY, len(shape) - axis, 2**64))
        even = add("Add", even, add("Mul", add("Cast", places, to=_UINT64), step))
    state, odd = even, add("Add", even, np.uint64(_KEY))
    for addend in even, odd, even:
        state = add("Add", add("Mul", state, state), addend)
        state = add("Add", shifted(state, 32), shifted(state, 32, "LEFT"))
    bits = shifted(add("Add", add("Mul", state, state), odd), 64 - _BITS)
    return add("Mul", add("Cast", bits, to=_DOUBLE), 2.0**-_BITS)
