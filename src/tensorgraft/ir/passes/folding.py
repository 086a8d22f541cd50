"""Folds a scale or a shift for each channel, from the start of a convolution's epilogue into its weights."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.expression import RESULT, Apply, Constant, Expression, fold, walk
from tensorgraft.ir.layer import Conv, Layer

Vector = NDArray[np.float32]


@np.errstate(all="ignore")  # a fold that overflows is found and left undone
def fold_affine(layer: Layer) -> Layer:
    """A floating-point convolution with as little as can be left in its epilogue. Other layers pass."""
    if isinstance(layer, Conv) and (step := _first_step(layer.epilogue)) and (affine := _as_affine(step)):
        folded = _scaled_and_shifted(layer, *affine)
        if folded is not None:
            return fold_affine(replace(folded, epilogue=_without(layer.epilogue, step)))
    return layer


def _first_step(epilogue: Expression) -> Apply | None:
    """The only operation that reads the result."""
    steps = [n for n in walk(epilogue) if isinstance(n, Apply) and RESULT in n.operands]
    return steps[0] if len(steps) == 1 else None


def _as_affine(step: Apply) -> tuple[Vector, Vector] | None:
    """The step as `result * scale + shift`."""
    vectors = [o.value for o in step.operands if isinstance(o, Constant) and o.value.ndim <= 1]
    if not vectors:
        return None
    value, result_first = vectors[0], step.operands[0] is RESULT
    one, zero = np.ones_like(value), np.zeros_like(value)
    match step.operator:
        case "Add":
            return one, value
        case "Sub":
            return (one, -value) if result_first else (-one, value)
        case "Mul":
            return value, zero
        case "Div" if result_first:
            return one / value, zero
    return None


def _scaled_and_shifted(conv: Conv, scale: Vector, shift: Vector) -> Conv | None:
    """None if the weights' type cannot hold the scaled weights to its usual precision."""
    weight, bias = conv.weight, conv.bias * scale + shift
    if (scale != 1).any():
        exact = weight.astype(np.float32) * scale.reshape(-1, 1, 1, 1)
        weight = exact.astype(weight.dtype)
        error, size = (np.abs(a).max(axis=(1, 2, 3)) for a in (weight.astype(np.float32) - exact, exact))
        if not (error <= float(np.spacing(weight.dtype.type(1))) * size).all():
            return None
    return replace(conv, weight=weight, bias=bias) if np.isfinite(bias).all() else None


def _without(epilogue: Expression, step: Apply) -> Expression:
    def visit(node: Expression, operands: list[Expression]) -> Expression:
        if node is step:
            return RESULT
        return Apply(node.operator, tuple(operands)) if isinstance(node, Apply) else node

    return fold(epilogue, visit)
