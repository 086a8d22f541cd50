"""Runs small ONNX models on the CUDA backend's kernels, against unoptimised ONNX Runtime."""

import pytest

import tensorgraft as tg
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir import checks

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
_TOLERANCE = {"int8": 0.05, "fp16": 4e-3, "fp32": 2e-5}


def launches(model, device, precision="fp16", all_feeds=None, tolerance=None, same_as=None, **options):
    """What each launch does, once the engine has given the right answers."""
    all_feeds = all_feeds or [models.feeds(model)]
    if precision == "int8":
        data = [models.feeds(model, seed=seed) for seed in range(16)] + all_feeds
        options |= {"calibration": data, "method": "minmax"}
    options |= {"precision": precision, "device": device, "check": False, "min_segment_size": 1}
    with tg.compile(model, all_feeds[0], target=resolve(device).target, **options) as engine:
        assert engine.summary().fallbacks == ()
        for feeds in all_feeds:
            found = engine.run(feeds)
            for name, expected in models.run(same_as or model, feeds).items():
                checks.assert_close(found[name], expected, tolerance or _TOLERANCE[precision])
        ((_, variant, _),) = engine.builds
        (plan,) = variant.steps
        return [launch.work.shape for launch in plan.schedules[0].launches]
