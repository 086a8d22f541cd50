"""An epilogue over stored numbers, with the scales of int8 tensors written into it.

This is the exact meaning of an integer layer. Its accumulator and the int8 tensors that are added to it reach
the output's steps through one fused multiply-add each, whose constants are worked out in float64.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgraft.ir.expression import Apply, Constant, Expression, Leaf, Load, Result, apply, substitute
from tensorgraft.ir.expression import constant as rounded
from tensorgraft.ir.layer import Conv, Layer, Pool
from tensorgraft.ir.tensor import INT8, Encoding, Tensor

Linear = tuple[Any, Any]  # a scale and an offset, each one number or one for each channel


def encoding_of(tensor: Tensor) -> Encoding | None:
    """The tensor's, if it is quantized to int8."""
    return tensor.encoding if tensor.dtype == INT8 else None


def accumulator(layer: Layer, tensors: Mapping[str, Tensor]) -> Linear | None:
    """For a window over int8, which computes with `stored - zero`: the way from that to its real result."""
    if not isinstance(layer, Conv | Pool) or not (encoding := encoding_of(tensors[layer.input])):
        return None
    return (layer.scale, layer.bias) if isinstance(layer, Conv) else (encoding.scale, 0.0)


def real(expression: Expression, tensors: Mapping[str, Tensor], result: Linear | None = None) -> Expression:
    """The same value, where a `Load` of an int8 tensor is its stored number and `Result` an accumulator."""

    def decoded(leaf: Leaf) -> Expression:
        if isinstance(leaf, Result) and result:
            return apply("Fma", leaf, *map(rounded, result))
        if isinstance(leaf, Load) and (encoding := encoding_of(tensors[leaf.tensor])):
            return apply("Mul", apply("Sub", leaf, rounded(encoding.zero)), rounded(encoding.scale))
        return leaf

    return substitute(expression, decoded)


def to_store(layer: Layer, tensors: Mapping[str, Tensor]) -> Expression:
    """As `real`, for the layer's epilogue. For an int8 output it gives the number to round and saturate."""
    result, output = accumulator(layer, tensors), encoding_of(tensors[layer.output])
    if output is None:
        return real(layer.epilogue, tensors, result)
    steps = 1 / output.scale.astype(np.float64)

    def term(node: Expression, scale: Any) -> tuple[Expression | None, Any, Any]:
        """`node * scale` as a value, a scale and an offset."""
        match node:
            case Constant(value) if _is_plain(node):
                return None, 0.0, value * scale
            case Apply("Mul", (inner, Constant() as factor) | (Constant() as factor, inner)) if _is_plain(
                factor
            ):
                return term(inner, scale * factor.value)
            case Apply("Div", (inner, Constant() as divisor)) if _is_plain(divisor) and divisor.value.all():
                return term(inner, scale / divisor.value)
            case Result() if result:
                return node, result[0] * scale, result[1] * scale
            case Load(name) if encoding := encoding_of(tensors[name]):
                return node, encoding.scale * scale, -encoding.zero * (encoding.scale * scale)
        return real(node, tensors, result), scale, 0.0

    def in_steps(node: Expression) -> Expression:
        match node:
            case Apply("Max" | "Min" as bound, (inner, Constant() as x) | (Constant() as x, inner)) if (
                _is_plain(x)
            ):
                limit = x.value * steps + output.zero
                saturates = np.all(limit < -127.5) if bound == "Max" else np.all(limit > 126.5)
                return in_steps(inner) if saturates else apply(bound, in_steps(inner), rounded(limit))
        # Only the outermost sum is taken apart: reordering deeper ones could cancel.
        addends = node.operands if isinstance(node, Apply) and node.operator == "Add" else (node,)
        terms = [term(addend, steps) for addend in addends]
        total: Expression = rounded(output.zero + sum(offset for *_, offset in terms))
        for value, scale, _ in terms:
            total = total if value is None else apply("Fma", value, rounded(scale), total)
        return total

    with np.errstate(over="ignore"):
        return in_steps(layer.epilogue)


def _is_plain(constant: Constant) -> bool:
    """Whether it is known now, finite, and the same in every row."""
    return type(constant) is Constant and constant.value.ndim < 2 and bool(np.isfinite(constant.value).all())
