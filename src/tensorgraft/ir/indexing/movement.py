"""Operators that move or generate elements, of any type and rank."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.nodes import constant
from tensorgraft.graph.shape_rules import slice_of
from tensorgraft.ir import terms
from tensorgraft.ir.indexing.indexer import Array, Indexer, indexes, replaced, shape_of, table
from tensorgraft.ir.operators.table import Unsupported, axis_of, integers, operand, optional_operand, sizes
from tensorgraft.ir.terms import Operand, Term, call, term, where
from tensorgraft.shapes.dim import Dim, at_most


@indexes("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(g: Indexer, node: ir.Node) -> None:
    g.output(g.input(0).reshaped(shape_of(node.outputs[0])).element)


@indexes("Dropout")
def dropout(g: Indexer, node: ir.Node) -> None:
    """Not in training mode."""
    training = optional_operand(node, 2)
    if training is not None and ((flag := constant(training)) is None or flag.any()):
        raise Unsupported("training mode")
    g.output(g.input(0).element)
    g.output(lambda *at: True, 1)


@indexes("Shape", "Size")
def shape(g: Indexer, node: ir.Node) -> None:
    """A shape that follows from the inputs' shapes."""
    raise Unsupported("a shape that is not known before it runs")  # any other is written from its sizes


@indexes("Transpose")
def transpose(g: Indexer, node: ir.Node) -> None:
    x = g.input(0)
    order = np.argsort(node.attributes.get_ints("perm") or range(len(x.shape))[::-1])
    g.output(lambda *at: x[[at[axis] for axis in order]], order=tuple(range(len(order))))


