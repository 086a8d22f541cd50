"""Folding BatchNormalization into the Conv, Gemm, or MatMul and Add before it.

Nothing is folded when another node or the caller reads a value that would change, and the new weights are
copies, so shared ones stay as they were.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import absorb
from tensorgraft.graph.nodes import constant, has_one_reader, operand, standard_op, writes

Array = NDArray[Any]


def fold_batchnorm(editor: Editor, node: ir.Node) -> None:
    data, last = node.inputs[0], _sole_source(node.inputs[0])
    statistics = [array.astype(np.float64) for array in map(constant, node.inputs[1:]) if array is not None]
    training = node.attributes.get_int("training_mode") or len(writes(node)) > 1
    if data is None or last is None or training or len(statistics) != 4 or (found := _linear(last)) is None:
        return
    product, weight, axis, bias_index = found
    bias = constant(operand(last, bias_index)) if operand(last, bias_index) else np.zeros(())
    if bias is None or any(array.shape != (weight.shape[axis],) for array in statistics):
        return
    gamma, beta, mean, variance = statistics
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        bias = (
            (bias.astype(np.float64) * last.attributes.get_float("beta", 1.0) - mean) * scale + beta
        ).astype(weight.dtype)
        along = scale.reshape(-1, *[1] * (weight.ndim - axis - 1))
        weight = (weight * along.astype(np.promote_types(weight.dtype, np.float32))).astype(
            weight.dtype, copy=False
        )
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):  # float16 weights can overflow
        return
    editor.set_input(product, 1, weight)
    editor.set_input(last, bias_index, bias)
    last.attributes.pop("beta", None)
    absorb(last, node)
    editor.replace(node, [data], rename=True)


def _sole_source(value: ir.Value | None) -> ir.Node | None:
    return value.producer() if value is not None and has_one_reader(value) else None


def _linear(last: ir.Node) -> tuple[ir.Node, Array, int, int] | None:
    """The node with the weight, the weight, its output axis, and which input of `last` is the bias."""
    op = standard_op(last)
    if op in ("Conv", "Gemm") and (weight := constant(last.inputs[1])) is not None:
        return last, weight, int(op == "Gemm" and not last.attributes.get_int("transB")), 2
    shape = last.outputs[0].shape
    if op == "Add" and shape is not None and len(shape) == 2:
        for index, value in enumerate(last.inputs):
            product = _sole_source(value)
            weight = constant(product.inputs[1]) if product and standard_op(product) == "MatMul" else None
            if product and weight is not None and weight.ndim == 2:
                return product, weight, 1, 1 - index
    return None
