"""A GPU's build, simulated on the CPU backend's kernels."""

import numpy as np
import pytest

from tensorgraft.compiler import simulation
from tensorgraft.compiler.build_cache import BuildCache
from tensorgraft.compiler.prepared_model import prepare
from tensorgraft.compiler.request import Request
from tensorgraft.ir import reference
from tests import models
from tests.backends.cpu.running import needs_kernels


@needs_kernels
@pytest.mark.parametrize("worth", [0, 10**12], ids=["kernels", "onnxruntime"])
def test_a_simulation_gives_the_layer_references_answers(worth, monkeypatch):
    b = models.Builder()
    x = b.input("x", ("batch", 8, 10, 10))
    y = b.conv(b.op("Relu", b.conv(b.op("Relu", b.conv(x, 8, 16)), 16, 16)), 16, 4)
    data = np.random.default_rng(0).standard_normal((40, 8, 10, 10), np.float32)
    prepared = prepare(b.model(y), Request(calibration=data, precision="int8", check=False), "sm_90")
    builds = BuildCache("sm_90", prepared.shapes)
    ((_, program),) = builds.segments(prepared.recipe, builds.outline(prepared.recipe))
    monkeypatch.setattr(simulation, "_WORTH_GENERATING", worth)
    if not worth:
        monkeypatch.delattr(simulation, "simulate")

    (answer,) = builds.simulate(prepared.recipe, [{"x": data[:3]}])
    (expected,) = reference.run(program, [data[:3]])
    if worth:
        assert np.linalg.norm(answer[y] - expected) < 2e-3 * np.linalg.norm(expected)
    else:
        np.testing.assert_array_equal(answer[y], expected)
