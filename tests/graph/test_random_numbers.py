"""Random tensors that a GPU computes from a seed, against their distributions."""

import math

import numpy as np
import onnxruntime
import pytest

import tensorgraft as tg
from tensorgraft.ir import reference
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir import checks

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
DISTRIBUTIONS = {
    "RandomNormalLike": (
        {"mean": 3.0, "scale": 2.0},
        np.vectorize(lambda x: math.erfc((3 - x) / 8**0.5) / 2),
    ),
    "RandomUniformLike": ({"low": -1.0, "high": 3.0}, lambda x: (x + 1) / 4),
}


def noise(op, **attributes):
    b, x = checks.started(("batch", 8, "frames"), opset=13)
    return b.model(b.op("Add", b.op(op, b.conv(x, 8, 8, (1,)), **attributes), b.op("Relu", b.op("Neg", x))))


def distance_from_uniform(numbers):
    """Kolmogorov and Smirnov's."""
    return np.abs(np.sort(numbers, None) - np.linspace(0, 1, numbers.size)).max()


@pytest.mark.parametrize("op", DISTRIBUTIONS)
def test_numbers_follow_their_distribution_and_are_independent_along_each_axis_and_between_seeds(op):
    (attributes, below), feeds = DISTRIBUTIONS[op], {"x": np.zeros((5, 8, 1000), np.float32)}
    cut = checks.outlined(noise(op, **attributes), feeds)
    ((_, program),), sizes = cut.segments, cut.inputs.served().symbols({"x": feeds["x"].shape})
    inputs = ([feeds.get(name, np.array([seed])) for name in program.inputs] for seed in (0.0, 1.0))
    draws = below(np.stack([reference.trace(program, each, sizes)[program.outputs[0]] for each in inputs]))
    assert distance_from_uniform(draws) < 0.007
    for axis in range(draws.ndim):
        assert abs(np.corrcoef(draws.ravel(), np.roll(draws, 1, axis).ravel())[0, 1]) < 0.015


@pytest.mark.parametrize("device", DEVICES)
def test_the_host_draws_one_new_seed_for_each_call(device):
    onnxruntime.set_seed(0)
    attributes, below = DISTRIBUTIONS["RandomNormalLike"]
    model, x = noise("RandomNormalLike", **attributes), np.zeros((2, 8, 16), np.float32)
    options = {"device": device, "target": resolve(device).target, "precision": "fp16", "check": False}
    with tg.compile(model, x, **options) as engine:
        ((seed,), (_,)) = engine.summary().fallbacks, engine.summary().segments
        first, second = (below(engine(x)) for _ in range(2))
    assert (seed.op, seed.bytes_to_host, seed.bytes_to_device) == ("RandomUniform", 0, 8)
    assert distance_from_uniform(np.stack([first, second])) < 0.1 < np.abs(first - second).mean()


def test_a_node_with_a_seed_gives_onnx_runtimes_numbers():
    feeds = models.feeds(model := noise("RandomNormalLike", seed=5.0))
    with tg.compile(model, feeds, device="interpreter", precision="fp32", check=False) as engine:
        checks.assert_close(*engine.run(feeds).values(), *models.run(model, feeds).values(), 1e-6)


def test_the_check_does_not_blame_an_engine_for_other_random_numbers():
    model = noise("RandomNormalLike")
    with tg.compile(model, models.feeds(model), device="interpreter", precision="fp16") as engine:
        check = engine.summary().check
    assert (check.status, check.detail) == ("unchecked", "the float model does not repeat its answers")
