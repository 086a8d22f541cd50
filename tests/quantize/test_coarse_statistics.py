import numpy as np
import pytest

from tensorgraft.quantize import coarse_statistics
from tests.quantize.measuring import measure


def columns(rows):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, rows))
    return np.stack([x, 3 * x, x + y, np.maximum(y, 0), np.exp(y), 0 * x, 0 * x - 2, 5 + x / 10], axis=1)


@pytest.mark.parametrize("rows", [1, 17, 300, 20_000])
def test_they_keep_the_extremes_the_tails_and_nearly_the_moments(rows):
    values = columns(rows)
    exact = measure(values, 1, factor=True)
    coarse = coarse_statistics.of(exact)
    assert coarse.is_sound() and coarse.count == rows
    for name in ("low", "high", "next_low", "next_high"):
        np.testing.assert_array_equal(getattr(coarse, name), getattr(exact, name))
    np.testing.assert_allclose(coarse.mean, values.mean(axis=0), rtol=2**-8, atol=1e-6)
    tails = np.cumsum(exact.histogram, axis=1) <= 16
    np.testing.assert_array_equal(coarse.signs[tails], exact.signs[tails])
    squares = coarse.histogram[:, :-1] @ coarse.centres[:-1] ** 2 / rows
    np.testing.assert_allclose(squares, np.square(values).mean(axis=0), rtol=0.25)
    deviation = values.std(axis=0)
    error = np.abs(coarse.covariance - np.cov(values.T, bias=True)) if rows > 1 else 0
    assert (error <= 0.01 * np.outer(deviation, deviation) + 1e-5).all()
    assert np.linalg.eigvalsh(coarse.covariance).min() > -1e-5
