"""An Einsum that is one matrix product, as MatMul between transposes and reshapes.

Keras writes attention and its projections so. The forms are those that need no free size to be spelled out:
rows by a matrix, and stacks of matrices.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.editor import Editor

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)

Labels = list[str | int]  # the axes under an ellipsis are counted from its end


def einsum_as_matmul(editor: Editor, node: ir.Node) -> None:
    known = [(x, x.shape) for x in node.inputs if x and x.shape is not None and x.dtype in _FLOATS]
    equation = node.attributes.get_string("equation", "")
    parsed = parse_equation(equation, [len(shape) for _, shape in known])
    if not (parsed and "->" in equation and len(known) == len(node.inputs) == 2):
        return
    factors, result = [(*pair, labels) for pair, labels in zip(known, parsed[0], strict=True)], parsed[1]
    if any(len(labels) != len(set(labels)) for *_, labels in factors):
        return
    factors.sort(key=lambda factor: factor[0].const_value is not None)  # weights go on the right
    (left, left_shape, ours), (right, right_shape, theirs) = factors
    stack = [label for label in result if label in ours and label in theirs]
    rows = [label for label in ours if label not in theirs]
    columns = [label for label in theirs if label not in ours]
    summed = [label for label in ours if label in theirs and label not in result]
    if not (rows and columns and summed) or sorted(stack + rows + columns, key=str) != sorted(
        result, key=str
    ):
        return
    depths = [(left_shape[ours.index(label)], right_shape[theirs.index(label)]) for label in summed]
    if any((a == 1) != (b == 1) for a, b in depths):  # it broadcasts along a summed axis
        return

    def arranged(value: ir.Value, labels: Labels, order: Labels) -> ir.Value:
        axes = list(map(labels.index, order))
        return value if labels == order else editor.insert(node, "Transpose", value, perm=axes)

    def reshaped(value: ir.Value, kept: int, sizes: Sequence[int]) -> ir.Value:
        return editor.insert(node, "Reshape", value, np.array([0] * kept + list(sizes), np.int64))

    def sizes(labels: Labels) -> list[int]:
        """0 stands for a size that is free."""
        return [size if isinstance(size := right_shape[theirs.index(label)], int) else 0 for label in labels]

    plain = len(columns) == len(summed) == 1
    if not (plain and len(rows) == 1 if stack else plain or all(sizes(summed + columns))):
        return
    left, right = (
        arranged(left, ours, stack + rows + summed),
        arranged(right, theirs, stack + summed + columns),
    )
    if not plain:
        right = reshaped(right, 0, [math.prod(sizes(summed)), math.prod(sizes(columns))])
    if len(summed) > 1:
        left = reshaped(left, len(rows), [math.prod(sizes(summed))])
    product = editor.insert(node, "MatMul", left, right)
    if len(columns) > 1:
        product = reshaped(product, len(rows), sizes(columns))
    editor.replace(node, [arranged(product, stack + rows + columns, result)], rename=True)


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels] | None:
    """The labels of each input's axes and of the output's. None if they do not fit inputs of these ranks."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    given = [_labels(term, rank) for term, rank in zip(inputs.split(","), ranks, strict=False)]
    if list(map(len, given)) != list(ranks):
        return None
    spread = len({label for labels in given for label in labels if isinstance(label, int)})
    output = (
        output
        if arrow
        else "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    )
    return given, _labels(output, len(output) - 3 + spread)


def _labels(term: str, rank: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *range(len(before + after) - rank if ellipsis else 0, 0), *after]
