"""Scatters, as gathers: each element of the output looks for the updates that name it.

No atomics are needed, and updates apply in ONNX's order, so the answer is the same on every run.
"""

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.nodes import constant, written_by
from tensorgraft.graph.shapes import known_shape
from tensorgraft.ir import terms
from tensorgraft.ir.indexing.indexer import (
    Array,
    Element,
    Indexer,
    indexes,
    ravel,
    replaced,
    shape_of,
    table,
    unravel,
)
from tensorgraft.ir.indexing.movement import from_start
from tensorgraft.ir.indexing.sorting import last_places, searched, sorted_places
from tensorgraft.ir.operators.table import Unsupported, axis_of
from tensorgraft.ir.terms import Combiner, Term, call, where
from tensorgraft.shapes.dim import Dim, Dims, all_fixed, fixed, is_free, product, usual

_COMBINERS: dict[str, Combiner] = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_WORTH_SORTING = 4  # the factor by which it must save steps, for its three more launches


@indexes("ScatterElements")
def scatter_elements(g: Indexer, node: ir.Node) -> None:
    (x, indices, updates), axis = g.inputs(), axis_of(node, 0)
    size, shape = x.shape[axis], _before_expanding(node, indices.shape, axis)
    g.check_indices((size,))
    if 0 in indices.shape:
        g.output(x.element)
        return
    targets = Array(shape, indices.dtype, lambda *at: from_start(indices[at], size))
    updated = _updated(g, x, targets, updates, axis)
    shorter = [a for a, length in enumerate(indices.shape) if a != axis and length != x.shape[a]]
    g.output(lambda *at: where(terms.every([at[a] < indices.shape[a] for a in shorter]), updated[at], x[at]))


def _before_expanding(node: ir.Node, shape: Dims, axis: int) -> Dims:
    """The indices' shape, with 1 for each other axis along which an `Expand` only repeats them."""
    expand = written_by(node.inputs[1], "Expand")
    if (source := known_shape(expand.inputs[0]) if expand else None) is None:
        return shape
    source = (1,) * (len(shape) - len(source)) + source
    return (*source[:axis], shape[axis], *source[axis + 1 :])


@indexes("ScatterND")
def scatter_slices(g: Indexer, node: ir.Node) -> None:
    x, indices, updates = g.inputs()
    depth, count = fixed(indices.shape[-1]), product(indices.shape[:-1])
    slices, places = x.shape[:depth], indices.reshaped((count, depth))
    updates = updates.reshaped((count, *x.shape[depth:]))
    g.check_indices(slices)
    if count == 0:
        g.output(x.element)
        return

    def target(step: Term) -> Term:
        index = [from_start(places[step, axis], size) for axis, size in enumerate(slices)]
        valid = terms.every(
            [(place >= 0) & (place < size) for place, size in zip(index, slices, strict=True)]
        )
        return where(valid, ravel(index, slices), -1).to(np.int32)

    if node.attributes.get_string("reduction", "none") != "none":
        row = x.shape[depth:]
        targets = g.stored((count,), target).reshaped((count, *[1] * len(row)))
        updated = _updated(g, x.reshaped((product(slices), *row)), targets, updates, 0)
        g.output(updated.reshaped(x.shape).element)
        return
    if (known := constant(node.inputs[1])) is not None and not is_free(*slices):
        shape, known = all_fixed(slices), known.reshape(-1, depth)
        if ((known < np.negative(shape)) | (known >= shape)).any():
            raise Unsupported("indices that are out of range")
        inverse = np.full(shape, -1, np.int32)
        inverse[tuple(known.T)] = np.arange(len(known))
        last = table(inverse)
    else:
        last = last_places(g, g.stored((count,), target), 0, product(slices)).reshaped(slices)
    g.output(lambda *at: where((step := last[at[:depth]]) < 0, x[at], updates[(step, *at[depth:])]))


@indexes("MaxUnpool")
def unpool(g: Indexer, node: ir.Node) -> None:
    """Without `output_shape`."""
    x, indices, *given = g.inputs()
    if given:
        raise Unsupported("an output shape")  # runtimes disagree on what the indices then count
    shape, count = shape_of(node.outputs[0]), product(x.shape)
    last = last_places(g, indices.reshaped((count,)), 0, product(shape)).reshaped(shape)
    g.output(lambda *at: where((step := last[at]) < 0, 0, x[unravel(step, x.shape)]))


@indexes("TensorScatter")
def write_to_cache(g: Indexer, node: ir.Node) -> None:
    cache, update, starts, axis = g.input(0), g.input(1), g.optional(2), axis_of(node, -2)
    length, circular = cache.shape[axis], node.attributes.get_string("mode", "linear") == "circular"

    def element(*at: Term) -> Term:
        step = at[axis] - starts[at[0]] if starts else at[axis]
        step = (step % length + length) % length if circular else step
        return where((step >= 0) & (step < update.shape[axis]), update[replaced(at, axis, step)], cache[at])

    g.output(element)


def _updated(g: Indexer, x: Array, targets: Array, updates: Array, axis: int) -> Array:
    """`x` after the updates whose targets name its places along the axis. The targets broadcast elsewhere.

    Where many elements share a target, the search for updates is made once for all of them.
    """
    count, size = targets.shape[axis], x.shape[axis]
    sharing = usual(product(n for a, n in enumerate(x.shape) if a != axis and targets.shape[a] == 1))
    reduction = g.node.attributes.get_string("reduction", "none")
    if reduction == "none":
        last = last_places(g, targets, axis, size)

        def overwritten(*at: Term) -> Term:
            return where((step := last.broadcast(at)) < 0, x[at], updates[replaced(at, axis, step)])

        return Array(x.shape, x.dtype, overwritten)
    if (combiner := _COMBINERS.get(reduction)) is None or x.dtype == terms.BOOL:
        raise Unsupported(f"the reduction '{reduction}' of {x.dtype}")
    if usual(size) * sharing > _WORTH_SORTING * usual(2 * count + size):
        combined = _combined_in_runs(g, combiner, targets, updates, axis, size)
    else:
        combined = _combined_by_search(combiner, targets, updates, axis)
    return Array(x.shape, x.dtype, lambda *at: call(combiner, x[at], combined(*at)))


def _combined_by_search(combiner: Combiner, targets: Array, updates: Array, axis: int) -> Element:
    nothing = terms.identity_of(combiner, updates.dtype)

    def element(*at: Term) -> Term:
        def update(step: Term) -> Term:
            index = [*at[:axis], step, *at[axis + 1 :]]
            return where(targets.broadcast(index).equals(at[axis]), updates[index], nothing)

        return terms.fold(combiner, [targets.shape[axis]], update)

    return element


def _combined_in_runs(
    g: Indexer, combiner: Combiner, targets: Array, updates: Array, axis: int, size: Dim
) -> Element:
    """Once the updates are sorted by target, each element loops over its own alone."""

    def is_earlier(step: Term, *at: Term) -> Term:
        return (targets[replaced(at, axis, step)] < at[axis]).to(np.int32)

    order, starts = sorted_places(g, targets, axis), searched(g, "Add", targets, axis, size + 1, is_earlier)

    def element(*at: Term) -> Term:
        def read(array: Array, place: Term) -> Term:
            return array.broadcast([*at[:axis], place, *at[axis + 1 :]])

        first, end = read(starts, at[axis]), read(starts, at[axis] + 1)
        return terms.fold_until(
            combiner, end - first, targets.shape[axis], lambda step: read(updates, read(order, first + step))
        )

    return element
