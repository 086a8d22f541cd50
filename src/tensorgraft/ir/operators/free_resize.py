"""Resize along an axis of a free size: each tap's place and weight, as expressions of the output's place."""

import math

import onnx_ir as ir

from tensorgraft.ir.axes import Computed
from tensorgraft.ir.expression import RESULT, Expression, apply, constant, count
from tensorgraft.ir.operators.selection import require_exact
from tensorgraft.ir.operators.table import Unsupported
from tensorgraft.shapes.dim import Dim, quotient

TIE = 1e-6  # float32 can leave an exact half this far off; ONNX Runtime allows the same


def axis_map(node: ir.Node, old: Dim, new: Dim, scale: float | None) -> Computed:
    """Without a `scale`, it is the ratio of the sizes."""
    attributes = node.attributes
    if attributes.get_int("antialias", 0) or attributes.get_int("exclude_outside", 0):
        raise Unsupported("antialiasing or exclude_outside along a free size")
    for size in (old, new):
        require_exact(node, size)
    x, mode = _coordinate(node, old, new, scale), attributes.get_string("mode", "nearest")
    below = apply("Floor", x)
    fraction = apply("Sub", x, below)

    def inside(place: Expression) -> Expression:
        return apply("Min", apply("Max", place, 0), count(old - 1))

    if mode == "nearest":
        rounded = {
            "floor": below,
            "ceil": apply("Ceil", x),
            "round_prefer_floor": apply("Add", below, apply("Less", 0.5 + TIE, fraction)),
            "round_prefer_ceil": apply("Add", below, apply("LessOrEqual", 0.5 - TIE, fraction)),
        }.get(attributes.get_string("nearest_mode", "round_prefer_floor"))
        if rounded is None:
            raise Unsupported("an unknown way to round")
        return Computed((inside(rounded),))
    rest = apply("Sub", 1, fraction)
    if mode != "cubic":
        return Computed((inside(below), inside(apply("Add", below, 1))), (rest, fraction))
    a = attributes.get_float("cubic_coeff_a", -0.75)
    near, far = (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a)
    weights = (
        _polynomial(far, apply("Add", fraction, 1)),
        _polynomial(near, fraction),
        _polynomial(near, rest),
        _polynomial(far, apply("Add", rest, 1)),
    )
    return Computed(tuple(inside(apply("Add", below, tap)) for tap in range(-1, 3)), weights)


def _coordinate(node: ir.Node, old: Dim, new: Dim, scale: float | None) -> Expression:
    """Where each new pixel lies among the old ones."""
    if scale is None and isinstance(times := quotient(new, old), int):
        scale = times

    def unscaled(x: Expression) -> Expression:
        if scale is not None and math.frexp(scale)[0] == 0.5:  # as exact, and quicker
            return apply("Mul", x, 1 / scale)
        return apply("Div", x, apply("Div", count(new), count(old)) if scale is None else scale)

    middle = unscaled(apply("Add", RESULT, 0.5))
    match mode := node.attributes.get_string("coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return apply("Sub", middle, 0.5)
        case "pytorch_half_pixel":
            return apply("Where", count(new - 1), apply("Sub", middle, 0.5), 0)
        case "asymmetric":
            return unscaled(RESULT)
        case "align_corners":
            return apply("Div", apply("Mul", RESULT, count(old - 1)), apply("Max", count(new - 1), 1))
        case "tf_half_pixel_for_nn":
            return middle
    raise Unsupported(f"the coordinate transformation '{mode}' along a free size")


def _polynomial(coefficients: tuple[float, ...], x: Expression) -> Expression:
    total: Expression = constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = apply("Add", apply("Mul", total, x), coefficient)
    return total
