"""Computing a region's sizes from the shapes of its own inputs.

The exporter reads a size from whichever tensor first had it, and that one may lie outside the region.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

Axis = tuple[ir.Value, int]

# By the names of SymPy's and PyTorch's classes. Sizes are not negative, so `Div` rounds down.
_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Min", "Max", "Mod")},
    **{"FloorDiv": "Div", "CleanDiv": "Div", "PythonMod": "Mod"},
}


class Unmeasurable(Exception):
    """The size is not integer arithmetic on the inputs' sizes."""


def remeasure(
    shape: ir.Node,
    sizes: Sequence[sympy.Expr],
    known: Mapping[sympy.Expr, Axis],
    fetch: Callable[[sympy.Symbol], Axis],
) -> None:
    """Replace a `Shape` node, whose operand has these sizes.

    `known` has the sizes of the region's inputs, and `fetch` adds an input that has a symbol.
    """
    nodes: list[ir.Node] = []

    def add(op: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
        nodes.append(node := ir.node(op, inputs, attributes, name=f"{shape.name}/size/{len(nodes)}"))
        node.outputs[0].name = node.name
        return node.outputs[0]

    def compute(size: sympy.Expr) -> ir.Value:
        if size.is_Integer:
            return add("Constant", [], value=ir.tensor(np.array([int(size)], np.int64)))
        if size in known or size.is_Symbol:
            tensor, axis = known.get(size) or fetch(size)
            return add("Shape", [tensor], start=axis, end=axis + 1)
        if (op := _OPERATORS.get(type(size).__name__)) is None:
            raise Unmeasurable
        return reduce(lambda left, right: add(op, [left, right]), map(compute, size.args))

    parts = [
        compute(size)
        for size in sizes[shape.attributes.get_int("start", 0) : shape.attributes.get_int("end")]
    ]
    result = add("Concat", parts, axis=0) if len(parts) > 1 else parts[0]
    assert shape.graph is not None
    shape.graph.insert_before(shape, nodes)
    shape.outputs[0].replace_all_uses_with(result)
    shape.graph.remove(shape, safe=True)
