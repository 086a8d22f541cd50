import pytest

from tensorgraft.ir.layer import Pool
from tests import models
from tests.ir.checks import checked, kinds


def excited(widen=lambda b, x: b.conv(x, 4, 12), pool="GlobalAveragePool", shown=False):
    b = models.Builder()
    x = b.op("Relu", b.conv(b.input("x", ("batch", 3, 5, 6)), 3, 4))
    wide = widen(b, x)
    mean = b.op(pool, wide)
    gate = b.op("Sigmoid", b.conv(b.op("Relu", b.conv(mean, 12, 2)), 2, 12))
    return checked(b.model(b.conv(b.op("Mul", wide, gate), 12, 3), *[mean] * shown))


def pooled_channels(program):
    (pool,) = (layer for layer in program.layers if isinstance(layer, Pool))
    return program.tensors[pool.input].channels


def test_a_gate_comes_from_the_narrow_tensor_and_scales_the_wide_one_as_it_is_made():
    program = excited()
    assert pooled_channels(program) == 4
    assert "Pointwise" not in kinds(program)


@pytest.mark.parametrize(
    "options",
    [
        {"widen": lambda b, x: b.op("Relu", b.conv(x, 4, 12))},
        {"widen": lambda b, x: b.conv(x, 4, 12, 3)},
        {"widen": lambda b, x: b.conv(x, 4, 12, stride=2)},
        {"widen": lambda b, x: b.conv(x, 4, 12, group=2)},
        {"pool": "GlobalMaxPool"},
        {"shown": True},
    ],
)
def test_a_mean_stays_after_a_layer_that_it_cannot_pass(options):
    assert pooled_channels(excited(**options)) == 12
