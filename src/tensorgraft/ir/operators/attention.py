"""Attention, as one node or in pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.shapes import known_shape
from tensorgraft.ir.expression import Expression, apply, constant
from tensorgraft.ir.layer import Attention
from tensorgraft.ir.operators.masks import HIDING, HUGE, Masks
from tensorgraft.ir.operators.matcher import Matcher, either_way, recognises, scalar
from tensorgraft.ir.operators.movement import reshaped, write_reshaped
from tensorgraft.ir.operators.program_builder import Order, ProgramBuilder, natural
from tensorgraft.ir.operators.table import (
    Unsupported,
    axis_of,
    dims,
    is_constant,
    lowers,
    operand,
    optional_operand,
)
from tensorgraft.shapes.dim import Dims, fixed, is_free, product

MAX_DEPTH = 256  # of a head
_BY_TOKEN: Order = (0, 2, 1, 3)


@lowers("Attention")
def attention(builder: ProgramBuilder, node: ir.Node) -> None:
    """Heads of up to 256 channels; without a cache, a soft cap or the extra outputs. Never in int8."""
    if any(node.inputs[4:]):
        raise Unsupported("a cache of keys and values")
    if node.attributes.get_float("softcap", 0.0):
        raise Unsupported("a soft cap")
    if unknown := set(node.attributes) - _ATTRIBUTES:
        raise Unsupported(f"the attribute '{min(unknown)}'")
    given, output = [operand(node, index) for index in range(3)], node.outputs[0]
    counts = [node.attributes.get_int(name, 0) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    if split := len(dims(given[0])) == 4:
        counts = [fixed(dims(value)[1]) for value in given]
    heads = counts[0]
    if not all(counts) or heads % counts[1] or counts[1] != counts[2] or len({x.dtype for x in given}) > 1:
        raise Unsupported("queries, keys and values that do not match")
    if split and (shared := _shared_heads(Matcher(builder, node), *given[1:])):
        given[1:] = shared
    query, key, value = (_side_by_side(builder, x, _BY_TOKEN) if split else x for x in given)
    channels = fixed(dims(value)[2]) * fixed(dims(query)[2]) // fixed(dims(key)[2])
    scale = node.attributes.get_float("scale", (fixed(dims(query)[2]) // heads) ** -0.5)
    if scale <= 0 or max(fixed(dims(query)[2]), channels) > MAX_DEPTH * heads:
        raise Unsupported(f"heads of more than {MAX_DEPTH} channels, or a scale that is not positive")
    masks = Masks(Matcher(builder, node), (dims(query)[0], heads, dims(query)[1], dims(key)[1]))
    mask = None
    if (hidden := optional_operand(node, 3)) is not None:
        if (known_shape(hidden) or ())[-1:] != masks.shape[3:]:
            raise Unsupported("a mask that is shorter than the keys")
        mask = masks.read(hidden, masks.shape)
        mask = apply("Where", mask, 0, -np.inf) if hidden.dtype == ir.DataType.BOOL else mask
    result = builder.step(output, (*dims(query)[:2], channels)) if split else output
    causal = bool(node.attributes.get_int("is_causal", 0))
    _add(masks, (query, key, value), result, scale, mask, causal=causal, guarded=True)
    if split:
        _write_by_head(builder, result, output)


_ATTRIBUTES = {
    "is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale",
    "softcap", "softmax_precision",
}  # fmt: skip


@dataclass(frozen=True)
class _Masking:
    """A node that adds a mask to scores, or puts a number in the place of some."""

    node: ir.Node
    scores: ir.Value
    factor: float  # by which its result is multiplied on the way to the softmax


@dataclass(frozen=True)
class _Scores:
    matcher: Matcher
    matmul: ir.Node
    scale: float
    maskings: tuple[_Masking, ...]  # in running order


@recognises("MatMul")
def in_pieces(builder: ProgramBuilder, node: ir.Node) -> bool:
    matcher, weights, value = Matcher(builder, node), operand(node, 0), operand(node, 1)
    if is_constant(weights) or is_constant(value) or min(len(dims(weights)), len(dims(value))) < 2:
        return False
    shape = dims(weights)
    weights, guarded = _unguarded(matcher, _unmoved(matcher, weights))
    softmax = matcher.take(_unmoved(matcher, weights), "Softmax")
    if not softmax or axis_of(softmax, -1) != len(dims(operand(softmax, 0))) - 1:
        return False
    found = _scores(matcher, operand(softmax, 0), shape, 1.0)
    if not found or not _is_private(found.matcher.nodes):
        return False
    matcher = found.matcher
    (query, first), (key, second) = (matcher.unscaled(operand(found.matmul, index)) for index in (0, 1))
    factors = query, key, value
    if any(is_constant(x) or x.dtype != value.dtype or dims(x)[:-2] != shape[:-2] for x in factors):
        return False
    depths = dims(query)[-1], dims(value)[-1]
    if min(len(dims(x)) for x in factors) < 2 or is_free(*depths) or max(depths) > MAX_DEPTH:
        return False
    heads = max(_count_heads(matcher, factor) for factor in factors)
    masks = Masks(matcher, (product(shape[:-2]) // heads, heads, *shape[-2:]))
    try:
        mask = _mask(masks, found.maskings)
    except Unsupported:
        return False

    def join(x: ir.Value, order: Order) -> ir.Value:
        return _side_by_side(builder, reshaped(builder, node, x, (*masks.shape[:2], *dims(x)[-2:])), order)

    joined = [join(query, _BY_TOKEN)]
    if shape[:-2] == masks.shape[:2] and (
        shared := _shared_heads(matcher, _untransposed(matcher, key), value)
    ):
        joined += [_side_by_side(builder, x, _BY_TOKEN) for x in shared]
    else:
        joined += join(key, (0, 3, 1, 2)), join(value, _BY_TOKEN)
    output, by_head = node.outputs[0], (*masks.shape[:3], dims(value)[-1])
    result = builder.step(output, (*dims(joined[0])[:2], heads * dims(value)[-1]))
    _add(masks, joined, result, found.scale * first * second, mask, causal=False, guarded=guarded)
    split = output if dims(output) == by_head else builder.step(output, by_head)
    _write_by_head(builder, result, split)
    if split is not output:
        write_reshaped(builder, node, split, output)
        builder.reshaped_from[output] = split
    return True


def _unmoved(matcher: Matcher, value: ir.Value) -> ir.Value:
    """The value before casts, and before reshapes that leave its rows whole."""
    value = matcher.uncast(value)
    node = matcher.peek(value, "Flatten", "Reshape")
    if not node or dims(operand(node, 0))[-1] != dims(value)[-1]:
        return value
    matcher.nodes.append(node)
    return _unmoved(matcher, operand(node, 0))


def _unguarded(matcher: Matcher, value: ir.Value) -> tuple[ir.Value, bool]:
    """The value before NaN was turned to 0, and whether it was."""
    choice = matcher.peek(value, "Where")
    test = choice and matcher.peek(operand(choice, 0), "IsNaN")
    if (
        not choice
        or not test
        or operand(test, 0) is not operand(choice, 2)
        or scalar(operand(choice, 1)) != 0
    ):
        return value, False
    matcher.nodes += [choice, test]
    return operand(test, 0), True


def _scores(matcher: Matcher, value: ir.Value, shape: Dims, factor: float) -> _Scores | None:
    """The way back from the softmax to the product of queries and keys."""
    if is_constant(value) or product(dims(value)) != product(shape) or len(matcher.nodes) > 32:
        return None
    earlier, number = matcher.unscaled(_unmoved(matcher, value))
    if earlier is not value:
        return _scores(matcher, earlier, shape, factor * number)
    node = matcher.take(value, "MatMul", "Add", "Sub", "Where")
    if not node or dims(value)[-2:] != shape[-2:]:
        return None
    if node.op_type == "MatMul":
        return _Scores(matcher, node, factor, ())
    for scores in node.inputs[1:] if node.op_type == "Where" else [x for x, _ in either_way(node)]:
        if (
            scores
            and scores.shape == value.shape
            and (found := _scores(matcher.branch(), scores, shape, factor))
        ):
            return replace(found, maskings=(*found.maskings, _Masking(node, scores, factor)))
    return None


def _is_private(nodes: Sequence[ir.Node]) -> bool:
    """Whether only the first node's result is wanted. Otherwise the scores are computed anyway."""
    outputs = [node.outputs[0] for node in nodes[1:]]
    return not any(value.is_graph_output() or set(value.consumers()) - set(nodes) for value in outputs)


