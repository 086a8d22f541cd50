"""Output shapes in terms of free sizes, which ONNX's inference loses, and the guards that make them hold."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.arithmetic import Ratio, as_term, sizes_in, terms
from tensorgraft.graph.inference import invalid
from tensorgraft.graph.nodes import constant, operand, standard_op, writes
from tensorgraft.graph.padding import kernel_of
from tensorgraft.graph.shapes import FreeDim, held_sizes, known_shape, partial_shape, to_shape
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import (
    Dim,
    Expr,
    at_most,
    ceil_divide,
    is_free,
    maximum,
    minimum,
    product,
    quotient,
    symbols_of,
    usual,
)
from tensorgraft.shapes.guards import assume_at_most, assume_equal, decide_at_most, fix, limit, simplified

Sizes = list[Dim | None]  # None is unknown
Rule = Callable[[ir.Node, Sizes], Sizes | None]  # given the first input's sizes, the first output's

MOST_POSITIONS = 1 << 20  # in a Range, so that sums of a few positions are exact in float32


def refine(node: ir.Node) -> None:
    """Fills in the sizes of the node's outputs that follow from free sizes."""
    given = [value for value in node.inputs if value is not None]
    shapes = (value.shape or () for value in given)
    if not any(isinstance(dim, FreeDim) for shape in shapes for dim in shape) and not any(
        held_sizes(value) is not None for value in given
    ):
        return
    op, dims = standard_op(node), partial_shape(operand(node, 0))
    rule = _broadcast if traits.has(node, Trait.ELEMENTWISE) else _RULES.get(op)
    if op == "Split" and dims is not None:
        for value, found in zip(node.outputs, _split(node, dims), strict=False):
            _merge(value, found)
    elif rule and dims is not None and (found_dims := rule(node, dims)) is not None:
        for value in writes(node):  # a MaxPool's indices have its shape
            _merge(value, found_dims)
    # Kernels take no empty tensor, but for a part of a concatenation, such as a first step's past keys.
    checked = writes(node) if op in ("Concat", "Shape", "Size") else (*given, *writes(node))
    for dim in (dim for value in checked for dim in partial_shape(value) or ()):
        if isinstance(dim, Expr) and dim.scope.guarding and not assume_at_most(1, dim, _needs(node)):
            if usual(dim) < 0:
                raise invalid(node, "its input is too small")
            fix(symbols_of(dim), f"a tensor at {node.op_type} node '{node.name}' is empty")


def _merge(value: ir.Value, found: Sizes) -> None:
    inferred = found if value.shape is None else value.shape
    value.shape = to_shape(old if new is None else new for new, old in zip(found, inferred, strict=True))


def _needs(node: ir.Node) -> str:
    return f"{node.op_type} node '{node.name}' needs it"


def _agreed(node: ir.Node, sizes: Iterable[Dim | None]) -> Dim | None:
    """The one size that all of these must be."""
    known = [size for size in sizes if size is not None]
    for size in known[1:]:
        if not assume_equal(known[0], size, _needs(node)):
            if any(symbol.scope.guarding for symbol in symbols_of(known[0], size)):
                raise invalid(node, f"sizes of {usual(known[0])} and {usual(size)} do not match")
            return None
    return known[0] if known else None


def _broadcast_sizes(node: ir.Node, shapes: Sequence[Sizes]) -> Sizes:
    result: Sizes = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = [size if size is None else simplified(size) for size in column]
        known = [size for size in sizes if size is not None and size != 1]
        if any(usual(size) != 1 for size in known):  # a free size that is 1 in the example must stay so
            known = [size for size in known if usual(size) != 1 or not assume_equal(size, 1, _needs(node))]
        result.append(None if None in sizes else _agreed(node, known or [1]))
    return result[::-1]


def _shapes(values: Iterable[ir.Value | None]) -> list[Sizes] | None:
    shapes = [partial_shape(value) for value in values if value is not None]
    return None if None in shapes else [shape for shape in shapes if shape is not None]


def _vector(node: ir.Node, index: int) -> Sizes | None:
    held = terms(operand(node, index))
    return None if held is None or held.ndim != 1 else [None if isinstance(t, Ratio) else t for t in held]


def _total(sizes: Iterable[Dim | None]) -> Dim | None:
    factors = list(sizes)
    return None if None in factors else product(size for size in factors if size is not None)


