"""What tf2onnx lacks for common Keras layers, done on its graph before it converts the operators."""

from typing import Any

import numpy as np
import onnx


def rewrite(graph: Any, nodes: list[Any]) -> list[Any]:
    for node in list(nodes):
        if node.type in REWRITES:
            REWRITES[node.type](graph, node)
    return list(graph.get_nodes())


def _erfc(graph: Any, node: Any) -> None:
    """The exact GELU is written with it."""
    (source,) = node.input
    dtype, shape = graph.get_dtype(source), graph.get_shape(source)
    one = graph.make_const(f"{node.name}__1", np.ones((), onnx.helper.tensor_dtype_to_np_dtype(dtype)))
    erf = graph.make_node("Erf", [source], shapes=[shape], dtypes=[dtype])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _select(graph: Any, node: Any) -> None:
    """Otherwise tf2onnx multiplies each choice by 0 or 1, and a NaN in the one not taken comes through."""
    if graph.get_dtype(node.input[1]) in _SELECTABLE:
        node.set_attr("handles_nan", True)


_TYPES = onnx.TensorProto
_SELECTABLE = (_TYPES.FLOAT, _TYPES.FLOAT16, _TYPES.DOUBLE, _TYPES.INT32, _TYPES.INT64)  # by ONNX Runtime

REWRITES = {"Erfc": _erfc, "Select": _select, "SelectV2": _select}
