"""Data movement operators: reshapes, transposes, slices and padding."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from tensorgraft.frontends.mxnet.operators.table import TO_THE_END, Call, converts

_MOST_PARTS = 4096


@converts("Flatten", "flatten")
def flatten(call: Call) -> ir.Value:
    return call.add("Flatten", call.x)


@converts("Reshape", "reshape")
def reshape(call: Call) -> ir.Value:
    codes, reverse = call.integers("shape"), call.flag("reverse")
    older, keeps_first = call.integers("target_shape"), call.flag("keep_highest")
    if not codes:  # the form before `shape`, in which 0 is inferred
        codes = [0 if keeps_first and axis == 0 else size or -1 for axis, size in enumerate(older)]
        reverse = False
    if not codes or min(codes) < -4:
        raise call.refusal("shape", "sizes and the codes 0 to -4")
    if min(codes) >= -1 and not (reverse and 0 in codes):  # ONNX has these two codes
        return call.add("Reshape", call.x, codes)
    pieces = _decode(call, codes[::-1] if reverse else codes, reverse)
    return call.add("Reshape", call.x, call.add("Concat", *(pieces[::-1] if reverse else pieces), axis=0))


def _decode(call: Call, codes: list[int], reverse: bool) -> list[ir.Value | list[int]]:
    """Expand Reshape's special codes into dimensions. With `reverse`, they are matched from the right."""

    def dims(start: int, end: int) -> ir.Value:
        return call.dims(call.x, -end, -start or None) if reverse else call.dims(call.x, start, end)

    pieces: list[ir.Value | list[int]] = []
    axis, rest = 0, iter(codes)
    for code in rest:
        if code == -2:
            pieces.append(dims(axis, TO_THE_END))
            sizes = list(rest)
            if any(size < -1 or size == 0 for size in sizes):
                raise call.refusal("shape", "only sizes and -1 after a -2")
            return pieces + [[size] for size in sizes]
        if code == -3:
            pieces.append(call.add("Mul", dims(axis, axis + 1), dims(axis + 1, axis + 2)))
        elif code == -4:
            pair = next(rest, 0), next(rest, 0)
            if max(pair) < 1 or 0 in pair or min(pair) < -1:
                raise call.refusal("shape", "two sizes after a -4, of which one may be -1")
            pieces += [[n] if n > 0 else call.add("Div", dims(axis, axis + 1), max(pair)) for n in pair]
        else:
            pieces.append([code] if code else dims(axis, axis + 1))
        axis += 2 if code == -3 else 1
    return pieces


@converts("reshape_like")
def reshape_like(call: Call) -> ir.Value:
    x, like = call.operands(2)
    return call.add("Reshape", x, call.add("Shape", like))


@converts("expand_dims")
def expand_dims(call: Call) -> ir.Value:
    return call.add("Unsqueeze", call.x, [call.integer("axis")])


@converts("squeeze")
def squeeze(call: Call) -> ir.Value:
    axes = call.integers("axis")
    return call.add("Squeeze", call.x, axes) if axes else call.add("Squeeze", call.x)


@converts("transpose")
def transpose(call: Call) -> ir.Value:
    axes = call.integers("axes")
    order = [axis + len(axes) * (axis < 0) for axis in axes]
    if sorted(order) != list(range(len(order))):
        raise call.refusal("axes", "each axis once")
    return call.add("Transpose", call.x, perm=order or None)


@converts("SwapAxis", "swapaxes")
def swap_axes(call: Call) -> ir.Value:
    """Transpose needs the rank, so the axes around the two are merged into three and then parted again."""
    first, second = sorted((call.integer("dim1", 0), call.integer("dim2", 0)))
    if first == second:
        return call.add("Identity", call.x)
    if first < 0 <= second:
        raise call.refusal("dim1", "two axes counted from the same end")
    cuts = 0, first, first + 1, second, second + 1 or TO_THE_END, TO_THE_END
    runs = [call.dims(call.x, start, end) for start, end in itertools.pairwise(cuts)]
    merged = call.add("Concat", *(call.add("ReduceProd", run) for run in runs), axis=0)
    order = [0, 3, 2, 1, 4]
    y = call.add("Transpose", call.add("Reshape", call.x, merged), perm=order)
    return call.add("Reshape", y, call.add("Concat", *(runs[index] for index in order), axis=0))


@converts("depth_to_space", "space_to_depth")
def move_depth(call: Call) -> ir.Value:
    op = "DepthToSpace" if call.node.op == "depth_to_space" else "SpaceToDepth"
    return call.add(op, call.x, blocksize=call.sizes("block_size", 1)[0])


@converts("Concat", "concat")
def concat(call: Call) -> ir.Value:
    parts = call.operands(call.integer("num_args", len(call.inputs)))
    return call.add("Concat", *parts, axis=call.integer("dim", 1))


@converts("SliceChannel", "split")
def split(call: Call) -> Sequence[ir.Value]:
    count, axis = call.integer("num_outputs"), call.integer("axis", 1)
    if not 1 <= count <= _MOST_PARTS:
        raise call.refusal("num_outputs", f"1 to {_MOST_PARTS:,}")
    call.add("Split", call.x, axis=axis, num_outputs=count)
    parts = call.nodes[-1].outputs
    return [call.add("Squeeze", part, [axis]) for part in parts] if call.flag("squeeze_axis") else parts


@converts("slice_axis")
def slice_axis(call: Call) -> ir.Value:
    begin, end = call.integer("begin", 0), call.integer("end", TO_THE_END)
    return call.add("Slice", call.x, [begin], [end], [call.integer("axis")])


@converts("slice", "crop")
def slice_all(call: Call) -> ir.Value:
    begin, end = call.optional_integers("begin"), call.optional_integers("end")
    steps = [1 if step is None else step for step in call.optional_integers("step")] or [1] * len(begin)
    if not begin or not len(begin) == len(end) == len(steps) or 0 in steps:
        raise call.refusal("begin", "begin, end and step of one length, and no step of 0")
    starts = [(0 if step > 0 else -1) if n is None else n for n, step in zip(begin, steps, strict=True)]
    ends = [TO_THE_END * (step // abs(step)) if n is None else n for n, step in zip(end, steps, strict=True)]
    return call.add("Slice", call.x, starts, ends, list(range(len(steps))), steps)


@converts("slice_like")
def slice_like(call: Call) -> ir.Value:
    x, like = call.operands(2)
    axes, ends = call.integers("axes"), call.add("Shape", like)
    if axes:
        ends = call.add("Gather", ends, axes)
    return call.add("Slice", x, call.add("Mul", ends, 0), ends, axes or None)


@converts("Crop")
def crop(call: Call) -> ir.Value:
    x, *like = call.operands(1 + (call.integer("num_args", len(call.inputs)) > 1))
    given, offset = call.sizes("h_w", 2, least=0), call.sizes("offset", 2, least=0)
    size = call.dims(like[0], 2) if like else given
    centred = call.flag("center_crop")
    start = call.add("Div", call.add("Sub", call.dims(x, 2), size), 2) if centred else offset
    return call.add("Slice", x, start, call.add("Add", start, size), [2, 3])


@converts("Pad", "pad")
def pad(call: Call) -> ir.Value:
    widths = call.sizes("pad_width", 10 if len(call.integers("pad_width")) == 10 else 8, least=0)
    mode = call.choice("mode", ("constant", "edge", "reflect"))
    return call.add("Pad", call.x, widths[::2] + widths[1::2], call.number("constant_value", 0), mode=mode)
