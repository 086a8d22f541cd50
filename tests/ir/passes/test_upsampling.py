import pytest

from tensorgraft.ir.layer import Conv
from tests import models
from tests.backends.cuda.whole_models import DEVICES, launches
from tests.ir.checks import checked, kinds, started, whole


def enlarged(b, x, *factors, **attributes):
    return b.op("Resize", x, "", [1.0, 1.0, *map(float, factors)], **attributes)


def decoder(shape=("batch", 3, 4, 5), factors=(2, 2), kernel=3, mode="nearest", **window):
    b, x = started(shape)
    x = b.op("Relu", b.conv(x, 3, 8, (1,) * len(factors)))
    x = b.op("Relu", b.conv(enlarged(b, x, *factors, mode=mode), 8, 6, kernel, **window))
    return b.model(b.conv(x, 6, 4, (1,) * len(factors)))


def head(filters=4, activation="Identity"):
    """Three levels, each widened and brought to the size of the first."""
    b, x = started(("batch", 3, 8, 12))
    levels = []
    for factor in (2, 1, 4):
        level = b.op(activation, b.conv(b.op("Relu", b.conv(x, 3, 4, 3, factor)), 4, 8))
        levels.append(enlarged(b, level, factor, factor, mode="linear") if factor > 1 else level)
    fused = b.op("Relu", b.conv(b.op("Concat", *levels, axis=1), 24, filters))
    return b.model(enlarged(b, b.conv(fused, filters, 3), 2, 3, mode="linear"))


def is_transposed(program):
    return any(isinstance(layer, Conv) and layer.window.transposed for layer in program.layers)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"factors": (3, 1), "kernel": (4, 3), "pads": [0, 1, 2, 0]},
        {"shape": ("batch", 3, 7), "factors": (4,), "kernel": (7,)},
        {"shape": ("batch", 3, 2, 3, 4), "factors": (1, 2, 2), "kernel": (3, 3, 3)},
    ],
)
def test_repeated_pixels_are_multiplied_once(options):
    program = checked(decoder(**options))
    assert is_transposed(program)
    assert "Resample" not in kinds(program)


@pytest.mark.parametrize(
    "options",
    [{"mode": "linear"}, {"factors": (1.5, 2)}, {"stride": 2}, {"dilations": [2, 2]}, {"kernel": 2}],
)
def test_other_upsampling_stays(options):
    assert not is_transposed(checked(decoder(**options)))


def test_repeated_pixels_are_found_at_free_sizes():
    model = decoder(("batch", 3, "height", "width"))
    assert is_transposed(whole(model, models.feeds(model)))


@pytest.mark.parametrize(("activation", "products"), [("Identity", 7), ("Relu", 10)])
def test_levels_are_multiplied_before_they_are_upsampled(activation, products):
    program = checked(head(activation=activation))
    assert "Concat" not in kinds(program)
    assert kinds(program).count("Conv") == products


def test_levels_are_joined_before_a_product_that_hardly_narrows_them():
    assert "Concat" in kinds(checked(head(filters=8)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_one_kernel_upsamples_all_levels_and_the_logits_are_transposed_small(precision, device):
    found = launches(head(), device, precision)
    assert sum(text.startswith("resample") for text in found) == 3  # the logits take one for each axis
    assert found[-1].startswith("resample")


@pytest.mark.parametrize("device", DEVICES)
def test_one_transposed_convolution_serves_any_size(device):
    model = decoder((1, 3, "height", "width"))
    found = launches(model, device, all_feeds=[models.feeds(model, free=side) for side in (4, 1, 7)])
    assert any(text.startswith("transposed") for text in found)
