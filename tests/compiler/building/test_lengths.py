"""One build for every length, against ONNX Runtime at each."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorgraft as tg
from tensorgraft.runtime.plan import Plan
from tests import models
from tests.compiler.building import sequences
from tests.compiler.building.sequences import IRREGULAR, POSITIONS, UNIFORM, encoder, text, tokenwise, vectors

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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", UNIFORM)
def test_one_build_is_right_from_the_shortest_length_on(name, device):
    change, shortest, longest = UNIFORM[name]
    model = tokenwise(change)
    engine = tg.compile(model, vectors(1, 9), precision="fp32", device=device, **NO_BUILDS)
    assert [variant.lengths for variant in variants(engine)] == [(shortest, longest)], engine.summary()
    few = [shortest, min(longest, 35)]
    for length in few if device == "interpreter" else range(shortest, longest + 1, 1 + longest // 100 * 2):
        assert_agrees(engine, model, vectors(2, length))
    with pytest.raises(tg.TensorgraftError, match="not built for"):
        engine(vectors(1, longest + 1)["x"])


@pytest.mark.parametrize("name", IRREGULAR)
def test_a_model_that_treats_some_length_apart_gets_a_build_for_each(name):
    model = tokenwise(IRREGULAR[name])
    engine = tg.compile(model, vectors(1, 9), precision="fp32", device="interpreter", fallback=False)
    assert "a build of its own" in str(engine.summary())
    assert_agrees(engine, model, vectors(2, 13))


@pytest.mark.parametrize("name", UNIFORM)
def test_one_int8_build_serves_the_cpu(name):
    change, shortest, _ = UNIFORM[name]
    model, data = tokenwise(change), [vectors(16, length) for length in (9, 19, 30)]
    engine = tg.compile(model, calibration=data, precision="int8", device="cpu", check=False, **NO_BUILDS)
    assert "int8" in engine.summary().mac_fraction
    for length in (shortest, 17):
        assert error(engine, model, vectors(3, length)) < 0.05


@pytest.mark.parametrize("device", DEVICES)
def test_an_encoder_serves_its_declared_lengths_from_a_file(device, tmp_path):
    model, shapes = encoder(), dict.fromkeys(("ids", "mask"), ((1, 1), (2, 16), (4, POSITIONS)))
    tg.compile(model, shapes=shapes, precision="fp32", device=device).save(tmp_path / "model.tge")
    engine = tg.load(tmp_path / "model.tge", device=device, **NO_BUILDS)
    for length in (1, 7, POSITIONS) if device == "interpreter" else range(1, POSITIONS + 1):
        assert_agrees(engine, model, text(1 + length % 3, length))
    [variant] = variants(engine)
    assert [type(step) for step in variant.steps] == [Plan]
    assert engine.recipe.parsed.stock is None


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_an_int8_encoder_calibrated_on_some_lengths_serves_others(device):
    model, data = encoder(), [text(8, length) for length in (12, 30, 21)]
    engine = tg.compile(model, calibration=data, precision="int8", device=device, check=False, **NO_BUILDS)
    assert engine.summary().mac_fraction["int8"] > 0.7
    for length in (3, 41):
        assert error(engine, model, text(2, length)) < 0.06


def test_a_float_model_on_the_cpu_takes_any_length_at_once():
    model = tokenwise(IRREGULAR["one special length"])
    engine = tg.compile(model, vectors(1, 9), device="cpu", **NO_BUILDS)
    for length in (13, 2000):
        assert_agrees(engine, model, vectors(2, length))


def test_with_no_shapes_the_first_call_builds_for_other_lengths_too():
    model = tokenwise(UNIFORM["first twenty"][0], batch=2)
    engine = tg.compile(model, precision="fp32", device="interpreter", fallback=False)
    for length in (2, 11, 1, 33, 21):
        assert_agrees(engine, model, vectors(2, length))
    assert [variant.lengths for variant in variants(engine)] == [(1, 19), (20, 512)]


@pytest.mark.parametrize("op", ["LayerNormalization", "PRelu"])
def test_weights_for_one_length_are_not_stretched_to_another(op):
    model = tokenwise(lambda b, x: b.op(op, x, b.weight(9, 8), **({} if op == "PRelu" else {"axis": 1})))
    engine = tg.compile(model, vectors(1, 9), precision="fp32", device="interpreter", fallback=False)
    with pytest.raises(tg.TensorgraftError, match="do not broadcast"):
        engine(vectors(1, 12)["x"])


def test_a_length_that_is_declared_fixed_is_compiled_in():
    engine = tg.compile(tokenwise(UNIFORM["mean"][0]), shapes=(1, 9, 8), device="interpreter")
    assert [variant.lengths for variant in variants(engine)] == [None]


def test_inputs_of_unequal_lengths_are_not_taken_for_equal():
    b = sequences.Tokens()
    x, y = (b.input(name, ("batch", None, 8)) for name in "xy")
    model = b.model(b.op("Add", b.op("Relu", b.dense(x)), b.op("ReduceMax", b.dense(y), [1])))
    engine = tg.compile(
        model, (vectors(1, 9)["x"],) * 2, precision="fp32", device="interpreter", fallback=False
    )
    assert_agrees(engine, model, {"x": vectors(2, 5)["x"], "y": vectors(2, 6)["x"]})


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_too_large_for_one_launch_runs_in_slices_of_its_length(device):
    model = tokenwise(UNIFORM["positions by slice"][0])
    built = tg.compile(model, vectors(1, 9), precision="fp32", device=device)
    [(target, variant, summary)] = built._open().variants.built
    variant = replace(variant, steps=(replace(variant.steps[0], max_batch=2),))
    engine = tg.Engine(built.recipe, built.device, built.inputs, built.outputs, [(target, variant, summary)])
    assert_agrees(engine, model, vectors(5, 3))


def test_memory_follows_the_length_and_kernels_keep_their_channels():
    engine = tg.compile(encoder(), text(1, 16), precision="fp16", device="interpreter", check=False)
    [plan] = variants(engine)[0].steps
    short, long = (plan.schedules[0].arena(1, plan.sizes(length)) for length in (7, POSITIONS))
    assert long > 8 * short
    products = [k.code.decode() for k in plan.kernels.values() if b"gemm.convolution" in k.code]
    assert products
    assert not any('"pitch": {"type"' in text or '"channels": {"type"' in text for text in products)


@pytest.mark.gpu
def test_new_lengths_need_no_compiler_and_take_no_more_memory_the_second_time(tmp_path):
    model = tokenwise(UNIFORM["similarities"][0])
    tg.compile(model, vectors(1, 9), device="cuda").save(tmp_path / "model.tge")
    script = f"""
import sys, numpy as np, tensorgraft as tg
from tensorgraft.runtime.cuda.driver import check, cu
engine, free = tg.load({str(tmp_path / "model.tge")!r}), []
for _ in range(3):
    for batch in (2, 1):
        for length in range(512, 0, -1):
            engine(np.ones((batch, length, 8), np.float32))
    with engine.device.gpu.current():
        free.append(check(cu.cuMemGetInfo())[0])
assert free[1] - free[2] < 1 << 23, free
assert not {{"triton", "onnx", "onnxruntime"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
