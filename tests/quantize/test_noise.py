import numpy as np
import pytest

from tests import models
from tests.quantize.programs import quantize


def gated(width):
    """One convolution reads an input that is small in most samples, and another, this wide, a plain one."""
    b = models.Builder()
    spiky, plain = (b.input(name, ("batch", 8, 6, 6)) for name in ("spiky", "plain"))
    proto = b.model(b.conv(spiky, 8, 8, name="noisy"), b.conv(plain, 8, width, name="quiet"))
    data = models.feeds(proto, 512)
    data["spiky"][0, :, 0] *= 60
    return proto, data


@pytest.mark.parametrize(
    ("width", "overrides", "expected"),
    [(128, {}, "float16"), (16, {}, "int8"), (128, {"noisy": "int8"}, "int8")],
    ids=["a small share of the work", "a large share", "pinned"],
)
def test_a_convolution_with_a_noisy_input_stays_in_float_if_that_is_cheap(width, overrides, expected):
    proto, data = gated(width)
    quantized = quantize(proto, data=data, overrides=overrides, method="minmax")
    assert quantized.layer("noisy").weight.dtype == expected
    assert quantized.layer("quiet").weight.dtype == np.int8
