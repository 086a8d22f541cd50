"""Group and instance normalisation take their statistics in one read."""

import pytest

from tests import models
from tests.backends.cuda.whole_models import DEVICES, launches
from tests.ir import checks


def normalised(shape, groups, *, convolved=True, offset=0.0):
    b, x = checks.started(shape)
    channels, kernel = shape[1], (1,) * (len(shape) - 2)
    x = b.conv(x, channels, channels, kernel) if convolved else b.op("Add", x, offset)
    y = b.op("GroupNormalization", x, b.weight(channels), b.weight(channels), num_groups=groups)
    y = b.op("Mul", y, b.op("Sigmoid", y))
    return b.model(b.conv(y, channels, 4, kernel) if convolved else y)


def assert_one_read(found):
    reads = [text.split()[0] for text in found if "moments" in text or "down_rows" in text]
    assert reads == ["moments", "merged"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "groups", "precision"),
    [
        (("batch", 80, 13, 23), 8, "fp16"),  # ten channels to a group, which straddle the tiles; three chunks
        (("batch", 6, 1201), 6, "fp16"),  # an instance normalisation, of padded rows
        (("batch", 8, 5, 4), 1, "int8"),
    ],
)
def test_the_image_is_read_once(shape, groups, precision, device):
    assert_one_read(launches(normalised(shape, groups), device, precision))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "groups", "precision"),
    [(("batch", 80, 13, 23), 4, "fp16"), (("batch", 96, 7, 5), 2, "int8"), ((2, 32, 40), 4, "fp32")],
)
def test_a_small_group_is_normalised_in_one_launch(shape, groups, precision, device):
    found = launches(normalised(shape, groups), device, precision)
    assert [text[:10] for text in found if "moments" in text or "group norm" in text] == ["group norm"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_mean_cancels_nothing(device):
    """Sums of raw squares would leave no bit of the variance."""
    model, centred = (normalised((1, 8, 40, 30), 2, convolved=False, offset=n) for n in (3000.0, 0.0))
    assert_one_read(launches(model, device, "fp32", tolerance=1e-3, same_as=centred))


@pytest.mark.parametrize("device", DEVICES)
def test_one_build_serves_images_of_any_size(device):
    model = normalised((1, 16, "height", "width"), 4)
    feeds = [models.feeds(model, free=side) for side in (9, 2, 25)]  # most chunks are empty at first
    assert_one_read(launches(model, device, all_feeds=feeds))