def _broadcast(node: ir.Node, dims: Sizes) -> Sizes | None:
    shapes = _shapes(node.inputs)
    return None if shapes is None else _broadcast_sizes(node, shapes)


def _expand(node: ir.Node, dims: Sizes) -> Sizes | None:
    target = _vector(node, 1)
    return None if target is None else _broadcast_sizes(node, [dims, target])


def _matmul(node: ir.Node, dims: Sizes) -> Sizes | None:
    if (right := partial_shape(node.inputs[1])) is None:
        return None
    _agreed(node, [dims[-1], right[-min(len(right), 2)]])
    return [*_broadcast_sizes(node, [dims[:-2], right[:-2]]), *dims[-2:-1], *right[1:][-1:]]


def _gemm(node: ir.Node, dims: Sizes) -> Sizes | None:
    if (right := partial_shape(node.inputs[1])) is None:
        return None
    (rows, depth), (same, columns) = (
        sizes[::-1] if node.attributes.get_int(flag, 0) else sizes
        for sizes, flag in ((dims, "transA"), (right, "transB"))
    )
    _agreed(node, [depth, same])
    return _broadcast_sizes(node, [[rows, columns], partial_shape(operand(node, 2)) or []])


def _by_channel(node: ir.Node, dims: Sizes) -> None:
    """A normalisation has a gain for each channel, so their number is not free."""
    if (gain := partial_shape(operand(node, 1))) and len(dims) > 1:
        if node.op_type in ("LayerNormalization", "RMSNormalization"):
            _broadcast_sizes(node, [dims, gain])
        else:
            _agreed(node, [dims[1], gain[0]])


def _reshape(node: ir.Node, dims: Sizes) -> Sizes | None:
    if (target := _vector(node, 1)) is None:
        return None
    copies = not node.attributes.get_int("allowzero")
    copied = [axis for axis, size in enumerate(target[: len(dims)]) if copies and size == 0]
    result = [dims[axis] if axis in copied else size for axis, size in enumerate(target)]
    old = [size for axis, size in enumerate(dims) if axis not in copied]
    new = [size for axis, size in enumerate(target) if axis not in copied]
    for size in list(new):
        if size is not None and size in old:
            old.remove(size)
            new.remove(size)
    total, rest = _total(old), _total(size for size in new if size != -1)
    if total is None or rest is None or rest == 0:
        return [None if size == -1 else size for size in result]
    if (left := quotient(total, rest)) is None:
        if not is_free(total, rest) or not all(s.scope.guarding for s in symbols_of(total, rest)):
            return [None if size == -1 else size for size in result]
        left = total // rest
    _same_elements(
        node, [d for d in old if d is not None], [left if d == -1 else d for d in new if d is not None]
    )
    return [left if size == -1 else size for size in result]


def _same_elements(node: ir.Node, old: list[Dim], new: list[Dim]) -> None:
    """Guards that two shapes are equally large, in as small runs of axes as the example allows."""
    while is_free(difference := simplified(product(old) - product(new))):
        cuts = ((a, b) for a in range(1, len(old) + 1) for b in range(1, len(new) + 1))
        same = (cut for cut in cuts if usual(product(old[: cut[0]]) - product(new[: cut[1]])) == 0)
        a, b = next(same, (len(old), len(new)))
        if _agreed(node, [product(old[:a]), product(new[:b])]) is None:
            return
        old, new = old[a:], new[b:]
    if difference:
        raise invalid(node, "the shapes differ in size")


def _flatten(node: ir.Node, dims: Sizes) -> Sizes:
    axis = node.attributes.get_int("axis", 1)
    return [_total(dims[:axis]), _total(dims[axis:])]


def _squeeze(node: ir.Node, dims: Sizes) -> Sizes | None:
    if (axes := constant(operand(node, 1))) is not None:
        for size in (dims[axis] for axis in axes.flat):
            _agreed(node, [size, 1])
        return None
    if operand(node, 1) is not None or None in dims:
        return None
    ones = [size is not None and decide_at_most(size, 1, _needs(node)) for size in dims]
    return None if None in ones else [size for size, one in zip(dims, ones, strict=True) if not one]


def _concat(node: ir.Node, dims: Sizes) -> Sizes | None:
    if (shapes := _shapes(node.inputs)) is None:
        return None
    axis = node.attributes.get_int("axis", 0) % len(dims)
    return [
        _agreed(node, sizes) if index != axis else None if None in sizes else sum(sizes)
        for index, sizes in enumerate(zip(*shapes, strict=True))
    ]


