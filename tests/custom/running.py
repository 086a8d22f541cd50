import numpy as np
import pytest

import tensorgraft as tg

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
ON_THE_CPU = "a custom operator runs as its reference on the CPU"


def compiled(model, device, feeds=None, **options):
    """An engine in the model's own types that leaves the host no node but, on the CPU, a custom one."""
    pytest.importorskip("triton")
    options = {"precision": "fp32", "check": False, "min_segment_size": 1} | options
    engine = tg.compile(model, feeds, device=device, **options)
    assert {each.reason for each in engine.summary().fallbacks} <= (
        {ON_THE_CPU} if device == "cpu" else set()
    )
    return engine


def assert_same(found, expected, tolerance=1e-6):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype), name
        np.testing.assert_allclose(found[name], array, rtol=tolerance, atol=tolerance, err_msg=name)


def random_boxes(random, *shape, size=30):
    """Corners in an image of 100 by 100, so that many boxes overlap."""
    low = random.uniform(0, 100, (*shape, 2))
    return np.concatenate([low, low + random.uniform(1, size, (*shape, 2))], -1).astype(np.float32)
