"""Programs and shapes with a free batch, for tests that write them at batch 1."""

from tensorgraft.graph.specialise import specialise
from tensorgraft.ir.batch import with_first_axes
from tensorgraft.shapes.dim import BATCH, Scope, shape_at


def free_batch():
    return Scope().symbol(BATCH, source=("x", 0))


def batched(program):
    return with_first_axes(program, 1, free_batch())


def specialised(model, shapes):
    """`shapes` may have "batch" as a first size."""
    source = next((name for name, shape in shapes.items() if shape[:1] == (BATCH,)), "")
    batch = Scope().symbol(BATCH, usual=3, source=(source, 0))
    return specialise(model, {name: [batch if d == BATCH else d for d in s] for name, s in shapes.items()})


def at_batch(shape, batch=1):
    return shape_at(shape, {BATCH: batch})
