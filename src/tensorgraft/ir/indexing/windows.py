"""Sliding windows that the convolution and pooling kernels do not take: other types, norms and indices."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tensorgraft.ir import terms
from tensorgraft.ir.indexing.elementwise import saturated
from tensorgraft.ir.indexing.indexer import Array, Indexer, indexes, ravel, type_of, unravel
from tensorgraft.ir.operators.table import Unsupported, integers
from tensorgraft.ir.operators.windows import window_of
from tensorgraft.ir.terms import INT32, Combiner, Operand, Term, call, where
from tensorgraft.shapes.dim import Dim, all_fixed, product


def _geometry(node: ir.Node, rank: int) -> list[tuple[int, int, int, int]]:
    """For each axis: the stride, the dilation, and the padding before and after."""
    if node.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Unsupported("automatic padding")
    strides, dilations = (node.attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attributes.get_ints("pads", [0] * 2 * rank)
    return list(zip(strides, dilations, pads[:rank], pads[rank:], strict=True))


def _over_window(
    node: ir.Node, combiner: Combiner, x: Array, size: Sequence[Dim], at: Sequence[Term],
    tap: Callable[[list[Term], Sequence[Term]], Term],
) -> Term:  # fmt: skip
    """`tap(pixel, place in the window)`, combined over the taps that are inside the image."""
    geometry = _geometry(node, len(size))

    def body(*steps: Term) -> Term:
        pixel = [
            i * s + k * d - before for i, k, (s, d, before, _) in zip(at[2:], steps, geometry, strict=True)
        ]
        inside = terms.every(
            [(place >= 0) & (place < n) for place, n in zip(pixel, x.shape[2:], strict=True)]
        )
        value = tap(pixel, steps)
        return where(inside, value, terms.identity_of(combiner, value.dtype))

    return terms.fold(combiner, size, body)


@indexes("MaxPool")
def max_pool(g: Indexer, node: ir.Node) -> None:
    x, size = g.input(0), node.attributes.get_ints("kernel_shape", ())
    turn = -1 if node.attributes.get_int("storage_order", 0) else 1

    def largest(*at: Term) -> Term:
        return _over_window(node, "Max", x, size, at, lambda pixel, _: x[(*at[:2], *pixel)])

    def place(*at: Term) -> Term:
        top, pixels = largest(*at), product(x.shape[2:])

        def offset(pixel: list[Term], steps: Sequence[Term]) -> Term:
            return where(x[(*at[:2], *pixel)] < top, pixels, ravel(pixel, x.shape[2:]))

        first = unravel(_over_window(node, "Min", x, size, at, offset), x.shape[2:])
        return ravel([*at[:2], *first[::turn]], (*x.shape[:2], *x.shape[2:][::turn]))

    g.output(largest)
    g.output(place, 1)


@indexes("LpPool", "GlobalLpPool")
def lp_pool(g: Indexer, node: ir.Node) -> None:
    x, p = g.input(0), node.attributes.get_int("p", 2)
    size = node.attributes.get_ints("kernel_shape", None) or x.shape[2:]

    def element(*at: Term) -> Term:
        total = _over_window(
            node, "Add", x, size, at, lambda pixel, _: call("Pow", call("Abs", x[(*at[:2], *pixel)]), p)
        )
        return call("Pow", total, 1 / p)

    g.output(element)


@indexes("Conv", "ConvTranspose")
def conv(g: Indexer, node: ir.Node) -> None:
    """Weights that are inputs, with a free image size or under 8 filters in a group. No tensor cores."""
    x, weight, bias, window = g.input(0), g.input(1), g.optional(2), window_of(node)
    groups, transposed = node.attributes.get_int("group", 1), node.op_type == "ConvTranspose"
    depth, width = x.shape[1] // groups, weight.shape[1] if transposed else weight.shape[0] // groups
    axes = range(2 - len(x.shape), 0)

    def element(*at: Term) -> Term:
        def tap(*steps: Term) -> Term:
            places = [
                at[a] * window.stride[a] + steps[a] * window.dilation[a] - window.before[a] for a in axes
            ]
            pixel = [places[a] // window.spread[a] for a in axes]
            inside = [(places[a] >= 0) & (pixel[a] < x.shape[a]) for a in axes]
            inside += [(places[a] % window.spread[a]).equals(0) for a in axes if window.spread[a] > 1]

            def product_at(within: Term) -> Term:
                channel = at[1] // width * depth + within
                flipped = (channel, at[1] % width, *(window.size[a] - 1 - steps[a] for a in axes))
                return (
                    x[(at[0], channel, *pixel)] * weight[flipped if transposed else (at[1], within, *steps)]
                )

            return where(terms.every(inside), terms.fold("Add", [depth], product_at), 0)

        total = terms.fold("Add", weight.shape[2:], tap)
        return total + bias[at[1]] if bias else total

    g.output(element)


@indexes("ConvInteger", "QLinearConv")
def integer_conv(g: Indexer, node: ir.Node) -> None:
    """Without tensor cores."""
    plain = node.op_type == "ConvInteger"
    x, weight = g.input(0), g.input(1 if plain else 3)
    filters = weight.shape[0] // node.attributes.get_int("group", 1)

    def element(*at: Term) -> Term:
        def parameter(index: int) -> Operand:
            given = g.optional(index)
            return given.broadcast(at[1:2]) if given else 0

        def tap(pixel: list[Term], steps: Sequence[Term]) -> Term:
            def product_at(channel: Term) -> Term:
                value = x[(at[0], at[1] // filters * weight.shape[1] + channel, *pixel)].to(
                    INT32
                ) - parameter(2)
                return value * (weight[(at[1], channel, *steps)].to(INT32) - parameter(3 if plain else 5))

            return terms.fold("Add", weight.shape[1:2], product_at)

        total = _over_window(node, "Add", x, weight.shape[2:], at, tap)
        if plain:
            return total
        scaled = (total + parameter(8)) * (call("Mul", parameter(1), parameter(4)) / parameter(6))
        return saturated(call("Round", scaled) + parameter(7), type_of(node.outputs[0]))

    g.output(element)


@indexes("Col2Im")
def columns_to_image(g: Indexer, node: ir.Node) -> None:
    """Constant shapes."""
    x, image, size = g.input(0), integers(node, 1, "image shape"), integers(node, 2, "block shape")
    geometry = _geometry(node, len(size))
    counts = all_fixed(
        (n + before + after - d * (k - 1) - 1) // s + 1
        for n, k, (s, d, before, after) in zip(image, size, geometry, strict=True)
    )

    def element(*at: Term) -> Term:
        def tap(*steps: Term) -> Term:
            blocks, valid = list[Term](), list[Term]()
            for place, step, count, (stride, dilation, before, _) in zip(
                at[2:], steps, counts, geometry, strict=True
            ):
                start = place + before - step * dilation
                blocks.append(start // stride)
                valid += start >= 0, (start % stride).equals(0), blocks[-1] < count
            value = x[at[0], at[1] * product(size) + ravel(steps, size), ravel(blocks, counts)]
            return where(terms.every(valid), value, 0)

        return terms.fold("Add", size, tap)

    g.output(element)
