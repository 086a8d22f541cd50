import numpy as np
import pytest

from tensorgraft.quantize.scaling.ranges import PERCENTILE, kept_fraction
from tests.quantize.measuring import measure

LAPLACE = np.random.default_rng(0).laplace(size=(500_000, 1)).astype(np.float32)


def limit(values, method, levels=127, slack=1):
    reach = slack * np.abs(values).max(axis=0).astype(np.float64)
    return reach * kept_fraction(measure(values, 1), reach, levels, method)


def test_percentile_agrees_with_numpy():
    np.testing.assert_allclose(
        limit(LAPLACE, "percentile"), np.percentile(abs(LAPLACE), PERCENTILE), rtol=0.07
    )


def test_each_channel_is_judged_against_its_own_reach():
    values = LAPLACE * np.float32([1, 0.01])
    expected = np.percentile(abs(values), PERCENTILE, axis=0)
    np.testing.assert_allclose(limit(values, "percentile", slack=3), expected, rtol=0.07)


@pytest.mark.parametrize("levels", [7, 127])
def test_least_error_is_near_the_best_of_a_search(levels):
    def error(limit):
        step = limit / levels
        return np.mean((np.clip(np.rint(LAPLACE / step), -levels, levels) * step - LAPLACE) ** 2)

    assert error(limit(LAPLACE, "mse", levels)) < 1.03 * min(map(error, np.arange(3, 14, 0.5)))


@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_a_far_outlier_is_clipped(method):
    assert 6 < limit(np.vstack([LAPLACE, [[1000]]]), method) < 100


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_a_rare_large_value_is_kept(method):
    assert limit(np.vstack([LAPLACE, [[1000]]]), method) == 1000


def test_the_zeros_of_a_relu_do_not_pull_the_entropy_range_down():
    sparse = np.vstack([abs(LAPLACE), np.zeros((2_000_000, 1), np.float32)])
    assert limit(sparse, "entropy") == limit(abs(LAPLACE), "entropy") > 6
