"""Sizes that come from the data: those that are read back from the device, and masks that need none."""

import pytest

import tensorgraft as tg
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir import checks

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def stretched(least=1.0, kernel=3):
    """Each token lasts for some frames, which a convolution then reads."""
    b, x = checks.started(("batch", 4, "tokens"))
    ends = b.op("CumSum", b.op("Ceil", b.op("Abs", b.input("durations", ("batch", "tokens")))), 1)
    frames = b.op("ReduceMax", b.op("Cast", b.op("Clip", ends, least), to=7), keepdims=0)
    times = b.op("Cast", b.op("Range", 0, frames, 1), to=1)
    path = b.op("Cast", b.op("Less", times, b.op("Unsqueeze", ends, [2])), to=1)
    return b.model(b.conv(b.op("MatMul", x, path), 4, 2, (kernel,), pads=[1, 1]))


@pytest.mark.parametrize("device", DEVICES)
def test_a_length_from_the_data_is_read_back_and_survives_saving(device, tmp_path):
    model = stretched()
    options = {"device": device, "target": resolve(device).target, "precision": "fp32"}
    with tg.compile(model, models.feeds(model), **options) as built:
        assert built.summary().fallbacks == ()
        built.save(tmp_path / "model.tge")
    with tg.load(tmp_path / "model.tge", device) as engine:
        for scale, tokens in (0, 3), (3, 5):
            feeds = models.feeds(model, free=tokens)
            feeds["durations"] *= scale
            checks.assert_close(*engine.run(feeds).values(), *models.run(model, feeds).values(), 2e-5)
        feeds["durations"][:] = 2**19
        with pytest.raises(tg.InputError, match="a length of 2,621,440"):
            engine.run(feeds)


@pytest.mark.parametrize("options", [{"least": 0.0}, {"kernel": 5}])
def test_a_length_that_may_be_too_short_for_the_kernels_stays_on_the_host(options):
    model = stretched(**options)
    cut = checks.outlined(model, models.feeds(model))
    assert "Conv" in {fallback.op for fallback in cut.partition.fallbacks}
    assert cut.inputs.served().guards == ()


def masked(function):
    b, x = checks.started(("batch", "tokens", 5))
    mask = b.op("Greater", b.input("gate", ("batch", "tokens")), 0.0)
    places = b.op("Transpose", b.op("NonZero", mask))
    return b.model(b.op("ScatterND", x, places, function(b, b.op("GatherND", x, places))))


def binned(b, rows):
    """As in a spline: a column is set through indices, and each row looks up a bin."""
    edges = b.op("CumSum", b.op("Softmax", rows), -1)
    count = b.op("Shape", edges, end=1)
    numbers = b.op("Unsqueeze", b.op("Range", 0, b.op("Squeeze", count), 1), [1])
    index = b.op("Concat", numbers, b.op("Expand", [4], b.op("Shape", numbers)), axis=1)
    edges = b.op("ScatterND", edges, index, b.op("Expand", [2.0], count))
    bins = b.op("ReduceSum", b.op("Cast", b.op("Less", edges, 0.5), to=7), [1])
    return b.op("Add", rows, b.op("GatherElements", edges, bins, axis=1))


@pytest.mark.parametrize("shift", [-9, 0, 9])  # no row, some, and all
def test_rows_that_are_scattered_back_need_no_count(shift):
    feeds = models.feeds(model := masked(binned))
    feeds["gate"] += shift
    assert "Opaque" not in checks.kinds(checks.whole(model, feeds))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, rows: b.op("CumSum", rows, 0),
        lambda b, rows: b.op("Softmax", rows, axis=0),
        lambda b, rows: b.op("Slice", rows, [-1], [-(2**62)], [0], [-1]),
        lambda b, rows: b.op("Pad", rows, [1, 0, -1, 0]),
        lambda b, rows: b.op("Sub", rows, b.op("ReduceMean", rows, [0])),
        lambda b, rows: b.op("Div", rows, b.op("Cast", b.op("Size", rows), to=1)),
        lambda b, rows: b.op("Add", rows, b.op("Cast", numbered(b, rows), to=1)),
    ],
)
def test_rows_that_are_mixed_or_counted_keep_their_selection(function):
    model = masked(function)
    assert "NonZero" in {node.op_type for node in checks.outlined(model, models.feeds(model)).model.graph}


def numbered(b, rows):
    return b.op("Unsqueeze", b.op("Range", 0, b.op("Squeeze", b.op("Shape", rows, end=1)), 1), [1])


def test_shape_arithmetic_alone_leaves_no_small_branch_to_the_host():
    b, x = checks.started(("batch", "tokens"))
    counts = b.op("Cast", numbered(b, x), to=1)
    model = b.model(b.op("Tanh", b.op("Add", x, counts)), b.op("Neg", b.input("y", ("batch", 3))))
    checks.whole(model, models.feeds(model))
