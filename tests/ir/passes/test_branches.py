import pytest

from tensorgraft.ir.layer import Conv
from tests import models
from tests.ir.checks import checked


def started():
    b = models.Builder()
    return b, b.op("Relu", b.input("x", ("batch", 4, 8, 8)))


def windows(program):
    return sorted(layer.window.size for layer in program.layers if isinstance(layer, Conv))


@pytest.mark.parametrize("side_inputs", [True, False])
@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"kernel": 1}, {}),
        ({"kernel": 3}, {}),
        ({"kernel": (1, 3)}, {}),
        ({"kernel": 1, "stride": 2, "group": 2}, {"stride": 2, "group": 2}),
        ({"kernel": 1, "stride": 2}, {"stride": 2, "pads": [0, 0, 1, 1]}),  # not the middle tap
        ({"kernel": 2, "dilations": [2, 2]}, {}),
    ],
)
def test_summed_convolutions_of_one_tensor_are_one(small, large, side_inputs):
    b, x = started()
    y = b.op("Add", b.conv(x, 4, 4, **small), b.conv(x, 4, 4, 3, **large))
    assert windows(checked(b.model(b.op("Relu", y)), side_inputs=side_inputs)) == [(3, 3)]


@pytest.mark.parametrize("place", range(4))
def test_a_shortcut_may_stand_anywhere_in_the_sum(place):
    b, x = started()
    terms = [b.conv(x, 4, 4, size) for size in (1, 3, 3)]
    terms.insert(place, b.batchnorm(x, 4))
    total = terms[0]
    for term in terms[1:]:
        total = b.op("Add", total, term)
    assert windows(checked(b.model(total))) == [(3, 3)]


@pytest.mark.parametrize(
    "other",
    [
        lambda b, x: b.conv(b.op("Neg", x), 4, 4),
        lambda b, x: b.op("Relu", b.conv(x, 4, 4)),
        lambda b, x: b.conv(x, 4, 4, group=2),
        lambda b, x: b.conv(x, 4, 1),  # it broadcasts
        lambda b, x: b.conv(x, 4, 4, (5, 1)),
        lambda b, x: b.conv(x, 4, 4, 3, dilations=[2, 2], pads=[2] * 4),
    ],
)
def test_convolutions_that_no_one_window_holds_stay_apart(other):
    b, x = started()
    assert len(windows(checked(b.model(b.op("Add", b.conv(x, 4, 4, 3), other(b, x)))))) == 2


def test_a_branch_that_is_read_elsewhere_stays():
    b, x = started()
    branch = b.conv(x, 4, 4)
    program = checked(b.model(b.op("Add", b.conv(x, 4, 4, 3), branch), b.op("Neg", branch)))
    assert windows(program) == [(1, 1), (3, 3)]
