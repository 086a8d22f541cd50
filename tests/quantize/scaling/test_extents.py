import numpy as np
import pytest

from tensorgraft.ir.expression import Load, apply
from tensorgraft.ir.layer import Pointwise
from tensorgraft.quantize.scaling.extents import Extent, expected, reaching
from tests.quantize.measuring import measure


def extent(rows, clipping=True):
    return expected(measure(rows, 1), np.ones(rows.shape[1]), averaged_over=784 * clipping)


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


def sparse(seed, samples=200):
    """Features that are seldom active, as behind a GELU."""
    return np.maximum(np.random.default_rng(seed).laplace(size=(samples, 8, 256)) - 3, -0.1)


def lost(found, values):
    return np.square(values.clip(found.low, found.high) - values).mean()


def test_a_few_huge_channels_do_not_widen_the_others():
    seen, spiked = sparse(0), sparse(0)
    spiked[:, 0, :2] = 100
    plain, found = (expected(measure(x, 2), np.ones(256), averaged_over=8) for x in (seen, spiked))
    assert found.high[:2].min() >= 100
    assert np.median(found.high) < 2 * np.median(plain.high)


@pytest.mark.parametrize("copies", [1, 2])
def test_channels_that_answer_to_rare_samples_get_room_for_new_ones(copies):
    seen, new = (x[:, :1].repeat(8, axis=1) for x in (sparse(0).repeat(copies, axis=0), sparse(1)))
    statistics = measure(seen, 2)
    found = expected(statistics, np.ones(256))
    assert lost(found, new) < lost(Extent(statistics.low, statistics.high), new) / 4


def test_a_channel_that_no_weight_reads_does_not_coarsen_the_others():
    values = np.random.default_rng(0).lognormal(size=(24, 4, 16)).astype(np.float32)
    values[:, 3] = 0
    extent = expected(measure(values, 1), np.array([1, 1, 1, 1e-30]))
    assert extent.high.max() < 1000 * values.max()


def test_a_neuron_that_calibration_left_silent_has_room_to_fire_as_the_others_do():
    seen, gain = sparse(0), np.ones(256)
    seen[..., 0], gain[0] = -0.1, 10
    found = expected(measure(seen, 2), gain, alike=True)
    assert found.high[0] > np.median(seen.max(axis=(0, 1)))


def test_channels_that_prove_unalike_keep_their_own_reach():
    sizes = np.geomspace(1, 100, 256)
    statistics = measure(sparse(0) * sizes, 2)
    np.testing.assert_array_equal(*(expected(statistics, 1 / sizes, alike=x).high for x in (False, True)))
