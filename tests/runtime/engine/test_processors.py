"""A CPU engine's file on another processor than the one that it was built on."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorgraft as tg
from tensorgraft.runtime.cpu import isa, jit
from tensorgraft.runtime.engine.contents import plans
from tensorgraft.runtime.engine.engine import Engine
from tests import models, networks
from tests.backends.cpu.running import needs_kernels

pytestmark = needs_kernels
MODEL = networks.chain(depth=3)
DATA = networks.data(MODEL)


def save_as_foreign(engine, path, **options):
    """With the name of an instruction set that this machine lacks, and code that no machine can load."""
    name = next(each.name for each in isa.ALL if each not in isa.supported())
    (built,) = engine.builds
    (plan,) = built.variant.steps
    kernels = {key: replace(kernel, code=b"foreign") for key, kernel in plan.kernels.items()}
    foreign = replace(plan, target=name, kernels=kernels, weights=plan.weights + bytes(64))
    built = built._replace(variant=replace(built.variant, steps=(foreign,)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isa, "is_chosen", lambda _: True)
        Engine(engine.recipe, engine.device, engine.inputs, engine.outputs, [built]).save(path, **options)


def targets(engine):
    return {plan.target for plan in plans(engine.builds)}


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_it_generates_its_code_again_and_answers_alike(precision, tmp_path):
    engine = tg.compile(MODEL, calibration=DATA, precision=precision, device="cpu")
    save_as_foreign(engine, path := tmp_path / "model.tge")
    loaded = tg.load(path, "cpu", build_at_runtime=False, fallback=False)
    assert_array_equal(loaded(DATA), engine(DATA))
    assert targets(loaded) == {isa.chosen().name} and loaded.summary().check == engine.summary().check


@pytest.mark.parametrize("other", [each.name for each in isa.supported()[1:]])
def test_int8_answers_do_not_depend_on_the_instruction_set(other, tmp_path, monkeypatch):
    engine = tg.compile(MODEL, calibration=DATA, precision="int8", device="cpu")
    engine.save(path := tmp_path / "model.tge")
    expected = engine(DATA)
    monkeypatch.setenv(isa.VARIABLE, other)
    assert_array_equal((loaded := tg.load(path, "cpu"))(DATA), expected)
    assert targets(loaded) == {other}


def test_where_no_code_is_generated_a_checked_int8_engine_runs_in_float(tmp_path, monkeypatch):
    tg.compile(MODEL, calibration=DATA, precision="int8", device="cpu").save(path := tmp_path / "model.tge")
    monkeypatch.setenv(isa.VARIABLE, isa.NONE)
    loaded = tg.load(path, "cpu")
    assert networks.error(loaded, MODEL, DATA) < 1e-5 and not targets(loaded)
    assert loaded.summary().precision == "fp32" and "other scales" in loaded.summary().check.detail


def test_an_engine_on_onnx_runtimes_operators_keeps_to_them(tmp_path, monkeypatch):
    monkeypatch.setenv(isa.VARIABLE, isa.NONE)
    engine = tg.compile(MODEL, calibration=DATA, precision="int8", device="cpu")
    engine.save(path := tmp_path / "model.tge")
    monkeypatch.delenv(isa.VARIABLE)
    loaded = tg.load(path, "cpu")
    rebuilt = Engine(loaded.recipe, loaded.device, loaded.inputs, loaded.outputs)
    for each in (loaded, rebuilt):
        assert_array_equal(each(DATA), engine(DATA))
        assert not targets(each) and each.summary().check.status == "passed"


def test_a_lean_file_that_is_saved_again_on_another_processor_can_still_be_rebuilt(tmp_path):
    b = models.Builder()
    rows = b.op("Gather", b.weight(512, 64), b.input("ids", ("batch", 4), np.int64))
    model, ids = (
        b.model(b.op("Relu", b.op("MatMul", rows, b.weight(64, 32)))),
        b.random.integers(0, 512, (64, 4)),
    )
    engine = tg.compile(model, calibration=ids, precision="int8", device="cpu")
    save_as_foreign(engine, path := tmp_path / "model.tge", lean=True)
    tg.load(path, "cpu").save(path)
    loaded = tg.load(path, "cpu")
    rebuilt = Engine(loaded.recipe, loaded.device, loaded.inputs, loaded.outputs)
    assert np.linalg.norm(rebuilt(ids) - engine(ids)) < 0.03 * np.linalg.norm(engine(ids))


def test_code_is_freed_safely_from_a_reference_cycle():
    for _ in range(20):
        library = jit.Library({}, isa.chosen())
        library.cycle, engine = library, weakref.ref(library._linker)
        del library
        gc.collect(1)
    gc.collect()
    assert engine() is None