def _split(node: ir.Node, dims: Sizes) -> list[Sizes]:
    axis, count = node.attributes.get_int("axis", 0) % len(dims), len(node.outputs)
    whole, sizes = dims[axis], sizes_in(operand(node, 1))
    if whole is None or (sizes is None and operand(node, 1) is not None):
        return []
    if sizes is None:
        each = ceil_divide(whole, count)
        sizes = [each] * (count - 1) + [
            whole - each * (count - 1) if "num_outputs" in node.attributes else each
        ]
    if _agreed(node, [whole, sum(sizes)]) is None:
        return []
    return [[*dims[:axis], size, *dims[axis + 1 :]] for size in sizes]


def _tile(node: ir.Node, dims: Sizes) -> Sizes | None:
    repeats = _vector(node, 1)
    if repeats is None or len(repeats) != len(dims):
        return None
    return [_total(pair) for pair in zip(dims, repeats, strict=True)]


def _pad(node: ir.Node, dims: Sizes) -> Sizes | None:
    amounts = _vector(node, 1)
    axes = range(len(dims)) if operand(node, 3) is None else constant(operand(node, 3))
    if amounts is None or axes is None or len(amounts) != 2 * len(axes):
        return None
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        size = dims[axis]
        dims[axis] = None if size is None or before is None or after is None else size + before + after
    return dims


def _resize(node: ir.Node, dims: Sizes) -> Sizes | None:
    if node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    axes, scales = node.attributes.get_ints("axes", range(len(dims))), constant(operand(node, 2))
    if scales is not None and scales.size == len(axes):
        sizes = [_scaled(dims[axis], float(scale)) for axis, scale in zip(axes, scales.flat, strict=True)]
    elif (given := _vector(node, 3)) and len(given) == len(axes):
        sizes = given
    else:
        return None
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    return dims


def _scaled(size: Dim | None, scale: float) -> Dim | None:
    """Unknown unless float32 multiplies exactly. ONNX's own inference knows the rest of the fixed sizes."""
    factor = as_term(scale)
    if not isinstance(size, Expr) or factor is None:
        return None
    return size * factor.numerator // factor.denominator if isinstance(factor, Ratio) else size * factor


def _range(node: ir.Node, dims: Sizes) -> Sizes | None:
    match [sizes_in(value) for value in node.inputs]:
        case [[start], [end], [int(step)]] if step:
            for bound in (start, end):
                limit(bound, MOST_POSITIONS, f"Range node '{node.name}' counts up to it")
            return [ceil_divide(end - start if step > 0 else start - end, abs(step))]
    return None


def slice_of(node: ir.Node, start: Dim, end: Dim, step: int, size: Dim) -> tuple[Dim, Dim] | None:
    """The first index and the number of elements that a Slice node takes along an axis."""
    least, most = (0, size) if step > 0 else (-1, size - 1)
    from_table = constant(operand(node, 0)) is not None
    ends: list[Dim] = []
    for place, lowest in ((start, 0), (end, least)):
        if (from_start := decide_at_most(0, place, _needs(node))) is None:
            return None
        place = place if from_start else place + size
        if from_table:  # a table of positions ends the range
            assume_at_most(place, most, f"Slice node '{node.name}' has {size} entries to take")
        elif from_start and step > 0 and not ends:  # or it takes nothing
            assume_at_most(place, most, _needs(node))
        ends.append(minimum(place, most) if from_start else maximum(place, lowest))
    count = ceil_divide((ends[1] - ends[0]) * (1 if step > 0 else -1), abs(step))
    return ends[0], 0 if at_most(count, 0) else count


def _slice(node: ir.Node, dims: Sizes) -> Sizes | None:
    starts, ends = _vector(node, 1), _vector(node, 2)
    axes, steps = (constant(operand(node, index)) for index in (3, 4))
    if starts is None or ends is None or any(x and x.const_value is None for x in node.inputs[3:]):
        return None
    for number, (start, end) in enumerate(zip(starts, ends, strict=False)):
        axis, step = number if axes is None else int(axes[number]), 1 if steps is None else int(steps[number])
        size, dims[axis] = dims[axis], None
        if start is not None and end is not None and size is not None and step:
            dims[axis] = (slice_of(node, start, end, step, size) or (None, None))[1]
    return dims


