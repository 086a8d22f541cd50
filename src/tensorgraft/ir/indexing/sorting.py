"""A stable sort of integers by counting the smaller ones. It takes quadratic time, and no atomics."""

from collections.abc import Callable

import onnx_ir as ir

from tensorgraft.ir.indexing.indexer import Array, Indexer, indexes, replaced
from tensorgraft.ir.operators.table import Unsupported, axis_of
from tensorgraft.ir.terms import INT32, Combiner, Term, fold, where
from tensorgraft.shapes.dim import Dim


@indexes("TopK")
def top_k(g: Indexer, node: ir.Node) -> None:
    """Integers, in quadratic time. `K` follows from the inputs' shapes."""
    x, axis = g.input(0), axis_of(node, -1)
    if x.dtype.kind not in "iu":
        raise Unsupported("a K that is not constant" if x.dtype.itemsize < 8 else "it sorts float64")
    keys = Array(x.shape, x.dtype, lambda *at: ~x[at]) if node.attributes.get_int("largest", 1) else x
    order = sorted_places(g, keys, axis)
    g.output(lambda *at: x[replaced(at, axis, order[at])])
    g.output(order.element, 1)


def sorted_places(g: Indexer, keys: Array, axis: int) -> Array:
    """The places along the axis in ascending order of their keys, and equal keys in their own order."""

    def comes_before(step: Term, *at: Term) -> Term:
        other, own = keys[replaced(at, axis, step)], keys[at]
        return ((other < own) | (other.equals(own) & (step < at[axis]))).to(INT32)

    size = keys.shape[axis]
    ranks = searched(g, "Add", keys, axis, size, comes_before)
    return last_places(g, ranks, axis, size)


def last_places(g: Indexer, keys: Array, axis: int, size: Dim) -> Array:
    """For each number below `size`, the last place along the axis that has it as its key, or -1."""

    def found(step: Term, *at: Term) -> Term:
        return where(keys[replaced(at, axis, step)].equals(at[axis]), step, -1)

    return searched(g, "Max", keys, axis, size, found)


def searched(
    g: Indexer, combiner: Combiner, keys: Array, axis: int, size: Dim, visit: Callable[..., Term]
) -> Array:
    """`size` results in place of the keys' axis. Each combines `visit(step, *index)` over that axis."""
    shape = (*keys.shape[:axis], size, *keys.shape[axis + 1 :])
    return g.stored(shape, lambda *at: fold(combiner, [keys.shape[axis]], lambda step: visit(step, *at)))
