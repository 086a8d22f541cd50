"""DeformConv as GridSample and Conv, so that its products run on tensor cores."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.nodes import operand
from tensorgraft.graph.shapes import known_shape

Add = Callable[..., ir.Value]  # adds a node, given its operator, inputs and attributes

_FLOAT = ir.DataType.FLOAT


def sampled_and_convolved(node: ir.Node, add: Add) -> ir.Value | None:
    """The 2-D node's output. Each output pixel's taps are sampled into one row, which a convolution sums."""
    x, weight, offset, bias, mask = (operand(node, index) for index in range(5))
    kernel = known_shape(weight) or ()
    if not (x and offset and len(kernel) == 4 and all(isinstance(size, int) for size in kernel)):
        return None
    filters, depth, height, width = map(int, kernel)
    groups, parts = node.attributes.get_int("group", 1), node.attributes.get_int("offset_group", 1)
    strides, dilations = (node.attributes.get_ints(name, (1, 1)) for name in ("strides", "dilations"))
    pads, taps, channels = node.attributes.get_ints("pads", (0, 0)), height * width, depth * groups
    image, steps = (add("Shape", value, start=2) for value in (x, offset))

    def reshaped(value: ir.Value, leading: list[int], rest: ir.Value) -> ir.Value:
        return add("Reshape", value, add("Concat", leading, rest, axis=0))

    def by_pixel(value: ir.Value, each: int) -> ir.Value:
        """As images and offset groups, output rows, output columns, taps, and `each` numbers."""
        split = reshaped(add("Cast", value, to=_FLOAT), [-1, taps, each], steps)
        return add("Transpose", split, perm=[0, 3, 4, 1, 2])

    places = add("Gather", by_pixel(offset, 2), [1, 0], axis=4)  # GridSample takes x before y
    window = np.indices((height, width)).reshape(2, -1).T * dilations - pads[:2]
    places = add("Add", places, (window[:, ::-1] + 0.5).astype(np.float32))
    for axis in (0, 1):
        count = add("Range", np.int64(0), add("Gather", steps, np.int64(axis)), np.int64(1))
        line = add("Reshape", add("Cast", count, to=_FLOAT), [-1, *[1] * (3 - axis)])
        places = add("Add", places, add("Mul", line, np.eye(2, dtype=np.float32)[1 - axis] * strides[axis]))
    halves = add("Mul", add("Cast", add("Gather", image, [1, 0]), to=_FLOAT), np.float32(0.5))
    grid = add("Sub", add("Div", places, halves), np.float32(1))
    pixels = add("Mul", add("Gather", steps, [0]), add("Gather", steps, [1]))
    row = add("Concat", pixels, [taps], axis=0)
    grid = reshaped(grid, [0], add("Concat", row, [2], axis=0))
    rows = add("GridSample", reshaped(add("Cast", x, to=_FLOAT), [-1, channels // parts], image), grid)
    if mask:
        rows = add("Mul", rows, reshaped(by_pixel(mask, 1), [0, 1], row))
    rows = add("Cast", reshaped(rows, [-1, channels], row), to=x.dtype)
    flat = add("Reshape", weight, [filters, depth, 1, taps])
    return reshaped(add("Conv", rows, flat, bias, group=groups), [0, 0], steps)
