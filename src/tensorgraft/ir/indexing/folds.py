"""Reductions, running sums and products, in their tensors' own types."""

from collections.abc import Callable, Collection, Sequence
from typing import cast

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.simplifying.einsum import Labels, parse_equation
from tensorgraft.ir import terms
from tensorgraft.ir.indexing.elementwise import saturated
from tensorgraft.ir.indexing.indexer import CHUNK, Array, Indexer, indexes, replaced, shape_of, type_of
from tensorgraft.ir.operators.table import Unsupported, axis_of, integers
from tensorgraft.ir.terms import FLOAT64, INT32, Combiner, Function, Term, call, term, where
from tensorgraft.shapes.dim import Dim, ceil_divide, fixed, product, usual

Step = Callable[[Term], Term]


def _in_float(function: Function) -> Step:
    return lambda x: call(function, x if x.dtype.kind == "f" else x.to(FLOAT64))


def _magnitude(x: Term) -> Term:
    return x if x.dtype.kind == "u" else call("Abs", x)


# What is done to each element, how those are combined, and what is done to the result.
_RECIPES: dict[str, tuple[Step, Combiner, Step]] = {
    "ReduceSum": (term, "Add", term),
    "ReduceMean": (term, "Add", term),
    "ReduceProd": (term, "Mul", term),
    "ReduceMax": (term, "Max", term),
    "ReduceMin": (term, "Min", term),
    "ReduceL1": (_magnitude, "Add", term),
    "ReduceL2": (lambda x: x * x, "Add", _in_float("Sqrt")),
    "ReduceSumSquare": (lambda x: x * x, "Add", term),
    "ReduceLogSum": (term, "Add", _in_float("Log")),
}


def _mapped(x: Array, step: Callable[..., Term]) -> Array:
    """`step(element, index)` for each element."""
    dtype = step(term(0, x.dtype), [term(0)] * len(x.shape)).dtype
    return Array(x.shape, dtype, lambda *at: step(x[at], at))


def _stored(g: Indexer, combiner: Combiner, x: Array, axes: Collection[int]) -> Array:
    reduced = g.reduced(combiner, x, axes)
    return g.stored(reduced.shape, reduced.element)


@indexes(*_RECIPES, "ReduceLogSumExp")
def reduce(g: Indexer, node: ir.Node) -> None:
    """Constant axes."""
    x = g.input(0)
    axes = {axis % len(x.shape) for axis in integers(node, 1, "axes")}
    axes = axes if axes or node.attributes.get_int("noop_with_empty_axes") else set(range(len(x.shape)))
    if node.op_type == "ReduceLogSumExp":
        x = _mapped(x, lambda value, at: value if x.dtype.kind == "f" else value.to(FLOAT64))
        top, largest = _stored(g, "Max", x, axes), float(np.finfo(x.dtype).max)
        top = _mapped(top, lambda value, at: terms.clip(value, -largest, largest))
        sums = g.reduced("Add", _mapped(x, lambda value, at: call("Exp", value - top.broadcast(at))), axes)
        result = _mapped(sums, lambda value, at: call("Log", value) + top[at])
    else:
        before, combiner, after = _RECIPES[node.op_type]
        count = product(x.shape[axis] for axis in axes)
        sums = g.reduced(combiner, _mapped(x, lambda value, at: before(value)), axes)
        mean = node.op_type == "ReduceMean"
        result = _mapped(sums, lambda value, at: value / term(count, value.dtype) if mean else after(value))
    g.output(result.reshaped(shape_of(node.outputs[0])).element)


def _place_of_extreme(g: Indexer, x: Array, axis: int, combiner: Combiner, *, last: bool = False) -> Array:
    """NaN counts as the extreme, as in NumPy."""
    top = _stored(g, combiner, x, [axis])

    def place(value: Term, at: Sequence[Term]) -> Term:
        found = value.equals(top.broadcast(at)) | ~value.equals(value)
        return where(found, at[axis], -1 if last else x.shape[axis])

    return g.reduced("Max" if last else "Min", _mapped(x, place), [axis])


@indexes("ArgMax", "ArgMin")
def place_of_extreme(g: Indexer, node: ir.Node) -> None:
    combiner, last = cast(Combiner, node.op_type[3:]), bool(node.attributes.get_int("select_last_index", 0))
    places = _place_of_extreme(g, g.input(0), axis_of(node, 0), combiner, last=last)
    g.output(places.reshaped(shape_of(node.outputs[0])).element)


