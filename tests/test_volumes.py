"""3-D windows on each backend, against unoptimised ONNX Runtime."""

import pytest

import tensorgraft as tg
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir import checks

DEVICES = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def convolutions(b, x):
    """A stem in space-to-depth form, a residual block, and windows that are flat in some axes."""
    stem = b.op("Relu", b.conv(x, 3, 16, (3, 3, 5), strides=[1, 2, 2]))
    y = b.op("Relu", b.conv(stem, 16, 16, (3, 1, 3), dilations=[2, 1, 1], pads=[2, 0, 1] * 2))
    y = b.op("Add", b.conv(y, 16, 16, (1, 1, 1)), stem)
    return [b.conv(y, 16, 6, (2, 3, 1), strides=[2, 1, 1], pads=[0, 1, 0, 1, 0, 0], group=2)]


def transposed(b, x):
    y = b.op("Relu", b.conv(x, 3, 8, (1, 2, 2), strides=[2, 3, 3]))
    window = {"strides": [3, 1, 2], "pads": [1, 0, 1, 0, 1, 1], "output_padding": [1, 0, 0]}
    y = b.op("ConvTranspose", y, b.weight(8, 4, 4, 2, 3, scale=0.2), b.weight(4), **window)
    return [b.op("Resize", y, "", [1.0, 1.0, 0.5, 2.0, 1.5], mode="linear")]


def pools(b, x):
    y = b.conv(b.op("Relu", b.conv(x, 3, 8, (1, 1, 1))), 8, 8, (3, 2, 3), strides=[1, 2, 2], group=8)
    window = {"kernel_shape": [3, 2, 1], "strides": [2, 1, 2], "pads": [1, 0, 0, 0, 1, 0], "ceil_mode": 1}
    parts = [b.op("AveragePool", y, count_include_pad=n, **window) for n in (0, 1)]
    return [b.conv(b.op("Concat", b.op("MaxPool", y, **window), *parts, axis=1), 24, 4, (1, 1, 1))]


def model_of(case, shape=("batch", 3, 5, 6, 7)):
    b, x = checks.started(shape)
    return b.model(*case(b, x))


def assert_runs_whole(model, device, precision, all_feeds, **options):
    data = [models.feeds(model, seed=seed) for seed in range(16)] + all_feeds
    options |= {"calibration": data, "method": "minmax"} if precision == "int8" else {}
    target = resolve(device).target  # no timing of tactics
    with tg.compile(
        model, precision=precision, device=device, target=target, check=False, **options
    ) as engine:
        assert engine.summary().fallbacks == ()
        assert engine.summary().mac_fraction[precision] > 0.9
        for feeds in all_feeds:
            found = engine.run(feeds)
            for name, expected in models.run(model, feeds).items():
                checks.assert_close(found[name], expected, {"int8": 0.04, "fp16": 4e-3}[precision])


@pytest.mark.parametrize("case", [convolutions, transposed, pools])
def test_the_reference_computes_3d_windows(case):
    checks.checked(model_of(case))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [convolutions, transposed, pools])
def test_3d_windows_run_in_int8(case, device):
    model = model_of(case)
    assert_runs_whole(model, device, "int8", [models.feeds(model)])


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("case", [convolutions, pools])
def test_one_build_serves_a_range_of_depths(case, device):
    model = model_of(case, (1, 3, "depth", 4, 5))
    feeds = [models.feeds(model, free=depth) for depth in (3, 6)]
    ranges = {"x": ((1, 3, 3, 4, 5), (1, 3, 4, 4, 5), (1, 3, 9, 4, 5))}
    assert_runs_whole(model, device, "fp16", feeds, shapes=ranges)
