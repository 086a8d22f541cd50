"""What the passes share: questions about single layers, and changes that keep what they compute."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tensorgraft.ir import terms
from tensorgraft.ir.axes import AxisMap, Strided, Taps
from tensorgraft.ir.expression import (
    RESULT,
    Apply,
    Constant,
    Expression,
    Load,
    Result,
    apply,
    compact,
    substitute,
    walk,
)
from tensorgraft.ir.layer import (
    Attention,
    Composite,
    Concat,
    Conv,
    Indexed,
    InputLayer,
    Layer,
    Lookup,
    MatMul,
    Normalise,
    Opaque,
    Pointwise,
    Recurrent,
    Reduce,
    Resample,
    Take,
)
from tensorgraft.ir.program import Program

L = TypeVar("L", bound=Layer)


def inlined(program: Program) -> Program:
    """An unfused program with the steps of each composite layer in its place."""
    layers: list[Layer] = []
    tensors = dict(program.tensors)
    for layer in program.layers:
        if isinstance(layer, Composite):
            tensors |= layer.steps.tensors
        layers += layer.steps.layers if isinstance(layer, Composite) else [layer]
    return replace(program, layers=tuple(layers), tensors=tensors)


def redirected(layer: Layer, old: str, new: str) -> Layer:
    """The layer, reading another tensor in place of one."""

    def renamed(name: str) -> str:
        return new if name == old else name

    match layer:
        case Take():
            layer = replace(
                layer, input=renamed(layer.input), places=with_load_replaced(layer.places, old, Load(new))
            )
        case Recurrent():
            lengths, *initial = (name and renamed(name) for name in (layer.lengths, *layer.initial))
            layer = replace(layer, input=renamed(layer.input), initial=tuple(initial), lengths=lengths)
        case InputLayer():
            layer = replace(layer, input=renamed(layer.input))
        case Opaque():
            layer = replace(layer, inputs=tuple(name and renamed(name) for name in layer.inputs))
        case Indexed():
            body = terms.rewritten(
                layer.body,
                lambda x: (
                    replace(x, source=renamed(x.source))
                    if isinstance(x, terms.Read) and isinstance(x.source, str)
                    else x
                ),
            )
            operands = tuple(replace(held, tensor=renamed(held.tensor)) for held in layer.operands)
            unchecked = tuple((renamed(name), sizes) for name, sizes in layer.unchecked)
            layer = replace(layer, body=body, operands=operands, unchecked=unchecked)
        case Concat():
            layer = replace(layer, inputs=tuple(map(renamed, layer.inputs)))
        case MatMul():
            layer = replace(layer, left=renamed(layer.left), right=renamed(layer.right))
        case Lookup():
            layer = replace(layer, indices=tuple(map(renamed, layer.indices)))
        case Attention():
            mask = layer.mask and with_load_replaced(layer.mask, old, Load(new))
            query, key, value = map(renamed, (layer.query, layer.key, layer.value))
            layer = replace(layer, query=query, key=key, value=value, mask=mask)
        case Reduce() | Normalise():
            layer = replace(layer, operand=with_load_replaced(layer.operand, old, Load(new)))
    return replace(layer, epilogue=with_load_replaced(layer.epilogue, old, Load(new)))


def with_load_replaced(expression: Expression, tensor: str, value: Expression) -> Expression:
    """The expression with `value` in place of a tensor, and one Load for each tensor still read."""
    shared: dict[str, Expression] = {n.tensor: n for n in walk(value) if isinstance(n, Load)}
    shared[tensor] = value
    return substitute(expression, lambda n: shared.setdefault(n.tensor, n) if isinstance(n, Load) else n)


def with_result_replaced(epilogue: Expression, value: Expression) -> Expression:
    return substitute(epilogue, lambda leaf: value if isinstance(leaf, Result) else leaf)


def as_pointwise(layer: Layer, result: str) -> Pointwise:
    """The layer's epilogue alone, given a tensor that holds its result."""
    epilogue = with_result_replaced(layer.epilogue, Load(result))
    return Pointwise(nodes=layer.nodes, output=layer.output, epilogue=epilogue)


def has_table(layer: Layer) -> bool:
    """Whether one of the layer's constants differs from row to row."""
    return any(isinstance(leaf, Constant) and leaf.value.ndim > 1 for x in layer.formulas for leaf in walk(x))


def composed(first: Resample, second: Resample) -> Resample | None:
    """One layer for both, if they only select and need no more than one fill."""
    if not (first.selects and second.selects and isinstance(first.epilogue, Result)):
        return None
    if first.fills and second.fills and first.fill != second.fill:
        return None
    axes: list[AxisMap | None] = []
    for a, b in zip(first.axes, second.axes, strict=True):
        if isinstance(a, Taps) and isinstance(b, Taps):
            axes.append(Taps(np.where(b.index < 0, b.index, a.index[b.index, 0])))
        elif isinstance(a, Strided) and isinstance(b, Strided):
            axes.append(Strided(a.first + b.first * a.step, a.step * b.step))
        elif a and b:
            return None
        else:
            axes.append(a or b)
    return replace(
        second, input=first.input, axes=tuple(axes), fill=first.fill if first.fills else second.fill
    )


def rejoined(concat: Concat, parts: Sequence[Layer]) -> Resample | None:
    """One layer for a Concat and its inputs' writers, if they only select along its axis and negate."""
    indices, signs, rank = [], [], 0
    for part in parts:
        if not isinstance(part, Resample) or not part.selects or part.fills or part.reads != parts[0].reads:
            return None
        negates = isinstance(part.epilogue, Apply) and part.epilogue.operator == "Neg"
        core = part.epilogue.operands[0] if isinstance(part.epilogue, Apply) and negates else part.epilogue
        taps = part.axes[concat.axis]
        if not isinstance(taps, Taps) or sum(map(bool, part.axes)) > 1 or not isinstance(core, Result):
            return None
        rank = len(part.axes)
        indices.append(taps.index)
        signs.append(np.full(len(taps.index), -1.0 if negates else 1.0))
    sign = np.concatenate(signs).reshape([-1 if axis == concat.axis else 1 for axis in range(rank)])
    return Resample(
        nodes=tuple(dict.fromkeys(node for layer in (concat, *parts) for node in layer.nodes)),
        input=parts[0].reads[0],
        output=concat.output,
        axes=tuple(Taps(np.concatenate(indices)) if axis == concat.axis else None for axis in range(rank)),
        epilogue=RESULT if (sign == 1).all() else apply("Mul", RESULT, compact(sign)),
    )


@np.errstate(all="ignore")
def multiplied(first: Conv, second: Conv) -> Conv | None:
    """The second matrix product with the weights of both. None if the weights' type cannot hold it."""
    inner, outer = (conv.weight[:, 0, 0].astype(np.float64) for conv in (first, second))
    weight = (outer @ inner).astype(second.weight.dtype)[:, None, None]
    bias = (outer @ first.bias + second.bias).astype(np.float32)
    return replace(second, weight=weight, bias=bias) if np.isfinite(weight).all() else None


def standing_for(layer: L, other: Layer) -> L:
    return replace(layer, nodes=tuple(dict.fromkeys(layer.nodes + other.nodes)))
