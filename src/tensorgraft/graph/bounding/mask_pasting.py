"""The Loop with which torchvision's Mask R-CNN resizes each mask to its box and pastes it into the image.

Its body has sizes that depend on the data. Bilinear resizing is linear along each axis, so the whole loop is
two batched products by interpolation weights that are computed from the boxes.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.errors import TensorgraftError
from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.bounding.counts import Counts, NeedsRealSize, int64, require, shape_of
from tensorgraft.graph.nodes import bodies, constant, reads
from tensorgraft.graph.serialise import extract
from tensorgraft.runtime import host
from tensorgraft.shapes.dim import Dims, all_fixed, is_free

# All that the body may hold. None of them compares or transforms a mask's values.
_BODY = {
    *("Add", "Cast", "Concat", "Constant", "ConstantOfShape", "Equal", "Expand", "Gather", "Identity", "Mul"),
    *(
        "ReduceMax",
        "ReduceMin",
        "Reshape",
        "Resize",
        "Shape",
        "Slice",
        "Squeeze",
        "Sub",
        "Unsqueeze",
        "Where",
    ),
}
_PROBES = 8


def pasted(model: ir.Model, counts: Counts, loop: ir.Node) -> tuple[ir.Value, Dims]:
    """What the loop gives, and its shape. Exporters vary the body, so it is known by its results."""
    (body,), (trips, _, *carried) = bodies(loop), loop.inputs
    operators = [node.op_type for node in body]
    require(
        len(carried) == len(loop.outputs) == 1 and operators.count("Resize") == 1 and {*operators} <= _BODY
    )
    given = [value for value in reads(loop) if constant(value) is None and value is not trips]
    require(len(given) == 2 and constant(carried[0]) is not None)
    boxes, masks = sorted(given, key=lambda value: len(shape_of(value)))
    (count, *mask), (empty, *image) = shape_of(masks), shape_of(carried[0])
    require((masks.dtype, boxes.dtype) == (ir.DataType.FLOAT, ir.DataType.INT64) and not is_free(*mask))
    require(len(mask) == 3 and mask[0] == 1 and len(image) == 2 and empty == 0)
    require(shape_of(boxes) == (count, 4) and sizes_in(trips) == [count])
    (height, width), (_, rows, columns) = all_fixed(image), all_fixed(mask)

    start = len(counts.editor.added)
    corners = counts.add("Unsqueeze", counts.add("Cast", boxes, to=ir.DataType.FLOAT), int64(2))
    across = counts.add("Transpose", _weights(counts, corners, 0, width, columns), perm=[0, 2, 1])
    down = _weights(counts, corners, 1, height, rows)
    result = counts.add("MatMul", down, counts.add("MatMul", counts.add("Squeeze", masks, int64(1)), across))

    random = np.random.default_rng(0)
    # Boxes of all sizes that touch the image, and some that overhang each of its edges.
    inside = random.integers(0, [width, height], (_PROBES, 2))
    reach = random.integers(0, [width, height] * 2, (_PROBES, 4)) // 2 ** np.arange(_PROBES)[:, None]
    reach[0] = [width, height] * 2
    feeds = {
        masks: random.normal(size=(_PROBES, 1, rows, columns)).astype(np.float32),
        boxes: np.hstack([inside - reach[:, :2], inside + reach[:, 2:]]),
    }
    assert trips is not None
    expected = _run(model, [loop], feeds | {trips: np.full(all_fixed(shape_of(trips)), _PROBES)})
    found = _run(model, counts.editor.added[start:], feeds)
    require(found.shape == expected.shape and np.allclose(found, expected, atol=1e-3))
    return result, (count, height, width)


def _weights(counts: Counts, corners: ir.Value, axis: int, pixels: int, cells: int) -> ir.Value:
    """For each box, pixel and cell of its mask along one axis: the cell's share in the pixel."""
    add, real = counts.add, np.float32
    first, last = (add("Gather", corners, int64(axis + step), axis=1) for step in (0, 2))
    place = np.arange(pixels, dtype=real)[:, None]
    scale = add("Div", real(cells), add("Max", add("Add", add("Sub", last, first), real(1)), real(1)))
    source = add("Sub", add("Mul", add("Sub", place + real(0.5), first), scale), real(0.5))
    distance = add(
        "Abs", add("Sub", add("Clip", source, real(0), real(cells - 1)), np.arange(cells, dtype=real))
    )
    within = add("And", add("LessOrEqual", first, place), add("LessOrEqual", place, last))
    return add("Where", within, add("Relu", add("Sub", real(1), distance)), real(0))


def _run(model: ir.Model, nodes: Sequence[ir.Node], feeds: dict[ir.Value, np.ndarray]) -> np.ndarray:
    inputs, output = (
        [ir.Value(name=x.name, type=x.type) for x in feeds],
        ir.Value(name=nodes[-1].outputs[0].name),
    )
    try:
        session = host.session(extract(model, nodes, inputs, [output]), optimise=False)
        return np.asarray(session.run({str(value.name): array for value, array in feeds.items()})[0])
    except TensorgraftError:
        raise NeedsRealSize from None
