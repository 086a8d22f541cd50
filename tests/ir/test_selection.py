"""Operators that become Resample, Concat or Copy layers."""

import numpy as np
import pytest

from tests.ir.checks import checked, kinds, real_copies, started

IMAGE = ("batch", 4, 5, 7)
END = 2**62


def between_convs(build, channels=4):
    """The kinds of the layers that `build` puts between two convolutions."""
    b, x = started(IMAGE)
    program = checked(b.model(b.conv(build(b, b.conv(x, 4, 4)), channels, 3)))
    return kinds(program)[2:-2]


@pytest.mark.parametrize(
    "bounds",
    [
        ([1], [3], [1]),
        ([1, -2], [END, END], [-1, 2]),
        ([0, 1], [END, 6], [0, 3], [1, 2]),  # the whole batch
        ([-1, 5], [-END, 0], [2, 3], [-1, -3]),
        ([-99], [-END], [3], [-1]),  # starts before the first element, and still takes it
    ],
)
def test_slices(bounds):
    b, x = started(IMAGE)
    checked(b.model(b.op("Slice", b.conv(x, 4, 4), *bounds)))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads(mode):
    assert between_convs(lambda b, x: b.op("Pad", x, [0, 1, 2, 0, 0, 0, 3, 1], 1.5, mode=mode), 5) == [
        "Resample"
    ]


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_negative_padding_crops(mode):
    between_convs(lambda b, x: b.op("Pad", x, [-1, 2, 2, -3], "", [2, -1], mode=mode))


@pytest.mark.parametrize("indices", [2, [3, -1, 0], [[0, 1], [1, -4]]])
@pytest.mark.parametrize("axis", [1, -1])
def test_gathers(indices, axis):
    b, x = started(IMAGE)
    checked(b.model(b.op("Gather", b.conv(x, 4, 4), indices, axis=axis)))


def test_tile_and_expand():
    b, x = started((3, 1, 2))
    checked(b.model(b.op("Tile", x, [2, 3, 1]), b.op("Expand", x, [2, 1, 4, 1])))


def test_a_split_into_unequal_parts():
    b, x = started(IMAGE)
    checked(b.model(*b.op("Split", b.conv(x, 4, 7), axis=1, num_outputs=3, outputs=3)))


def test_a_slice_of_everything_is_no_layer():
    assert between_convs(lambda b, x: b.op("Slice", x, [0], [END], [1])) == []


def test_consecutive_selections_are_one_layer():
    def build(b, x):
        padded = b.op("Pad", b.op("Slice", x, [1], [END], [2], [2]), [1, 1, 0, 2], 2.0, [2, 3])
        return b.op("Relu", b.op("Slice", padded, [-1], [-END], [3], [-1]))

    assert between_convs(build) == ["Resample"]


def test_pads_with_different_fills_stay_apart():
    assert (
        between_convs(lambda b, x: b.op("Pad", b.op("Pad", x, [1, 1], 2.0, [2]), [1, 1], 3.0, [3]))
        == ["Resample"] * 2
    )


def test_a_concat_keeps_channels_last_and_takes_no_epilogue():
    found = between_convs(lambda b, x: b.op("Relu", b.op("Concat", x, b.conv(x, 4, 2), x, axis=1)), 10)
    assert found == ["Conv", "Concat", "Pointwise"]


def test_a_constant_may_be_joined():
    b, x = started((2, 4, 5, 7))
    checked(b.model(b.op("Concat", b.weight(2, 3, 5, 7), b.conv(x, 4, 4), axis=-3)))


@pytest.mark.parametrize(
    ("op", "channels", "attributes"),
    [("DepthToSpace", 2, {"mode": "DCR"}), ("DepthToSpace", 2, {"mode": "CRD"}), ("SpaceToDepth", 32, {})],
)
def test_blocks_are_moved_once(op, channels, attributes):
    b, x = started(("batch", 3, 4, 6))
    y = b.op(op, b.conv(x, 3, 8), blocksize=2, **attributes)
    assert len(real_copies(checked(b.model(b.conv(y, channels, 3))))) == 3  # with the way in and the way out


COORDINATES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
TARGETS = [([1.0, 1.0, 2.0, 3.0],), ([1.0, 1.0, 0.7, 1.7],), ("", [2, 4, 1, 10]), ("", [2, 4, 15, 3])]


def resized(target, region="", **attributes):
    b, x = started((2, 4, 5, 7))
    return kinds(checked(b.model(b.op("Resize", b.conv(x, 4, 4), region, *target, **attributes))))[2:-1]


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_nearest_resizing(rounding, coordinates):
    for target in TARGETS:
        resized(target, nearest_mode=rounding, coordinate_transformation_mode=coordinates)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_nearest_resizing_at_exact_halves(rounding, coordinates):
    attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinates}
    for old, new in (((20, 14), (6, 19)), ((7, 7), (2, 38)), ((14, 14), (1, 39))):
        b, x = started((1, 1, *old))
        checked(b.model(b.op("Resize", x, "", "", [1, 1, *new], **attributes)))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_interpolation(mode, coordinates):
    for target in TARGETS:
        assert resized(target, mode=mode, coordinate_transformation_mode=coordinates) == ["Resample"]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("outside", [0, 1])
def test_antialiasing(mode, outside):
    for target in TARGETS:
        resized(target, mode=mode, antialias=1, exclude_outside=outside, cubic_coeff_a=-0.5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_fills_what_lies_outside(mode):
    region = np.array([0, 0, -0.3, 0.2, 1, 1, 0.8, 1.4], np.float32)
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    resized(("", [2, 4, 6, 4]), region, mode=mode, **attributes)
