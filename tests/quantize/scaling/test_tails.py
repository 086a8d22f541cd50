import numpy as np
import pytest

from tensorgraft.quantize.scaling import tails
from tests import models
from tests.quantize.measuring import measure
from tests.quantize.programs import quantize


@pytest.fixture
def random():
    return np.random.default_rng(0)


def reach(seen):
    return tails.reach(measure(seen, seen.ndim - 1), 1, len(seen))


@pytest.mark.parametrize("kind", ["normal", "exponential", "lognormal"])
def test_a_hundred_samples_foretell_the_largest_of_twenty_thousand(kind, random):
    draw = getattr(random, kind)
    ratios = reach(draw(size=(100, 256))) / draw(size=(20_000, 256)).max(0)
    assert 1 < np.median(ratios) < 2.2
    assert np.mean(ratios > 0.9) > 0.7


def test_most_long_tailed_columns_are_found_from_a_hundred_samples_and_no_normal_one_or_flag(random):
    def share(values):
        return tails.long_tailed(measure(values, 1)).mean()

    assert share(random.lognormal(sigma=1.3, size=(100, 200))) > 0.85
    assert share(random.normal(size=(100, 200))) == 0
    assert share(1.0 * (random.random((100, 200)) < 0.1)) == 0


def test_a_clamp_gets_none(random):
    assert reach(random.exponential(3, size=(100, 32)).clip(max=6)).max() == 6


def test_what_a_long_tailed_input_reaches_stays_in_float(random):
    b = models.Builder()
    model = b.model(b.gemm(b.op("Relu", b.gemm(b.input("x", ("batch", 16)), 16, 16)), 16, 16))
    for sigma, dtype in ((0.2, "int8"), (1, "float16")):
        data = {"x": random.lognormal(sigma=sigma, size=(100, 16)).astype("f")}
        assert quantize(model, data=data).weight_types() == [dtype, dtype]


@pytest.mark.parametrize("pooled", [False, True])
def test_a_rare_large_value_is_clipped_only_where_it_is_averaged_away(pooled):
    b = models.Builder()
    x = b.conv(b.op("Relu", b.conv(b.input("x", ("batch", 4, 64, 64)), 4, 8)), 8, 8, name="reader")
    model = b.model(b.op("GlobalAveragePool", x) if pooled else x)
    data = models.feeds(model, 64)
    data["x"][0, :, 5, 5] *= 4 / np.abs(data["x"][0, :, 5, 5]).max() * 2
    largest = np.abs(data["x"]).max()
    quantized = quantize(model, data=data)
    encoding = next(t.encoding for t in quantized.program.tensors.values() if t.encoding and t.channels == 4)
    held = np.maximum(127 - encoding.zero, 128 + encoding.zero) * encoding.scale
    assert (held.max() < largest) == pooled