@indexes("DepthToSpace", "SpaceToDepth")
def blocks(g: Indexer, node: ir.Node) -> None:
    x, size = g.input(0), node.attributes.get_int("blocksize", 1)
    by_channel = node.attributes.get_string("mode", "DCR") == "CRD"

    def spread(image: Term, channel: Term, row: Term, column: Term) -> Term:
        cell, channels = row % size * size + column % size, x.shape[1] // size**2
        return x[
            image,
            channel * size**2 + cell if by_channel else cell * channels + channel,
            row // size,
            column // size,
        ]

    def packed(image: Term, depth: Term, row: Term, column: Term) -> Term:
        cell, channel = (
            (depth % size**2, depth // size**2) if by_channel else (depth // x.shape[1], depth % x.shape[1])
        )
        return x[image, channel, row * size + cell // size, column * size + cell % size]

    g.output(spread if node.op_type == "DepthToSpace" else packed)


@indexes("Expand", "Tile")
def repeat(g: Indexer, node: ir.Node) -> None:
    x, shape = g.input(0), shape_of(node.outputs[0])
    if node.op_type == "Expand":
        g.output(lambda *at: x.broadcast(at))
    else:
        g.output(lambda *at: x[[i if n == m else i % n for i, n, m in zip(at, x.shape, shape, strict=True)]])


@indexes("Concat")
def concat(g: Indexer, node: ir.Node) -> None:
    axis, parts = axis_of(node, 0), g.inputs()
    parts = [part for part in parts if part.shape[axis] != 0]
    starts = list(accumulate((part.shape[axis] for part in parts[:-1]), initial=0))

    def element(*at: Term) -> Term:
        first, *others = (
            part[replaced(at, axis, at[axis] - start)] for part, start in zip(parts, starts, strict=True)
        )
        for start, other in zip(starts[1:], others, strict=True):
            first = where(at[axis] < start, first, other)
        return first

    g.output(element)


@indexes("Split")
def split(g: Indexer, node: ir.Node) -> None:
    x, axis = g.input(0), axis_of(node, 0)
    starts = accumulate((shape_of(value)[axis] for value in node.outputs[:-1]), initial=0)
    for index, start in enumerate(starts):
        g.output(lambda *at, start=start: x[replaced(at, axis, at[axis] + start)], index)


@indexes("Slice")
def slice_(g: Indexer, node: ir.Node) -> None:
    x, starts, ends = g.input(0), sizes(node, 1, "starts"), sizes(node, 2, "ends")
    axes, steps = (
        integers(node, 3, "axes") or range(len(starts)),
        integers(node, 4, "steps") or [1] * len(starts),
    )
    walks: list[tuple[Dim, int]] = [(0, 1)] * len(x.shape)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if (taken := slice_of(node, start, end, step, x.shape[axis])) is None:
            raise Unsupported("bounds that change their sign")
        walks[axis] = taken[0], 1 if taken[1] == 1 else step
    g.output(lambda *at: x[[place * step + first for place, (first, step) in zip(at, walks, strict=True)]])


@indexes("Pad")
def pad(g: Indexer, node: ir.Node) -> None:
    x, amounts, fill = g.input(0), sizes(node, 1, "pads"), g.optional(2)
    mode, axes = (
        node.attributes.get_string("mode", "constant"),
        integers(node, 3, "axes") or range(len(x.shape)),
    )
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"the mode '{mode}'")
    if mode != "constant" and not all(at_most(0, amount) for amount in amounts):
        raise Unsupported("negative padding")

    def element(*at: Term) -> Term:
        index, inside = list(at), []
        for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
            if (before, after) != (0, 0):
                place, size = at[axis] - before, x.shape[axis]
                inside.append((place >= 0) & (place < size))
                if mode == "reflect":
                    place = size - 1 - call("Abs", call("Abs", place) % (2 * size - 2) - (size - 1))
                index[axis] = (place % size + size) % size if mode == "wrap" else place
        outside = fill.broadcast(()) if fill else term(0, x.dtype)
        return where(terms.every(inside), x[index], outside) if mode == "constant" else x[index]

    g.output(element)


@indexes("Trilu")
def triangle(g: Indexer, node: ir.Node) -> None:
    x, diagonal, upper = g.input(0), g.optional(1), node.attributes.get_int("upper", 1)

    def element(*at: Term) -> Term:
        above, first = at[-1] - at[-2], diagonal.broadcast(()) if diagonal else 0
        return where(above >= first if upper else above <= first, x[at], term(0, x.dtype))

    g.output(element)


@indexes("EyeLike")
def eye(g: Indexer, node: ir.Node) -> None:
    g.output(lambda row, column: (column - row).equals(node.attributes.get_int("k", 0)))


@indexes("ConstantOfShape")
def fill(g: Indexer, node: ir.Node) -> None:
    given = node.attributes.get_tensor("value")
    g.output(lambda *at: 0 if given is None else table(given.numpy()).broadcast(()))


@indexes("Range")
def count_up(g: Indexer, node: ir.Node) -> None:
    """Bounds that follow from the inputs' shapes."""
    start, step = (g.input(index).broadcast(()) for index in (0, 2))
    g.output(lambda place: start + place.to(step.dtype) * step)


@indexes("OneHot")
def one_hot(g: Indexer, node: ir.Node) -> None:
    """A constant depth."""
    indices, values, shape = g.input(0), g.input(2), shape_of(node.outputs[0])
    axis = node.attributes.get_int("axis", -1) % len(shape)

    def element(*at: Term) -> Term:
        place = indices[replaced(at, axis)].to(np.int64)
        return where(where(place < 0, place + shape[axis], place).equals(at[axis]), values[1], values[0])

    g.output(element)


@indexes("ReverseSequence")
def reverse_sequence(g: Indexer, node: ir.Node) -> None:
    x, lengths = g.inputs()
    batch, time = node.attributes.get_int("batch_axis", 1), node.attributes.get_int("time_axis", 0)

    def element(*at: Term) -> Term:
        length = lengths[at[batch]]
        return x[replaced(at, time, where(at[time] < length, length - 1 - at[time], at[time]))]

    g.output(element)


@indexes("Gather")
def gather(g: Indexer, node: ir.Node) -> None:
    (x, indices), axis = g.inputs(), _axis(node)
    end = axis + len(indices.shape)
    g.output(lambda *at: _checked(g, x, at[:axis], [indices[at[axis:end]]], at[end:]))


@indexes("GatherElements")
def gather_elements(g: Indexer, node: ir.Node) -> None:
    (x, indices), axis = g.inputs(), _axis(node)
    g.output(lambda *at: _checked(g, x, at[:axis], [indices[at]], at[axis + 1 :]))


@indexes("GatherND")
def gather_slices(g: Indexer, node: ir.Node) -> None:
    (x, indices), batch = g.inputs(), node.attributes.get_int("batch_dims", 0)
    lead = len(indices.shape) - 1

    def element(*at: Term) -> Term:
        places = [indices[(*at[:lead], each)] for each in range(indices.shape[-1])]
        return _checked(g, x, at[:batch], places, at[lead:])

    g.output(element)


def _axis(node: ir.Node) -> int:
    return node.attributes.get_int("axis", 0) % len(operand(node, 0).shape or ())


def from_start(place: Term, size: Dim) -> Term:
    """A negative index counts from the end."""
    return where(place < 0, place + size, place)


def _checked(g: Indexer, x: Array, before: Sequence[Term], places: list[Term], after: Sequence[Term]) -> Term:
    """The element at places that the model computed. Out of range it is NaN, the least integer, or false."""
    lengths = x.shape[len(before) : len(before) + len(places)]
    g.check_indices(lengths)
    known = constant(g.node.inputs[1])
    if (
        known is not None
        and len(places) == 1
        and not at_most(max(int(known.max()) + 1, -int(known.min())), lengths[0])
    ):
        raise Unsupported("indices that are out of range")
    places = list(map(from_start, places, lengths))
    valid = terms.every([(place >= 0) & (place < size) for place, size in zip(places, lengths, strict=True)])
    spoiled: Operand = np.nan if x.dtype.kind == "f" else terms.identity_of("Max", x.dtype)
    return where(valid, x[(*before, *places, *after)], spoiled)