def _count_heads(matcher: Matcher, factor: ir.Value) -> int:
    """Any way to group the leading axes is right; the one that the model began with needs no copies."""
    while len(dims(factor)) == 3 and (node := matcher.peek(factor, "Reshape")):
        source = operand(node, 0)
        if dims(source)[-2:] != dims(factor)[-2:]:
            break
        factor = source
    heads = dims(factor)[-3] if len(dims(factor)) > 3 else 1
    return heads if isinstance(heads, int) else 1


def _mask(masks: Masks, maskings: Sequence[_Masking]) -> Expression | None:
    total: Expression | None = None
    for masking in maskings:
        node, frame = masking.node, dims(masking.scores)
        other = operand(node, int(node.inputs[-2] is masking.scores) + len(node.inputs) - 2)
        if node.op_type == "Where":
            fill = (scalar(other) or 0) * masking.factor
            if fill > (HIDING if masking is maskings[-1] else -HUGE):
                raise Unsupported("scores that are replaced by a number which still counts")
            # Added to a score, the fill has to swallow it, so that a row of nothing else is uniform.
            choices = constant(min(fill, -HUGE)), total or constant(0)
            condition = masks.read(operand(node, 0), frame)
            total = apply("Where", condition, *(choices if other is node.inputs[1] else choices[::-1]))
        else:
            term, factor = masks.read(other, frame), masking.factor * (-1 if node.op_type == "Sub" else 1)
            term = term if factor == 1 else apply("Mul", term, factor)
            total = term if total is None else apply("Add", total, term)
    return total