@indexes("Hardmax")
def hardmax(g: Indexer, node: ir.Node) -> None:
    places = _place_of_extreme(g, g.input(0), axis := axis_of(node, -1), "Max")
    places = g.stored(places.shape, places.element)
    g.output(lambda *at: places.broadcast(at).equals(at[axis]))


@indexes("CumSum", "CumProd")
def running(g: Indexer, node: ir.Node) -> None:
    """A constant axis."""
    combiner: Combiner = "Add" if node.op_type == "CumSum" else "Mul"
    x = g.input(0)
    axis = integers(node, 1, "axis")[0] % len(x.shape)

    def turned(array: Array) -> Array:
        if not node.attributes.get_int("reverse", 0):
            return array
        return Array(x.shape, x.dtype, lambda *at: array[replaced(at, axis, x.shape[axis] - 1 - at[axis])])

    g.output(
        turned(_scan(g, combiner, turned(x), axis, bool(node.attributes.get_int("exclusive", 0)))).element
    )


def _scan(g: Indexer, combiner: Combiner, x: Array, axis: int, exclusive: bool) -> Array:
    """Each result loops over its own chunk, and adds the scan of the earlier chunks' totals."""
    length, nothing = x.shape[axis], terms.identity_of(combiner, x.dtype)

    def run(at: Sequence[Term], first: Term, steps: Dim, end: Term | Dim) -> Term:
        return terms.fold(
            combiner, [steps], lambda i: where(first + i < end, x[replaced(at, axis, first + i)], nothing)
        )

    if usual(length) <= 2 * CHUNK:
        return Array(x.shape, x.dtype, lambda *at: run(at, term(0), length, at[axis] + int(not exclusive)))
    shape = (*x.shape[:axis], ceil_divide(length, CHUNK), *x.shape[axis + 1 :])
    totals = g.stored(shape, lambda *at: run(at, at[axis] * CHUNK, CHUNK, length))
    earlier = g.stored(shape, _scan(g, combiner, totals, axis, exclusive=True).element)

    def element(*at: Term) -> Term:
        chunk = at[axis] // CHUNK
        own = run(at, chunk * CHUNK, CHUNK, at[axis] + int(not exclusive))
        return call(combiner, earlier[replaced(at, axis, chunk)], own)

    return Array(x.shape, x.dtype, element)


@indexes("Einsum")
def einsum(g: Indexer, node: ir.Node) -> None:
    """Any equation. One that is a matrix product runs as `MatMul`."""
    factors = g.inputs()
    parsed = parse_equation(node.attributes.get_string("equation", ""), [len(x.shape) for x in factors])
    if parsed is None:
        raise Unsupported("an equation that does not fit its inputs")
    g.output(_contracted(g, factors, *parsed).element)


def _contracted(g: Indexer, factors: Sequence[Array], given: Sequence[Labels], wanted: Labels) -> Array:
    sizes: dict[str | int, Dim] = {}
    for x, labels in zip(factors, given, strict=True):
        sizes |= {
            label: size for label, size in zip(labels, x.shape, strict=True) if sizes.get(label, 1) == 1
        }
    order = [*wanted, *(label for label in sizes if label not in wanted)]

    def element(*at: Term) -> Term:
        first, *others = (
            x.broadcast([at[order.index(label)] for label in labels])
            for x, labels in zip(factors, given, strict=True)
        )
        for other in others:
            first *= other
        return first

    terms_ = Array(tuple(sizes[label] for label in order), factors[0].dtype, element)
    sums = g.reduced("Add", terms_, range(len(wanted), len(order)))
    return sums.reshaped(sums.shape[: len(wanted)])


def _matrix_product(g: Indexer, left: Array, right: Array) -> Array:
    stack = max(len(left.shape), len(right.shape), 2) - 2
    rows, columns = ["row"][: len(left.shape) - 1], ["column"][: len(right.shape) - 1]
    given: list[Labels] = [
        [*range(2 - len(left.shape), 0), *rows, "depth"],
        [*range(2 - len(right.shape), 0), "depth", *columns],
    ]
    return _contracted(g, [left, right], given, [*range(-stack, 0), *rows, *columns])


