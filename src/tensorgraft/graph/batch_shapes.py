"""Output shapes that ONNX's inference loses once the batch is free."""

import math
from collections.abc import Callable

import onnx_ir as ir

from tensorgraft.graph.arithmetic import Arithmetic, Term, to_dim, to_terms, unknown
from tensorgraft.graph.nodes import are_constant, constant, operand, standard_op

_TO_THE_END = 2**31 - 1  # exporters write the largest int32 or int64


def refine(node: ir.Node, arithmetic: Arithmetic) -> None:
    """Fills in the dimensions of the node's output that follow from the batch."""
    rule = _RULES.get(standard_op(node))
    if rule is None:
        return
    data, output = node.inputs[0], node.outputs[0]
    if data is None or data.shape is None or (output.shape is not None and output.shape.is_static()):
        return
    terms = rule(node, to_terms(data.shape), arithmetic)
    if terms is not None:
        dims = [to_dim(term) for term in terms]
        inferred = dims if output.shape is None else output.shape
        output.shape = ir.Shape(
            [old if new is None else new for new, old in zip(dims, inferred, strict=True)]
        )


def _vector(node: ir.Node, index: int, arithmetic: Arithmetic) -> list[Term] | None:
    terms = arithmetic.terms(operand(node, index))
    return None if terms is None or terms.ndim != 1 else list(terms)


def _reshape(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    target = _vector(node, 1, arithmetic)
    if target is None:
        return None
    if not node.attributes.get_int("allowzero"):
        target = [dims[axis] if size == 0 and axis < len(dims) else size for axis, size in enumerate(target)]
    rest = math.prod(size for size in target if size != -1)
    return [math.prod(dims) / rest if size == -1 else size for size in target]


def _flatten(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term]:
    axis = node.attributes.get_int("axis", 1)
    return [math.prod(dims[:axis]), math.prod(dims[axis:])]


def _concat(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    shapes = [value.shape for value in node.inputs if value is not None and value.shape is not None]
    if len(shapes) < len(node.inputs):
        return None
    axis = node.attributes.get_int("axis", 0)
    dims[axis] = sum(to_terms(shape)[axis] for shape in shapes)
    return dims


def _expand(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    target = _vector(node, 1, arithmetic)
    if target is None:
        return None
    pairs = zip([1] * (len(target) - len(dims)) + dims, [1] * (len(dims) - len(target)) + target, strict=True)
    return [b if a in (1, b) else a if b == 1 else unknown() for a, b in pairs]


def _tile(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    repeats = _vector(node, 1, arithmetic)
    if repeats is None or len(repeats) != len(dims):
        return None
    return [dim * count for dim, count in zip(dims, repeats, strict=True)]


def _pad(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    amounts = _vector(node, 1, arithmetic)
    axes = range(len(dims)) if operand(node, 3) is None else constant(operand(node, 3))
    if amounts is None or axes is None or len(amounts) != 2 * len(axes):
        return None
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        dims[axis] += before + after
    return dims


def _resize(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    if (
        "axes" in node.attributes
        or node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return None
    scales = constant(operand(node, 2))
    if scales is not None and scales.size == len(dims):
        return [dim if scale == 1 else unknown() for dim, scale in zip(dims, scales.flat, strict=True)]
    sizes = _vector(node, 3, arithmetic)
    return sizes if sizes and len(sizes) == len(dims) else None


def _range(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    start, end, step = (arithmetic.terms(value) for value in node.inputs)
    if start is None or end is None or step is None or start.item() != 0 or step.item() != 1:
        return None
    return [end.item()]


def _slice(node: ir.Node, dims: list[Term], arithmetic: Arithmetic) -> list[Term] | None:
    starts, ends, axes, steps = (_vector(node, index, arithmetic) for index in range(1, 5))
    if starts is None or ends is None or not are_constant(node.inputs[3:]):
        return None
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=False
    ):
        whole = start == 0 and step == 1 and (end == dims[axis] or (end.is_Integer and end >= _TO_THE_END))
        dims[axis] = dims[axis] if whole else unknown()
    return dims


_RULES: dict[str | None, Callable[[ir.Node, list[Term], Arithmetic], list[Term] | None]] = {
    "Concat": _concat,
    "ConstantOfShape": lambda node, dims, arithmetic: _vector(node, 0, arithmetic),
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
}
