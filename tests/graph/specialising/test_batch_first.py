"""Specialising rewrites chains that move the batch, and gathers that count it, without changing an answer."""

import numpy as np
import onnx_ir as ir
import pytest

from tensorgraft.graph.clean import clean
from tensorgraft.graph.shapes import known_shape
from tests import models, sizes
from tests.models import to_bytes


def specialised(model, batch):
    """Checked against the model at two batch sizes, if its batch is free."""
    shapes = {name: (batch, *array.shape[1:]) for name, array in models.feeds(model).items()}
    fixed = sizes.specialised(clean(ir.from_proto(model)), shapes)
    for size in (1, 5) if batch == "batch" else (batch,):
        feeds = models.feeds(model, size)
        actual, expected = models.run(to_bytes(fixed), feeds), models.run(model, feeds)
        assert list(actual) == list(expected)
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5, strict=True)
    return fixed


def random_step(b, x, shape):
    """A node and its output's shape, in which the axis that holds the batch is negative."""
    random, rank = b.random, len(shape)
    axis, kind = int(random.integers(rank)), random.integers(8)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]

    def reshaped(new):
        return b.op("Reshape", x, [max(n, -1) for n in new]), new

    if kind == 0 and after:
        return reshaped([*before, size * after[0], *after[1:]])
    if kind == 1 and (factors := [n for n in (2, 3) if size % n == 0]):
        factor = int(random.choice(factors))
        return reshaped([*before, *random.permutation([factor, size // factor]).tolist(), *after])
    if kind == 2 and size > 1:
        start = int(random.integers(1, size))
        if rank > 2 and random.random() < 0.5:
            return b.op("Gather", x, -start, axis=axis), before + after
        end = int(random.integers(start, size)) + 1
        return b.op("Slice", x, [start - size], [end], [axis]), [*before, end - start, *after]
    if kind == 3 and shape[-1] > 0:
        return b.op("Add", b.op("MatMul", x, b.weight(shape[-1], 6)), b.weight(6)), [*shape[:-1], 6]
    if kind == 4:
        return b.op("Sub", b.op("Tanh", x), b.op("ReduceMean", x, [-1])), shape
    if kind == 5:
        return b.op("Mul", x, b.weight(*(n if n > 0 and random.random() < 0.7 else 1 for n in shape))), shape
    order = random.permutation(rank).tolist()
    return b.op("Transpose", x, perm=order), [shape[each] for each in order]


@pytest.mark.parametrize("batch", ["batch", 2, 1])
@pytest.mark.parametrize("seed", range(20))
def test_random_chains_keep_their_answers(seed, batch):
    b = models.Builder(seed)
    x, shape = b.op("Transpose", b.input("x", ("batch", 4, 6)), perm=[1, 0, 2]), [4, -1, 6]
    values = []
    for _ in range(7):
        x, shape = random_step(b, x, shape)
        values.append(x)
    specialised(b.model(values[seed % 6], b.op("Abs", x)), batch)


def test_a_block_that_works_with_tokens_first_never_holds_them_so():
    b = models.Builder()
    x = b.op("Transpose", b.input("x", ("batch", 4, 6)), perm=[1, 0, 2])
    y = b.op("LayerNormalization", x, b.weight(6), b.weight(6), axis=2)
    y = b.op("Add", x, b.op("MatMul", b.op("Relu", b.op("MatMul", y, b.weight(6, 8))), b.weight(8, 6)))
    fixed = specialised(b.model(b.op("Transpose", y, perm=[1, 0, 2])), "batch")
    assert all(str(known_shape(node.outputs[0])[0]) == "batch" for node in fixed.graph)


@pytest.mark.parametrize(
    ("step", "keys", "rewritten"), [(4, [3, 0], True), (3, [1, 2], False), (4, [-1, 0], False)]
)
def test_a_gather_is_rewritten_only_if_it_stays_within_each_sample(step, keys, rewritten):
    b = models.Builder()
    x = b.input("x", ("batch", 4, 2))
    samples = b.op("Unsqueeze", b.op("Range", 0, b.op("Gather", b.op("Shape", x), 0), 1), [1])
    places = b.op("Add", b.op("Mul", samples, step), [keys])
    fixed = specialised(b.model(b.op("Gather", b.op("Reshape", x, [-1, 2]), places)), "batch")
    assert ("Range" not in [node.op_type for node in fixed.graph]) == rewritten