@indexes("MatMul")
def matmul(g: Indexer, node: ir.Node) -> None:
    g.output(_matrix_product(g, *g.inputs()).element)


@indexes("Gemm")
def gemm(g: Indexer, node: ir.Node) -> None:
    attributes, addend = node.attributes, g.optional(2)
    given: list[Labels] = [
        list(labels[::-1] if attributes.get_int(flag, 0) else labels)
        for labels, flag in (("ik", "transA"), ("kj", "transB"))
    ]
    if addend and any(
        n not in (1, m) for n, m in zip(addend.shape[::-1], shape_of(node.outputs[0])[::-1], strict=False)
    ):
        raise Unsupported("a bias that does not broadcast to the output")
    result = _contracted(g, [g.input(0), g.input(1)], given, ["i", "j"])
    alpha, beta = (attributes.get_float(name, 1.0) for name in ("alpha", "beta"))

    def element(*at: Term) -> Term:
        scaled = result[at] if alpha == 1 else result[at] * alpha
        if not addend or not beta:
            return scaled
        return scaled + (addend.broadcast(at) if beta == 1 else addend.broadcast(at) * beta)

    g.output(element)


@indexes("MatMulInteger", "QLinearMatMul")
def integer_matmul(g: Indexer, node: ir.Node) -> None:
    """Without tensor cores."""

    def by_row(index: int) -> Array | None:
        given = g.optional(index)
        return (
            given.reshaped((*given.shape, 1))
            if given and len(given.shape) == 1 and given.shape != (1,)
            else given
        )

    def centred(x: Array, zero: Array | None) -> Array:
        return _mapped(x, lambda value, at: value.to(INT32) - (zero.broadcast(at) if zero else 0))

    plain = node.op_type == "MatMulInteger"
    left = centred(g.input(0), by_row(2))
    sums = _matrix_product(g, left, centred(g.input(1 if plain else 3), g.optional(3 if plain else 5)))
    if plain:
        g.output(sums.element)
        return
    scales = [array for array in (by_row(1), g.input(4), g.input(6), g.input(7)) if array]

    def element(*at: Term) -> Term:
        first, second, step, zero = (array.broadcast(at) for array in scales)
        return saturated(call("Round", sums[at] * (first * second / step)) + zero, type_of(node.outputs[0]))

    g.output(element)


@indexes("Det")
def determinant(g: Indexer, node: ir.Node) -> None:
    """Matrices of up to 4 by 4, by cofactors in float64."""
    x = g.input(0)
    if (size := fixed(x.shape[-1])) > 4:
        raise Unsupported("matrices of more than 4 by 4")

    def minor(at: Sequence[Term], columns: list[int]) -> Term:
        total = term(int(not columns), FLOAT64)
        for number, column in enumerate(columns):
            rest = minor(at, [other for other in columns if other != column])
            total += x[(*at, size - len(columns), column)] * rest * (-1) ** number
        return total

    g.output(lambda *at: minor(at, list(range(size))))


@indexes("InstanceNormalization")
def instance_normalization(g: Indexer, node: ir.Node) -> None:
    (x, gain, bias), epsilon = g.inputs(), node.attributes.get_float("epsilon", 1e-5)
    axes, count = range(2, len(x.shape)), product(x.shape[2:])
    sums = _stored(g, "Add", x, axes)
    centred = _mapped(x, lambda value, at: value - sums.broadcast(at) / count)
    squares = _stored(g, "Add", _mapped(centred, lambda value, at: value * value), axes)
    g.output(
        lambda *at: (
            centred[at] / call("Sqrt", squares.broadcast(at) / count + epsilon) * gain[at[1]] + bias[at[1]]
        )
    )


@indexes("LRN")
def local_response_normalization(g: Indexer, node: ir.Node) -> None:
    x, size = g.input(0), node.attributes.get_int("size", 1)
    alpha, beta, bias = (
        node.attributes.get_float(*pair) for pair in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))
    )

    def element(*at: Term) -> Term:
        def square(step: Term) -> Term:
            channel = at[1] + step - (size - 1) // 2
            value = x[replaced(at, 1, channel)]
            return where((channel >= 0) & (channel < x.shape[1]), value * value, 0)

        return x[at] / call("Pow", bias + alpha / size * terms.fold("Add", [size], square), beta)

    g.output(element)
