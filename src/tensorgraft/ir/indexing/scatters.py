"""Scatters, as gathers: each element of the output looks for the updates that name it.

No atomics are needed, and updates apply in ONNX's order, so the answer is the same on every run.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.nodes import constant
from tensorgraft.ir import terms
from tensorgraft.ir.indexing.indexer import Array, Indexer, indexes, ravel, replaced, shape_of, table, unravel
from tensorgraft.ir.indexing.movement import from_start
from tensorgraft.ir.operators.table import Unsupported, axis_of
from tensorgraft.ir.terms import Combiner, Term, call, where
from tensorgraft.shapes.dim import Dim, all_fixed, fixed, is_free, product

_COMBINERS: dict[str, Combiner] = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@indexes("ScatterElements")
def scatter_elements(g: Indexer, node: ir.Node) -> None:
    (x, indices, updates), axis = g.inputs(), axis_of(node, 0)
    g.check_indices(x.shape[axis : axis + 1])

    def element(*at: Term) -> Term:
        shorter = [a for a, size in enumerate(indices.shape) if a != axis and size != x.shape[a]]
        within = [at[a] < indices.shape[a] for a in shorter]

        def names_it(step: Term) -> Term:
            place = from_start(indices[replaced(at, axis, step)], x.shape[axis])
            return terms.every([place.equals(at[axis]), *within])

        return _updated(node, x[at], indices.shape[axis], names_it, lambda i: updates[replaced(at, axis, i)])

    g.output(element)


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
        targets = g.stored((count,), target)
        g.output(
            lambda *at: _updated(
                node, x[at], count, lambda i: targets[i].equals(ravel(at[:depth], slices)),
                lambda i: updates[(i, *at[depth:])],
            )
        )  # fmt: skip
        return
    if (known := constant(node.inputs[1])) is not None and not is_free(*slices):
        shape, known = all_fixed(slices), known.reshape(-1, depth)
        if ((known < np.negative(shape)) | (known >= shape)).any():
            raise Unsupported("indices that are out of range")
        inverse = np.full(shape, -1, np.int32)
        inverse[tuple(known.T)] = np.arange(len(known))
        last = table(inverse)
    else:
        last = _last_writers(g, g.stored((count,), target), product(slices)).reshaped(slices)
    g.output(lambda *at: where((step := last[at[:depth]]) < 0, x[at], updates[(step, *at[depth:])]))


@indexes("MaxUnpool")
def unpool(g: Indexer, node: ir.Node) -> None:
    """Without `output_shape`."""
    x, indices, *given = g.inputs()
    if given:
        raise Unsupported("an output shape")  # runtimes disagree on what the indices then count
    shape, count = shape_of(node.outputs[0]), product(x.shape)
    last = _last_writers(g, indices.reshaped((count,)), product(shape)).reshaped(shape)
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


def _last_writers(g: Indexer, targets: Array, size: Dim) -> Array:
    """For each of `size` places, the last step whose target it is, or -1."""

    def last(place: Term) -> Term:
        return terms.fold("Max", targets.shape, lambda step: where(targets[step].equals(place), step, -1))

    return g.stored((size,), last)


def _updated(
    node: ir.Node, old: Term, count: Dim, names_it: Callable[[Term], Term], update: Callable[[Term], Term]
) -> Term:
    """An element after those of `count` updates that name it."""
    if count == 0:
        return old
    if (reduction := node.attributes.get_string("reduction", "none")) != "none":
        if (combiner := _COMBINERS.get(reduction)) is None or old.dtype == terms.BOOL:
            raise Unsupported(f"the reduction '{reduction}' of {old.dtype}")
        nothing = terms.identity_of(combiner, old.dtype)
        return call(
            combiner, old, terms.fold(combiner, [count], lambda i: where(names_it(i), update(i), nothing))
        )
    last = terms.fold("Max", [count], lambda step: where(names_it(step), step, -1))
    return where(last < 0, old, update(last))
