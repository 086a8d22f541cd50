"""One build for every length, against ONNX Runtime at each."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorgraft as tg
from tensorgraft.runtime import executor
from tensorgraft.runtime.plan import Plan, resolve
from tensorgraft.shapes.dim import UNBOUNDED
from tensorgraft.summary import FreeSize
from tests import models
from tests.backends.cpu.running import needs_kernels
from tests.compiler.building import sequences
from tests.compiler.building.sequences import CHANGES, POSITIONS, encoder, text, tokenwise, vectors

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
NO_BUILDS = {"build_at_runtime": False, "fallback": False}


def variants(engine):
    return [built.variant for built in engine._open().variants.built]


def assert_agrees(engine, model, inputs):
    expected = models.run(model, inputs)
    for name, found in engine.run(inputs).items():
        assert_allclose(found, expected[name], rtol=1e-4, atol=1e-4, strict=True)


def error(engine, model, inputs):
    pairs = list(zip(engine.run(inputs).values(), models.run(model, inputs).values(), strict=True))
    assert all(found.shape == wanted.shape for found, wanted in pairs)
    return max(np.linalg.norm(found - wanted) / np.linalg.norm(wanted) for found, wanted in pairs)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_kernels), *DEVICES])
@pytest.mark.parametrize("name", CHANGES)
def test_one_build_is_right_from_the_shortest_length_on(name, device, guarded_arena):
    change, shortest, longest = CHANGES[name]
    model = tokenwise(change)
    engine = tg.compile(model, vectors(1, 9), precision="fp32", device=device, **NO_BUILDS)
    assert engine.summary().sizes["length"] == FreeSize(shortest, 9, longest), engine.summary()
    assert [fallback.op for fallback in engine.summary().fallbacks] == ["Trilu"] * (name == "host between")
    few = {"interpreter": [shortest, min(longest or 35, 35)], "cpu": [shortest, shortest + 1, 8, 17, 35, 100]}
    for length in few.get(device, range(shortest, 150)):
        if length <= (longest or length):
            guarded_arena.clear()
            assert_agrees(engine, model, vectors(2, length))
            assert bool(guarded_arena) == (device == "cpu")
    if device != "cpu" and (longest or 1000) < 1000:  # there, the float model takes the other lengths
        with pytest.raises(tg.InputError, match=f"needs length from {shortest} to {longest}"):
            engine(vectors(1, longest + 1)["x"])


def test_a_size_that_would_send_a_node_to_the_host_is_fixed_and_the_summary_says_why():
    def shrunk(b, x):
        return b.op("Resize", x, "", [1.0, 0.5, 1.0], mode="linear", antialias=1, name="shrink")

    model = tokenwise(shrunk)
    engine = tg.compile(model, vectors(1, 9), precision="fp32", device="interpreter", fallback=False)
    summary = engine.summary()
    assert (summary.shapes, summary.fallbacks) == ({"x": ("batch", 9, 8)}, ())
    assert "'shrink' would run on the host: antialiasing" in summary.fixed["x[1]"]
    assert "Fixed" in str(summary)
    assert_agrees(engine, model, vectors(2, 13))


@pytest.mark.parametrize("name", CHANGES)
def test_one_int8_build_serves_the_cpu(name):
    change, shortest, _ = CHANGES[name]
    model, data = tokenwise(change), [vectors(16, length) for length in (9, 12, 10)]
    engine = tg.compile(model, calibration=data, precision="int8", device="cpu", check=False, **NO_BUILDS)
    assert "int8" in engine.summary().mac_fraction
    for length in (8 if name == "mean" else shortest, 11):  # a mean of fewer leaves its calibrated range
        assert error(engine, model, vectors(3, length)) < 0.08


@pytest.mark.parametrize("device", DEVICES)
def test_an_encoder_serves_its_declared_lengths_from_a_file(device, tmp_path):
    model, shapes = encoder(), dict.fromkeys(("ids", "mask"), ((1, 1), (2, 16), (4, POSITIONS)))
    tg.compile(model, shapes=shapes, precision="fp32", device=device).save(tmp_path / "model.tge")
    engine = tg.load(tmp_path / "model.tge", device=device, **NO_BUILDS)
    for length in (1, 7, POSITIONS) if device == "interpreter" else range(1, POSITIONS + 1):
        assert_agrees(engine, model, text(1 + length % 3, length))
    [variant] = variants(engine)
    assert [type(step) for step in variant.steps] == [Plan]


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_an_int8_encoder_calibrated_on_some_lengths_serves_others(device):
    model, data = encoder(), [text(8, length) for length in (12, 30, 21)]
    engine = tg.compile(model, calibration=data, precision="int8", device=device, check=False, **NO_BUILDS)
    assert engine.summary().mac_fraction["int8"] > 0.7
    for length in (3, 41):
        assert error(engine, model, text(2, length)) < 0.06


def test_a_float_model_on_the_cpu_takes_any_length_at_once():
    model = tokenwise(CHANGES["one special length"][0])
    engine = tg.compile(model, vectors(1, 9), device="cpu", **NO_BUILDS)
    for length in (13, 2000):
        assert_agrees(engine, model, vectors(2, length))


def test_with_no_shapes_the_first_call_builds_for_other_lengths_too():
    model = tokenwise(CHANGES["one special length"][0], batch=2)
    engine = tg.compile(model, precision="fp32", device="interpreter", fallback=False)
    for length in (2, 11, 1, 33, 13, 21):
        assert_agrees(engine, model, vectors(2, length))
    assert [variant.ranges.get("length") for variant in variants(engine)] == [(1, 12), (14, UNBOUNDED), None]


@pytest.mark.parametrize("op", ["LayerNormalization", "PRelu"])
def test_weights_for_one_length_are_not_stretched_to_another(op):
    model = tokenwise(lambda b, x: b.op(op, x, b.weight(9, 8), **({} if op == "PRelu" else {"axis": 1})))
    engine = tg.compile(model, vectors(1, 9), precision="fp32", device="interpreter", fallback=False)
    with pytest.raises(tg.TensorgraftError, match=r"do not (broadcast|match)"):
        engine(vectors(1, 12)["x"])


def test_a_length_that_is_declared_fixed_is_compiled_in():
    engine = tg.compile(tokenwise(CHANGES["mean"][0]), shapes=(1, 9, 8), device="interpreter")
    assert engine.summary().shapes == {"x": ("batch", 9, 8)}


def test_equal_bounds_fix_the_batch_and_a_call_of_another_waits_for_its_build():
    model = tokenwise(CHANGES["mean"][0])
    engine = tg.compile(model, shapes=((2, 4, 8), (2, 9, 8), (2, 30, 8)), device="interpreter")
    assert engine.summary().shapes == {"x": (2, "length", 8)}
    assert engine.summary().sizes == {"length": FreeSize(4, 9, 30)}
    assert_agrees(engine, model, vectors(3, 5))
    assert len(variants(engine)) == 2


def test_prepare_builds_for_the_target_that_was_asked_for():
    engine = tg.compile(tokenwise(CHANGES["mean"][0]), device="cpu", target="interpreter")
    engine.prepare({"x": (1, 9, 8)})
    assert engine.summary().device == "interpreter"


def test_inputs_of_unequal_lengths_are_not_taken_for_equal():
    b = sequences.Tokens()
    x, y = (b.input(name, ("batch", None, 8)) for name in "xy")
    model = b.model(b.op("Add", b.op("Relu", b.dense(x)), b.op("ReduceMax", b.dense(y), [1])))
    engine = tg.compile(
        model, (vectors(1, 9)["x"],) * 2, precision="fp32", device="interpreter", fallback=False
    )
    assert_agrees(engine, model, {"x": vectors(2, 5)["x"], "y": vectors(2, 6)["x"]})


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_too_large_for_one_launch_runs_in_slices_of_its_length(device, monkeypatch):
    model = tokenwise(CHANGES["positions by slice"][0])
    engine = tg.compile(model, vectors(1, 9), precision="fp32", device=device)
    monkeypatch.setattr(executor, "MOST_ELEMENTS", 2 * 3 * 8)
    assert_agrees(engine, model, vectors(5, 3))
    with pytest.raises(tg.InputError, match="32-bit indices"):
        engine.run(vectors(1, 7))


def test_memory_follows_the_length_and_kernels_keep_their_channels():
    engine = tg.compile(encoder(), text(1, 16), precision="fp16", device="interpreter", check=False)
    [plan] = variants(engine)[0].steps
    points = (tuple({"batch": 1, "length": n}[name] for name in plan.symbols) for n in (7, POSITIONS))
    short, long = (resolve(plan.schedules[0].arena_bytes, plan.sizes(point)) for point in points)
    assert long > 8 * short
    products = [k.code.decode() for k in plan.kernels.values() if b"gemm.convolution" in k.code]
    assert products
    assert not any('"pitch": {"type"' in text or '"channels": {"type"' in text for text in products)


@pytest.mark.gpu
def test_new_lengths_need_no_compiler_and_take_no_more_memory_the_second_time(tmp_path):
    model = tokenwise(CHANGES["similarities"][0])
    tg.compile(model, vectors(1, 9), device="cuda").save(tmp_path / "model.tge")
    script = f"""
import sys, numpy as np, tensorgraft as tg
from tensorgraft.runtime.cuda.driver import cu
allocated, allocate = [], cu.cuMemAlloc
cu.cuMemAlloc = lambda size: allocated.append(size) or allocate(size)
engine, totals = tg.load({str(tmp_path / "model.tge")!r}), []
for _ in range(3):
    for batch in (2, 1):
        for length in range(512, 0, -1):
            engine(np.ones((batch, length, 8), np.float32))
    totals.append(sum(allocated))
assert totals[0] and totals[2] - totals[1] < 1 << 23, totals
assert not {{"triton", "onnx", "onnxruntime"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
