"""Random graphs through `tg.compile`, against unoptimised ONNX Runtime.

TENSORGRAFT_TEST_GRAPHS sets how many there are for each device and precision.
"""

import os
import re

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir import checks
from tests.random_graphs import random_free_model, random_model, random_sampling_model

SEEDS = range(int(os.environ.get("TENSORGRAFT_TEST_GRAPHS", "4")))
# As a share of the output's size, or of 1 if cancellation has made that small.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int8": 0.1}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("device", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_computes_what_onnx_runtime_does(seed, device, precision, guarded_arena):
    model = random_model(seed, unsupported=True)
    # Calibration sees the inputs too: this is about the compiler, and not about clipping.
    data = [models.feeds(model, batch=1 + index % 3, seed=index) for index in range(32)]
    engine = tg.compile(
        model,
        calibration=data if precision == "int8" else None,
        precision=precision,
        device=device,
        target=resolve(device).target,  # no timing of tactics
        min_segment_size=1 + seed % 3,
        method="minmax",
        check=False,
    )
    with engine:
        reasons = {f.reason for f in engine.summary().fallbacks if f.op != "Dropout"}
        assert all(re.search("min_segment_size|is faster|only reshape", reason) for reason in reasons)
        for inputs in (data[0], data[2]):
            assert_close(engine, model, inputs, precision)
        assert bool(guarded_arena) == (has_cpu_kernels(device) and bool(engine.summary().segments))


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "int8"),
        ("cpu", "fp32"),
        ("interpreter", "fp32"),
        *(pytest.param("cuda", precision, marks=pytest.mark.gpu) for precision in TOLERANCES),
    ],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_one_build_of_a_random_graph_is_right_at_random_sizes(seed, device, precision, guarded_arena):
    model, samples = random_free_model(seed)
    scaled = [{"x": sample["x"] * np.float32(1 - step / 50)} for step in range(3) for sample in samples]
    engine = tg.compile(
        model,
        samples[0],
        calibration=scaled if precision == "int8" else None,
        precision=precision,
        device=device,
        target=resolve(device).target,
        method="minmax",
        check=False,
        fallback=False,
        min_segment_size=1 if device == "cpu" else 3,  # it leaves more nodes to the host than a GPU does
    )
    with engine:
        summary = engine.summary()
        for inputs in samples:
            assert_close(engine, model, inputs, precision)
        assert len(engine.builds) == 1 or summary.fixed, summary
        assert bool(guarded_arena) == has_cpu_kernels(device)


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("seed", range(3 * len(SEEDS)))
def test_layers_for_sampling_in_a_random_graph_compute_what_onnx_runtime_does(seed, free):
    model, samples = random_sampling_model(seed, free)
    checks.whole(model, samples[-1], 2e-4)


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(len(SEEDS) // 2))
def test_kernels_for_sampling_in_a_random_graph_compute_what_onnx_runtime_does(seed, device):
    model, (feeds,) = random_sampling_model(seed, free=False)
    options = {"precision": "fp16", "device": device, "target": resolve(device).target, "check": False}
    with tg.compile(model, feeds, **options) as engine:
        assert engine.summary().fallbacks == ()
        assert_close(engine, model, feeds, "fp16")


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_cpu_kernels_for_sampling_compute_what_onnx_runtime_does(seed, free, guarded_arena):
    model, samples = random_sampling_model(seed, free)
    options = {"precision": "fp32", "device": "cpu", "check": False, "fallback": False, "min_segment_size": 1}
    with tg.compile(model, samples[0], **options) as engine:
        for inputs in samples:
            assert_close(engine, model, inputs, "fp32")
    assert bool(guarded_arena) == has_cpu_kernels("cpu")


def has_cpu_kernels(device):
    return device == "cpu" and isa.chosen() is not None


def assert_close(engine, model, inputs, precision):
    found = engine.run(inputs)
    for name, expected in models.run(model, inputs).items():
        assert (found[name].shape, found[name].dtype) == (expected.shape, expected.dtype)
        size = max(np.sqrt(np.mean(expected**2)), 1)
        assert np.sqrt(np.mean((found[name] - expected) ** 2)) <= TOLERANCES[precision] * size