def _gather(node: ir.Node, dims: Sizes) -> None:
    places, size = constant(node.inputs[1]), dims[node.attributes.get_int("axis", 0)]
    if places is not None and places.size and isinstance(size, Expr):
        assume_at_most(max(int(places.max()) + 1, -int(places.min())), size, _needs(node))


def _top_k(node: ir.Node, dims: Sizes) -> Sizes | None:
    axis = node.attributes.get_int("axis", -1)
    (k,), size = _vector(node, 1) or [None], dims[axis]
    if k is not None and size is not None:
        assume_at_most(k, size, _needs(node))
    dims[axis] = k
    return dims


def _window(node: ir.Node, dims: Sizes) -> Sizes | None:
    attributes, kernel = node.attributes, kernel_of(node)
    if kernel is None or len(dims) != len(kernel) + 2:
        return None
    if node.op_type in ("Conv", "ConvTranspose") and (weight := known_shape(operand(node, 1))):
        channels = weight[1] * attributes.get_int("group", 1) if node.op_type == "Conv" else weight[0]
        _agreed(node, [dims[1], channels])
    mode, rank = attributes.get_string("auto_pad", "NOTSET"), len(kernel)
    if "output_shape" in attributes or (mode.startswith("SAME") and "output_padding" in attributes):
        return None
    result: Sizes = [None, None]
    for axis, size in enumerate(dims[2:]):
        stride = attributes.get_ints("strides", [1] * rank)[axis]
        reach = (kernel[axis] - 1) * attributes.get_ints("dilations", [1] * rank)[axis] + 1
        before, after = attributes.get_ints("pads", [0] * 2 * rank)[axis::rank]
        if not isinstance(size, Expr) or stride < 1:
            result.append(None)
        elif node.op_type == "ConvTranspose":
            extra = attributes.get_ints("output_padding", [0] * rank)[axis]
            plain = (size - 1) * stride + reach + extra - before - after
            result.append((size * stride if reach >= stride else None) if mode.startswith("SAME") else plain)
        elif mode.startswith("SAME"):
            result.append(
                None if traits.has(node, Trait.POOLS) and reach > kernel[axis] else ceil_divide(size, stride)
            )
        elif attributes.get_int("ceil_mode", 0):  # no window starts in the padding after the image
            assume_at_most(reach, size + before + after, _needs(node))
            result.append(ceil_divide(size + before + min(after - reach + stride, 0), stride))
        else:
            result.append((size + before + after - reach) // stride + 1)
    return result


def _frames(node: ir.Node, dims: Sizes) -> Sizes | None:
    step, length = sizes_in(operand(node, 1)), sizes_in(operand(node, 3)) or known_shape(operand(node, 2))
    if not step or not length or dims[1] is None:
        return None
    assume_at_most(length[0], dims[1], _needs(node))
    frequencies = length[0] // 2 + 1 if node.attributes.get_int("onesided", 1) else length[0]
    return [dims[0], (dims[1] - length[0]) // step[0] + 1, frequencies, 2]


def _blocks(node: ir.Node, dims: Sizes) -> Sizes:
    block = node.attributes.get_int("blocksize", 1)
    result: Sizes = [None, None]
    for size in dims[2:]:
        if size is not None and node.op_type == "SpaceToDepth":
            _agreed(node, [size, size // block * block])
        result.append(size and (size // block if node.op_type == "SpaceToDepth" else size * block))
    return result


def _attention(node: ir.Node, dims: Sizes) -> None:
    if (shapes := _shapes(node.inputs[:3])) and not any(node.inputs[4:]):
        batch, keys = _agreed(node, [s[0] for s in shapes]), _agreed(node, [s[-2] for s in shapes[1:]])
        if (mask := known_shape(operand(node, 3))) and keys is not None and usual(mask[-1]) == usual(keys):
            _broadcast_sizes(node, [list(mask), [batch, 1, dims[-2], keys]])


_RULES: dict[str | None, Rule] = {
    **dict.fromkeys((*traits.operators(Trait.WINDOWED), "ConvTranspose"), _window),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _by_channel),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _by_channel),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda node, dims: _vector(node, 0),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "STFT": _frames,
    "Tile": _tile,
    "TopK": _top_k,
}
