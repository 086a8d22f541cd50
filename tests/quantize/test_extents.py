import numpy as np

from tensorgraft.layers.expression import Load, apply
from tensorgraft.layers.layer import Pointwise
from tensorgraft.quantize.extents import Extent, expected, reaching
from tensorgraft.quantize.statistics import Statistics


def extent(rows, clipping=True):
    return expected(Statistics.measure(rows, 1), np.ones(rows.shape[1]), clipping=clipping)


def test_the_rarest_of_many_values_are_given_up_for_less_error_in_all():
    seen, new = np.random.default_rng(0).normal(size=(2, 1_000_000, 1))

    def error(found):
        step = (found.high - found.low) / 255
        return np.square(np.rint(new.clip(found.low, found.high) / step) * step - new).mean()

    assert extent(seen, clipping=False).high >= seen.max()
    assert error(extent(seen)) < error(extent(seen, clipping=False))


def test_few_values_with_a_heavy_tail_get_room_beyond_the_largest():
    seen = np.random.default_rng(0).exponential(size=(100, 16)) ** 2
    assert extent(seen).high.max() > 1.5 * seen.max()


def test_a_clamp_that_many_values_have_shown_is_not_passed():
    seen = (np.random.default_rng(0).exponential(size=(2000, 16)) ** 2 / 10).clip(max=6)
    assert extent(seen).high.max() == 6


def test_an_activations_input_reaches_as_far_as_its_result_may():
    silu = Pointwise(nodes=(), output="y", epilogue=apply("Mul", Load("x"), apply("Sigmoid", Load("x"))))
    found = reaching(Extent(np.full(2, -9.0), np.array([1.0, 8.0])), silu, np.array([3.0, 5.0]))
    np.testing.assert_allclose(found.high, [3.13, 8], atol=0.08)
