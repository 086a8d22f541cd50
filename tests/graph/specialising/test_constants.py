"""Large results of nodes that read no input."""

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.ir.layer import Conv, MatMul, Pointwise
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir.checks import whole


def test_they_are_computed_once():
    b, places = models.Builder(), np.arange(600)
    near = b.op("Less", b.op("Abs", b.op("Sub", places[:, None], places)), 3)
    model = b.model(b.op("Where", near, b.input("x", (600, 600)), 0.0))
    (layer,) = whole(model, models.feeds(model)).layers
    assert isinstance(layer, Pointwise)


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_matrices_that_are_tiled_for_each_sample_are_held_once(device):
    b = models.Builder()
    x = b.input("x", ("batch", 2, 5, 4))
    repeats = b.op("Concat", b.op("Shape", x, end=1), [1, 1], axis=0)
    keys = b.op("Transpose", b.op("Tile", b.weight(2, 3, 4), repeats), perm=[0, 2, 1])
    model = b.model(b.op("MatMul", b.op("Reshape", x, [-1, 5, 4]), keys))
    program = whole(model, feeds := models.feeds(model, batch=3))
    (product,) = (layer for layer in program.layers if isinstance(layer, MatMul))
    assert program.tensors[product.right].shape == (1, 2, 4, 3)
    with tg.compile(model, feeds, precision="fp32", device=device, target=resolve(device).target) as engine:
        np.testing.assert_allclose(engine(feeds["x"]), *models.run(model, feeds).values(), atol=1e-5)


@pytest.mark.parametrize(("changed", "matrices"), [(False, 2), (True, 6)])
def test_a_stack_that_was_tiled_before_export_is_stored_once(changed, matrices):
    b = models.Builder()
    keys = np.tile(np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32), (3, 1, 1))
    keys[-1, -1, -1] += changed
    model = b.model(b.op("MatMul", b.op("Relu", b.input("x", (6, 5, 4))), keys))
    program = whole(model, models.feeds(model))
    stored = [x.weight.size for x in program.layers if isinstance(x, Conv)]
    stored += [np.prod(program.tensors[x.right].shape) for x in program.layers if isinstance(x, MatMul)]
    assert stored == [12 * matrices]
