import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.ir.layer import Resample
from tensorgraft.quantize.precision import Precisions
from tests import models
from tests.ir.checks import checked, outlined, real_copies

WIDTH, WINDOW = 16, 2


def norm(b, x):
    return b.op("LayerNormalization", x, b.weight(WIDTH), b.weight(WIDTH))


def linear(b, x):
    return b.op("MatMul", x, b.weight(WIDTH, WIDTH, scale=0.2))


def rolled(b, x, by):
    for axis in (1, 2) if by else ():
        parts = b.op("Slice", x, [by], [99], [axis]), b.op("Slice", x, [0], [by], [axis])
        x = b.op("Concat", *parts, axis=axis)
    return x


def regrouped(b, x, split, joined):
    x = b.op("Transpose", b.op("Reshape", x, [-1, *split, WIDTH]), perm=[0, 1, 3, 2, 4, 5])
    return b.op("Reshape", x, [-1, *joined, WIDTH])


def attended(b, x):
    query, key, value = (linear(b, x) for _ in range(3))
    scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 2, 1]))
    return b.op("MatMul", b.op("Softmax", scores, axis=-1), value)


def block(b, x, side, shift, fill=0.0, between=lambda b, x: x):
    count, extra = -(-side // WINDOW), -side % WINDOW
    y = rolled(b, norm(b, x), shift)
    y = b.op("Pad", y, [0, 0, 0, 0, 0, extra, extra, 0], fill) if extra else y
    y = linear(b, attended(b, regrouped(b, y, [count, WINDOW] * 2, [WINDOW**2])))
    y = regrouped(b, y, [count, count, WINDOW, WINDOW], [side + extra] * 2)
    y = b.op("Slice", y, [0, 0], [side, side], [1, 2]) if extra else y
    x = between(b, b.op("Add", x, rolled(b, y, -shift)))
    return b.op("Add", x, linear(b, b.op("Relu", linear(b, norm(b, x)))))


def windowed(side, **options):
    b = models.Builder()
    x = linear(b, b.input("x", ("batch", side, side, WIDTH)))
    return b.model(linear(b, block(b, block(b, x, side, 0, **options), side, 1, **options)))


@pytest.mark.parametrize(("side", "moves"), [(4, 3), (5, 4)])
def test_each_cut_into_windows_is_one_selection(side, moves):
    """One more restores the order. Where windows overhang the image, each block has a way back."""
    program = checked(windowed(side))
    assert sum(isinstance(layer, Resample) and not layer.axes[-1] for layer in program.layers) == moves
    assert not real_copies(program)


@pytest.mark.parametrize(
    "options",
    [
        {"fill": 1.5},
        {"between": lambda b, x: b.op("Add", x, b.weight(5, 5, WIDTH))},
        {"between": lambda b, x: b.op("Mul", x, b.op("ReduceMean", x, [1, 2]))},
        {"between": lambda b, x: b.op("Softmax", x, axis=1)},
        {"between": lambda b, x: b.op("Add", x, b.op("Transpose", x, perm=[0, 2, 1, 3]))},
    ],
)
def test_layers_that_tell_rows_apart_get_them_in_order(options):
    checked(windowed(5, **options))


@pytest.mark.parametrize("after_windows", [False, True])
def test_patches_are_merged_by_one_move(after_windows):
    b = models.Builder()
    x = b.input("x", ("batch", 4, 4, WIDTH))
    x = b.op("Reshape", block(b, x, 4, 1) if after_windows else x, [-1, 2, 2, 2, 2, WIDTH])
    x = b.op("Reshape", b.op("Transpose", x, perm=[0, 1, 3, 4, 2, 5]), [-1, 2, 2, 4 * WIDTH])
    program = checked(b.model(b.op("MatMul", x, b.weight(4 * WIDTH, 3))))
    assert len(real_copies(program)) == (not after_windows)  # it is part of the selection that restores order


@pytest.mark.parametrize("side", [4, 5])
def test_windows_in_8_bits_agree_with_the_float_model(side):
    model = windowed(side)
    feeds, data = models.feeds(model, 2), models.feeds(model, 64, seed=1)
    engine = tg.compile(model, feeds, calibration=[data], precision="int8", device="interpreter", check=False)
    ((found,), (expected,)) = engine.run(feeds).values(), models.run(model, feeds).values()
    assert engine.summary().mac_fraction["int8"] > 0.9
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("side", [4, 5])
def test_moved_rows_keep_the_16_bits_that_they_had(side):
    model = windowed(side)
    cut = outlined(model, models.feeds(model))
    ((_, program),) = Recipe(cut.model, precisions=Precisions("fp16")).quantize(cut)
    wide = [name for name, tensor in program.tensors.items() if tensor.dtype == np.float32]
    assert wide == [*program.inputs, *program.outputs]