def _add(
    masks: Masks,
    factors: Sequence[ir.Value],
    output: ir.Value,
    scale: float,
    mask: Expression | None,
    *,
    causal: bool,
    guarded: bool,
) -> None:
    builder = masks.matcher.builder
    mask, causal = masks.settled(masks.matcher.nodes[0], mask, causal)
    query, key, value = (builder.read(factor, natural(3)) for factor in factors)
    layer = Attention(
        nodes=masks.matcher.names,
        query=query,
        key=key,
        value=value,
        output=builder.write(output, natural(3)),
        heads=fixed(masks.shape[1]),
        group=fixed(dims(factors[0])[2]) // fixed(dims(factors[1])[2]),
        scale=scale,
        mask=mask,
        causal=causal,
        guarded=guarded and mask is not None,
    )
    builder.add(layer)


def _side_by_side(builder: ProgramBuilder, value: ir.Value, order: Order) -> ir.Value:
    """The value as (sequences, tokens, channels). `order` gives sequences, tokens, heads and depth."""
    sequences, tokens, heads, depth = (dims(value)[axis] for axis in order)
    joined, view = builder.step(value, (sequences, tokens, heads * depth)), builder.view(value)
    builder.copy((), view.tensor, view.moves(order), builder.write(joined, natural(3)))
    return joined


def _write_by_head(builder: ProgramBuilder, joined: ir.Value, output: ir.Value) -> None:
    builder.copy((), builder.read(joined, natural(3)), natural(3), builder.write(output, _BY_TOKEN))


def _before_regrouping(matcher: Matcher, value: ir.Value) -> ir.Value:
    """The value before reshapes that leave its last two axes alone."""
    while node := matcher.peek(value, "Reshape", "Unsqueeze"):
        if dims(operand(node, 0))[-2:] != dims(value)[-2:]:
            break
        value = operand(node, 0)
    return value


def _untransposed(matcher: Matcher, value: ir.Value) -> ir.Value | None:
    node = matcher.peek(_before_regrouping(matcher, value), "Transpose")
    order = list(node.attributes.get_ints("perm", ())) if node else []
    swaps = order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
    return operand(node, 0) if node and swaps else None


def _shared_heads(matcher: Matcher, key: ir.Value | None, value: ir.Value) -> list[ir.Value] | None:
    """Keys and values before each of their heads was repeated for a group of queries.

    Exporters unsqueeze (sequences, heads, tokens, depth) after the heads, expand there, and merge the two.
    """
    found, shapes = [], set()
    for repeated in key, value:
        expand = repeated and matcher.peek(_before_regrouping(matcher, repeated), "Expand")
        if not expand or len(wide := dims(expand.outputs[0])) != 5:
            return None
        source = _before_regrouping(matcher, operand(expand, 0))
        if dims(operand(expand, 0)) != (*wide[:2], 1, *wide[3:]) or dims(source) != (*wide[:2], *wide[3:]):
            return None
        found.append(source)
        shapes.add(wide[:3])
    (sequences, *heads), *others = shapes
    return None if others or sequences != dims(value)[0] or is_free(*heads) else found
