"""Matrix products. One by a constant is a convolution with a window of one pixel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.ir.expression import RESULT, Expression, apply
from tensorgraft.ir.layer import Conv, MatMul
from tensorgraft.ir.operators.movement import write_reshaped
from tensorgraft.ir.operators.program_builder import Order, ProgramBuilder, channels_last, natural
from tensorgraft.ir.operators.selection import repeat
from tensorgraft.ir.operators.table import (
    Unsupported,
    constant_array,
    dims,
    is_constant,
    lowers,
    operand,
    optional_operand,
)
from tensorgraft.ir.passes.rewriting import with_result_replaced
from tensorgraft.shapes.dim import Dims

Epilogue = Callable[[Order], Expression]  # for an output held in that order

_BY_TOKEN: Order = (0, 2, 1, 3)
_NARROWEST = 16  # channels of a group that a tensor core takes as it is


@lowers("MatMul")
def matmul(builder: ProgramBuilder, node: ir.Node) -> None:
    """In int8 only by a constant matrix."""
    left, right, output = operand(node, 0), operand(node, 1), node.outputs[0]
    if _is_by_head(builder, left, right):
        _multiply_heads(builder, node, left, _array(right), output)
        return
    shape = dims(output)
    if len(_shape(right)) == 1:
        right, shape = _reshaped(builder, node, right, (-1, 1)), (*shape, 1)
    if len(_shape(left)) == 1:
        left, shape = _reshaped(builder, node, left, (1, -1)), (*shape[:-1], 1, shape[-1])
    matrices = output if shape == dims(output) else builder.step(output, shape)
    multiply(builder, node, left, right, matrices, lambda order: RESULT)
    if matrices is not output:
        write_reshaped(builder, node, matrices, output)


@lowers("Gemm")
def gemm(builder: ProgramBuilder, node: ir.Node) -> None:
    """In int8 only by a constant matrix."""
    left, right = (
        _transposed(builder, operand(node, index))
        if node.attributes.get_int(flag, 0)
        else operand(node, index)
        for index, flag in enumerate(("transA", "transB"))
    )
    alpha, beta = node.attributes.get_float("alpha", 1.0), node.attributes.get_float("beta", 1.0)

    def epilogue(order: Order) -> Expression:
        product = RESULT if alpha == 1 else apply("Mul", RESULT, alpha)
        if (addend := optional_operand(node, 2)) is None or beta == 0:
            return product
        if any(
            n not in (1, m) for n, m in zip(_shape(addend)[::-1], dims(node.outputs[0])[::-1], strict=False)
        ):
            raise Unsupported("a bias that does not broadcast to the output")
        if is_constant(addend):
            return apply("Add", product, builder.broadcast(beta * _array(addend).astype(np.float32), order))
        return apply("Add", product, apply("Mul", builder.leaf(addend, order), beta))

    multiply(builder, node, left, right, node.outputs[0], epilogue)


def multiply(
    builder: ProgramBuilder,
    node: ir.Node,
    left: ir.Value,
    right: ir.Value,
    output: ir.Value,
    epilogue: Epilogue,
) -> None:
    """Both factors have two axes at least."""
    nodes, shape = (str(node.name),), dims(output)
    rank = len(shape)
    if _shape(left)[-1] != _shape(right)[-2]:
        raise Unsupported("factors whose shapes do not match")
    for weights, source, summed in ((right, left, rank - 1), (left, right, rank - 2)):
        if is_constant(weights) and len(_shape(weights)) == 2:
            # Rows may come in any order, so long as the summed axis is last.
            held = builder.view(source).order
            order = held if held[-1] == summed else channels_last(rank, summed)
            weight = _array(weights).T if weights is right else _array(weights)
            layer = Conv(
                nodes=nodes,
                input=builder.read(source, order),
                output=builder.write(output, order),
                weight=weight[:, None, None, :],
                bias=np.zeros(len(weight), np.float32),
                epilogue=epilogue(order),
            )
            builder.add(layer)
            return
    if _shape(left)[-1] == 1:  # as of positions and frequencies, whose product must keep all its bits
        order = natural(rank)
        outer = apply("Mul", builder.leaf(left, order), builder.leaf(right, order))
        builder.pointwise(node, output, order, with_result_replaced(epilogue(order), outer))
        return
    own = _shape(right)[:-2]
    repeats = (
        is_constant(right) and shape[0] != 1 and 0 < len(own) < rank - 2 and own == shape[-2 - len(own) : -2]
    )
    left = _stacked(builder, node, left, shape[:-2])
    right = _stacked(builder, node, right, (1,) * (rank - 2 - len(own)) + own if repeats else shape[:-2])
    order, transposed = natural(rank), builder.view(right).order[-1] == rank - 2
    product = MatMul(
        nodes=nodes,
        left=builder.read(left, order),
        right=builder.read(right, channels_last(rank, rank - 2) if transposed else order),
        transposed=transposed,
        output=builder.write(output, order),
        epilogue=epilogue(order),
    )
    builder.add(product)


def _is_by_head(builder: ProgramBuilder, left: ir.Value, right: ir.Value) -> bool:
    """Whether each head has a constant matrix, and the heads of a token lie side by side."""
    if is_constant(left) or not is_constant(right) or builder.view(left).order != _BY_TOKEN:
        return False
    shape = _array(right).shape
    return (
        len(shape) == 3
        and shape[:2] == dims(left)[1::2]
        and all(size % _NARROWEST == 0 for size in shape[1:])
    )


def _multiply_heads(
    builder: ProgramBuilder, node: ir.Node, left: ir.Value, stack: NDArray[Any], output: ir.Value
) -> None:
    """That is a grouped convolution, which needs no copy of the heads."""
    (sequences, _, tokens, _), (heads, depth, width) = dims(left), stack.shape
    rows, result = (builder.step(left, (sequences, tokens, heads * size)) for size in (depth, width))
    builder.copy((), builder.view(left).tensor, natural(4), builder.write(rows, natural(3)))
    conv = Conv(
        nodes=(str(node.name),),
        input=builder.view(rows).tensor,
        output=builder.write(result, natural(3)),
        weight=stack.mT.reshape(-1, 1, 1, depth),
        bias=np.zeros(heads * width, np.float32),
        groups=heads,
    )
    builder.add(conv)
    builder.copy((), conv.output, natural(3), builder.write(output, _BY_TOKEN))


def _stacked(builder: ProgramBuilder, node: ir.Node, value: ir.Value, leading: Dims) -> ir.Value:
    """An activation with a matrix for each one of the output."""
    shape = (*leading, *_shape(value)[-2:])
    if not is_constant(value) and dims(value) == shape:
        return value
    stack, order = builder.step(value, shape), natural(len(shape))
    if is_constant(value):
        builder.pointwise(node, stack, order, builder.leaf(value, order))
    else:
        repeat(builder, node, value, stack)
    return stack


def _reshaped(builder: ProgramBuilder, node: ir.Node, vector: ir.Value, shape: tuple[int, int]) -> ir.Value:
    if is_constant(vector):
        return _constant(vector, _array(vector).reshape(shape))
    matrix = builder.step(vector, [dims(vector)[0] if size == -1 else size for size in shape])
    write_reshaped(builder, node, vector, matrix)
    return matrix


def _transposed(builder: ProgramBuilder, matrix: ir.Value) -> ir.Value:
    if is_constant(matrix):
        return _constant(matrix, _array(matrix).T)
    transposed = builder.step(matrix, dims(matrix)[::-1])
    builder.alias(transposed, matrix, (1, 0))
    return transposed


def _constant(like: ir.Value, array: NDArray[Any]) -> ir.Value:
    return ir.Value(name=like.name, type=like.type, const_value=ir.Tensor(array))


def _array(value: ir.Value) -> NDArray[Any]:
    return constant_array(value, "weights")


def _shape(value: ir.Value) -> Dims:
    return _array(value).shape if is_constant(value) else dims(value)
