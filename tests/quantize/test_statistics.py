import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorgraft.quantize import histograms
from tensorgraft.quantize.accumulator import Accumulator
from tensorgraft.quantize.statistics import Statistics
from tests.quantize.measuring import measure


def sample(seed=0):
    random = np.random.default_rng(seed)
    sizes = 2.0 ** random.uniform(-12, 12, (40, 1, 1))
    return (random.normal(1, 2, (40, 3, 50)) * sizes).astype(np.float32)


@pytest.mark.parametrize("pieces", [2, 7, 40])
def test_batch_size_and_order_do_not_matter(pieces):
    values = sample()
    whole = measure(values, 1, factor=True)
    shuffled = np.array_split(np.random.default_rng(1).permutation(values), pieces)
    merged = functools.reduce(Statistics.merge, (measure(piece, 1, factor=True) for piece in shuffled))
    for field in ("low", "high", "next_low", "next_high", "histogram", "signs"):
        np.testing.assert_array_equal(getattr(merged, field), getattr(whole, field))
    np.testing.assert_allclose(merged.total, whole.total, rtol=1e-12)
    np.testing.assert_allclose(merged.products, whole.products, rtol=1e-12)


@pytest.mark.parametrize("shape", [(90, 3, 50), (90, 200), (90, 70, 1, 9)])
def test_one_accumulator_on_many_threads_equals_numpy_on_the_whole(shape, monkeypatch):
    random = np.random.default_rng(0)
    values = np.float32(random.normal(size=shape).T * 2.0 ** np.linspace(-20, 9, shape[0])).T
    values[values < -1] = -0.0
    accumulator = Accumulator()
    with ThreadPoolExecutor(4) as pool:
        for sums in pool.map(lambda x: accumulator.count(x[None], 1, factor=True), values):
            accumulator.add(sums)
    monkeypatch.setenv("TENSORGRAFT_ISA", "none")
    for field, expected in vars(measure(values, 1, factor=True)).items():
        np.testing.assert_allclose(getattr(accumulator.statistics(), field), expected, rtol=1e-9)


def test_threads_that_start_together_share_one_kernel():
    histograms._kernel.cache_clear()
    with ThreadPoolExecutor(8) as pool:
        assert {each.count for each in pool.map(measure, [sample()] * 8, [1] * 8)} == {2000}
    assert histograms._kernel.cache_info().misses <= 1


def test_an_all_zero_first_batch_does_no_harm():
    values, zeros = sample(), np.zeros((4, 3, 50), np.float32)
    merged = measure(zeros, 1).merge(measure(values, 1))
    np.testing.assert_array_equal(merged.histogram, measure(np.vstack([zeros, values]), 1).histogram)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_statistics_agree_with_numpy(axis):
    values = np.random.default_rng(0).normal(1, 2, (20, 30, 40)).astype(np.float32)
    statistics = measure(values, axis)
    rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    assert (statistics.low <= rows.min(1)).all() and (statistics.high >= rows.max(1)).all()
    np.testing.assert_allclose(statistics.high, rows.max(1), rtol=1 / 32)
    np.testing.assert_allclose(statistics.mean, rows.mean(1), rtol=1e-4)
    np.testing.assert_allclose(statistics.variance, rows.var(1), rtol=0.03)
    expected, _ = np.histogram(np.abs(rows[0]), statistics.edges[::-1])
    np.testing.assert_array_equal(statistics.histogram[0], expected[::-1])


def test_covariance_and_rounding_errors_agree_with_numpy():
    steps = np.float32([0.01, 1, 3, 100])
    rows = np.float32(np.random.default_rng(0).exponential(size=(50_000, 4)) - 0.3)
    statistics, errors = measure(rows, 1, factor=True), np.rint(rows / steps) * steps - rows
    np.testing.assert_allclose(statistics.covariance, np.cov(rows.T, bias=True), atol=1e-6)
    np.testing.assert_allclose(statistics.drift(steps), errors.mean(0), atol=0.005)
    np.testing.assert_allclose(statistics.noise(steps), np.square(errors).mean(0), rtol=0.3)


@pytest.mark.parametrize(("rows", "kept"), [(40, False), (1000, True)])
def test_products_that_could_give_the_samples_away_are_dropped(rows, kept):
    statistics = measure(np.random.default_rng(0).normal(size=(rows, 32)), 1, factor=True)
    assert (statistics.anonymous().products is not None) == kept


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, np.finfo(np.float32).min])
def test_values_without_a_finite_range_have_no_statistics(bad):
    assert measure(np.array([[1, bad]], np.float32), 1) is None
