"""Matrix products by a constant, which are convolutions with a window of one pixel."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.layers.expression import RESULT, Expression, apply
from tensorgraft.layers.layer import Conv
from tensorgraft.layers.operators.draft import Draft, natural
from tensorgraft.layers.operators.table import (
    Unsupported,
    constant_array,
    dims,
    lowers,
    operand,
    optional_operand,
)


@lowers("MatMul")
def matmul(draft: Draft, node: ir.Node) -> None:
    matrix = _matrix(node)
    held = draft.view(operand(node, 0)).order
    # Rows may come in any order, so long as the summed axis is last.
    order = held if held[-1] == len(held) - 1 else natural(len(held))
    source, output = draft.read(operand(node, 0), order), draft.write(node.outputs[0], order)
    draft.add(_product(node, source, output, matrix.T))


@lowers("Gemm")
def gemm(draft: Draft, node: ir.Node) -> None:
    matrix = _matrix(node)
    weight = matrix if node.attributes.get_int("transB", 0) else matrix.T
    order = (1, 0) if node.attributes.get_int("transA", 0) else (0, 1)
    source = draft.read(operand(node, 0), order)
    if dims(operand(node, 0))[order[1]] != weight.shape[1]:
        raise Unsupported("weights and input whose shapes do not match")
    output = draft.write(node.outputs[0], (0, 1))
    alpha, beta = node.attributes.get_float("alpha", 1.0), node.attributes.get_float("beta", 1.0)
    epilogue = RESULT if alpha == 1 else apply("Mul", RESULT, alpha)
    if (addend := optional_operand(node, 2)) is not None and beta != 0:
        shift = beta * constant_array(addend, "bias").astype(np.float32)
        if any(n not in (1, m) for n, m in zip(shift.shape[::-1], dims(node.outputs[0])[::-1], strict=False)):
            raise Unsupported("a bias that does not broadcast to the output")
        epilogue = apply("Add", epilogue, draft.broadcast(shift, (0, 1)))
    draft.add(_product(node, source, output, weight, epilogue))


def _matrix(node: ir.Node) -> NDArray[Any]:
    matrix = constant_array(operand(node, 1), "weights")
    if matrix.ndim != 2:
        raise Unsupported(f"weights of rank {matrix.ndim}")
    return matrix


def _product(
    node: ir.Node, source: str, output: str, weight: NDArray[Any], epilogue: Expression = RESULT
) -> Conv:
    return Conv(
        nodes=(str(node.name),),
        input=source,
        output=output,
        weight=weight[:, None, None, :],
        bias=np.zeros(len(weight), np.float32),
        epilogue=epilogue,
    )
