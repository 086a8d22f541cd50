"""Rewrites on tf2onnx's graph, before conversion, for common ops that it lacks or converts wrongly."""

from typing import Any

import numpy as np
import onnx


def rewrite(graph: Any, nodes: list[Any]) -> list[Any]:
    for node in list(nodes):
        if node.type in REWRITES:
            REWRITES[node.type](graph, node)
    return list(graph.get_nodes())


def _erfc(graph: Any, node: Any) -> None:
    """Erfc as 1 - Erf. Keras writes the exact GELU with it."""
    (source,) = node.input
    dtype, shape = graph.get_dtype(source), graph.get_shape(source)
    one = _number(graph, f"{node.name}__1", 1, dtype)
    erf = graph.make_node("Erf", [source], shapes=[shape], dtypes=[dtype])
    node.type = "Sub"
    graph.replace_inputs(node, [one, erf.output[0]])


def _select(graph: Any, node: Any) -> None:
    """Select as Where. tf2onnx would multiply each branch by 0 or 1, letting a NaN in the other through."""
    if graph.get_dtype(node.input[1]) in _SELECTABLE:
        node.set_attr("handles_nan", True)


def _floor_mod(graph: Any, node: Any) -> None:
    """With integers, tf2onnx rounds towards zero. ONNX's Mod has the divisor's sign, as TensorFlow's has."""
    if graph.get_dtype(node.input[0]) in _SIGNED:
        node.type, node.skip_conversion = "Mod", True


def _floor_div(graph: Any, node: Any) -> None:
    """Integer floor division, which tf2onnx truncates: subtract the remainder, then divide exactly."""
    if graph.get_dtype(node.input[0]) in _SIGNED:
        dividend, divisor = node.input
        remainder = _add(graph, node, "Mod", dividend, divisor)
        graph.replace_input(node, dividend, _add(graph, node, "Sub", dividend, remainder), 0)


def _one_hot(graph: Any, node: Any) -> None:
    """OneHot with a row of zeros for a negative index, which ONNX would count from the end."""
    indices, depth = node.input[:2]
    if (dtype := graph.get_dtype(indices)) in _SIGNED:
        negative = _add(graph, node, "Less", indices, _number(graph, f"{node.name}__zero", 0, dtype))
        beyond = _add(graph, node, "Cast", depth, to=dtype)
        chosen = _add(graph, node, "Where", negative, beyond, indices)
        graph.copy_shape(indices, chosen)
        graph.replace_input(node, indices, chosen, 0)


def _band_part(graph: Any, node: Any) -> None:
    """tf2onnx multiplies by the band, which makes NaN of an infinity outside it."""
    data, (result,) = node.input[0], node.output
    if (dtype := graph.get_dtype(data)) in _SELECTABLE and node.inputs[0].type not in ("Const", "Fill"):
        one, zero = (_number(graph, f"{node.name}__number{n}", n, dtype) for n in (1, 0))
        ones = _add(graph, node, "Expand", one, _add(graph, node, "Shape", data))
        graph.copy_shape(data, ones)
        graph.replace_input(node, data, ones, 0)
        readers = graph.find_output_consumers(result)
        chosen = _add(graph, node, "Where", _add(graph, node, "Equal", result, zero), zero, data)
        graph.replace_all_inputs(result, chosen, readers)


def _add(graph: Any, node: Any, op: str, *inputs: str, **attributes: Any) -> str:
    """The result of a new ONNX node, which does part of the work of `node`."""
    return str(graph.make_node(op, list(inputs), attributes, op_name_scope=node.name).output[0])


def _number(graph: Any, name: str, number: int, dtype: int) -> str:
    array = np.array(number, onnx.helper.tensor_dtype_to_np_dtype(dtype))
    return str(graph.make_const(name, array).output[0])


_TYPES = onnx.TensorProto
_SIGNED = (_TYPES.INT32, _TYPES.INT64)
_SELECTABLE = (_TYPES.FLOAT, _TYPES.FLOAT16, _TYPES.DOUBLE, _TYPES.INT32, _TYPES.INT64)  # by ONNX Runtime

REWRITES = {
    "Erfc": _erfc,
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "MatrixBandPart": _band_part,
    "OneHot": _one_hot,
    "Select": _select,
    "SelectV2": _select,
}
