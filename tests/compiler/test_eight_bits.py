"""Encoders in int8 and fp8, from the model to its answers."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tensorgraft.compiler import choice
from tensorgraft.compiler.build_cache import BuildCache
from tensorgraft.compiler.prepared_model import prepare
from tensorgraft.compiler.request import Request
from tensorgraft.ir import reference
from tensorgraft.ir.layer import Attention, Conv, Normalise
from tensorgraft.ir.tensor import FLOAT8, FLOAT16, INT8
from tests import encoders, models, networks

DATA, NEW = encoders.padded(96), encoders.padded(4, seed=1)
LOOSE = {"metric": "relative", "tolerance": 0.2}


def decided(model, precision, target="sm_90", data=DATA, **options):
    prepared = prepare(model, Request(calibration=data, precision=precision, **options), target)
    builds = BuildCache(target, prepared.shapes)
    return builds, prepared.decide(builds)


def only_program(builds, recipe):
    ((_, program),) = builds.segments(recipe, builds.outline(recipe))
    return program


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def float_error(model, actual):
    (expected,) = models.run(model, NEW).values()
    return error(*(tokens[NEW["mask"] == 1] for tokens in (actual, expected)))


@pytest.mark.parametrize(("precision", "dtype", "most"), [("int8", INT8, 0.04), ("fp8", FLOAT8, 0.12)])
def test_products_read_8_bits_and_the_residual_stream_keeps_16(precision, dtype, most):
    model = encoders.text(layers=2)
    builds, recipe = decided(model, precision, check=False)
    program = only_program(builds, recipe)
    for layer in program.layers:
        read = [program.tensors[name].dtype for name in layer.reads]
        if isinstance(layer, Conv):
            assert (layer.weight.dtype, *read) in [(dtype, dtype), (dtype, dtype, FLOAT16)]
        if isinstance(layer, Attention):
            assert (*read[:3], program.tensors[layer.output].dtype) == (*[FLOAT16] * 3, dtype)
        if isinstance(layer, Normalise):
            assert dtype not in read
    (exact,) = reference.run(program, [NEW[name] for name in program.inputs])
    (simulated,) = builds.simulate(recipe, [NEW])[0].values()
    assert float_error(model, exact) < most
    assert error(simulated, exact) < most / 3


@pytest.mark.parametrize(
    "style", [{}, {"norm": "rms", "gelu": "tanh"}, {"norm": "pieces", "opset": 13}], ids=str
)
def test_the_cpu_runs_an_encoder_in_int8(style):
    model = encoders.text(**style)
    engine = tg.compile(model, calibration=DATA, precision="int8", device="cpu", metric="relative")
    summary = engine.summary()
    assert (summary.check.status, summary.check.raised) == ("passed", ())
    assert summary.mac_fraction["int8"] > 0.9
    assert float_error(model, *engine.run(NEW).values()) < 0.04


def sparse_features():
    """Tokens whose hidden features are mostly small and now and then large, which suits fp8 alone."""
    b = models.Builder()
    x = b.op("MatMul", b.input("x", ("batch", 32, 16)), b.weight(16, 64, scale=0.25), name="first")
    x = b.op("Mul", b.op("Sigmoid", b.op("Mul", b.op("Sub", x, 3.8), 40.0)), 40.0)
    small = b.op("Add", x, b.op("Mul", b.op("Sin", b.nodes[0].output[0]), 0.2))
    return b.model(b.op("MatMul", small, b.weight(64, 16), name="second"))


@pytest.mark.parametrize(
    ("precision", "target", "second"),
    [("auto", "sm_90", "fp8"), ("auto", "sm_80", "int8"), ("int8", "sm_90", "int8")],
)
def test_auto_gives_fp8_to_the_products_that_it_suits(precision, target, second):
    model = sparse_features()
    builds, recipe = decided(model, precision, target, networks.data(model, 256), tolerance=1)
    found = {layer.name: layer.precision for layer in builds.summary(recipe).layers}
    assert (found["first"], found["second"]) == ("int8", second)


@pytest.mark.parametrize(
    ("estimates", "raced", "chosen"),
    [
        ({"int8": 200, "fp16": 260, None: 400}, [], "int8"),
        ({"int8": 300, "fp16": 260, None: 400}, [], "fp16"),
        ({"int8": 200, "fp16": 204, None: 400}, [["int8", "fp16"]], "fp16"),
        ({"int8": 20, "fp16": 26, None: 40}, [["int8", "fp16", None]], None),
    ],
)
def test_auto_builds_only_the_precisions_that_could_win(estimates, raced, chosen, monkeypatch):
    seen = []

    def timings(accuracy_check, candidates):
        seen.append([recipe.precisions.default for recipe in candidates])
        return [1] * len(candidates)

    monkeypatch.setattr(choice, "_timings", timings)
    monkeypatch.setattr(choice.AccuracyCheck, "approve", lambda _, recipe: recipe)
    monkeypatch.setattr(BuildCache, "estimate", lambda _, recipe: estimates[recipe.precisions.default])
    prepared = prepare(encoders.text(), Request(calibration=DATA), "sm_90")
    recipe = prepared.decide(BuildCache("sm_90", prepared.shapes, object(), tune=False))
    assert (seen, recipe.precisions.default) == (raced, chosen)
    assert recipe.notes[-1].startswith("Timed" if raced else "Estimated")


def test_a_model_that_is_partly_on_the_host_has_no_estimate():
    def estimate(**options):
        prepared = prepare(
            encoders.text(), Request(precision="fp16", example_inputs=DATA, **options), "sm_90"
        )
        return BuildCache("sm_90", prepared.shapes).estimate(prepared.recipe)

    assert 10 < estimate() < 1000
    assert estimate(exclude_ops=["Softmax"]) is None


def test_fp8_races_only_once_int8_needs_repair(monkeypatch):
    raced = []

    def timings(accuracy_check, candidates):
        raced.append([recipe.precisions.default for recipe in candidates])
        return [
            {"int8": 1.5 if c.check.raised else 1, "fp8": 1}.get(c.precisions.default, 2) for c in candidates
        ]

    def approve(accuracy_check, recipe):
        return replace(
            recipe, check=replace(recipe.check, raised=("a",) * (recipe.precisions.default == "int8"))
        )

    monkeypatch.setattr(choice, "_timings", timings)
    monkeypatch.setattr(choice.AccuracyCheck, "approve", approve)
    prepared = prepare(encoders.text(), Request(calibration=DATA), "sm_90")
    assert (
        prepared.decide(BuildCache("sm_90", prepared.shapes, object(), tune=False)).precisions.default
        == "fp8"
    )
    assert raced == [["int8", "fp16", None], ["int8", "fp8", "fp16", None]]


@pytest.mark.parametrize("place", [{"device": "cpu"}, {"target": "sm_86"}], ids=str)
def test_fp8_is_refused_where_there_is_none(place):
    pytest.importorskip("triton")
    with pytest.raises(tg.DeviceError, match="fp8 needs a GPU of sm_89 or newer"):
        tg.compile(encoders.text(), calibration=DATA, precision="fp8", **place)


def test_fp8_needs_calibration():
    with pytest.raises(tg.CalibrationError, match="fp8 needs calibration data"):
        prepare(encoders.text(), Request(precision="fp8"), "sm_90")


def test_a_saved_fp8_engine_runs_again_and_is_rebuilt_in_float_for_the_cpu(tmp_path):
    pytest.importorskip("triton")
    model = encoders.text()
    engine = tg.compile(model, calibration=DATA, precision="fp8", device="interpreter", **LOOSE)
    engine.save(tmp_path / "model.tge")
    assert engine.summary().mac_fraction["fp8"] > 0.9
    assert (
        0.01
        < float_error(model, *tg.load(tmp_path / "model.tge", device="interpreter").run(NEW).values())
        < 0.1
    )
    assert float_error(model, *tg.load(tmp_path / "model.tge", device="cpu").run(NEW).values()) < 1e-5


@pytest.mark.parametrize("style", [{"norm": "pieces", "opset": 13}, {"opset": 21}], ids=str)
def test_fp8_is_exported_as_standard_onnx(tmp_path, style):
    model, path = encoders.text(**style), tmp_path / "fp8.onnx"
    tg.export(model, path, calibration=DATA, precision="fp8", **LOOSE)
    exported = onnx.load(path)
    onnx.checker.check_model(exported, full_check=True)
    weights = [t for t in exported.graph.initializer if len(t.dims) == 2 and t.dims[0] != encoders.WORDS]
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT8E4M3FN}
    assert 0.01 < float_error(model, *models.run(exported, NEW).values()) < 0.1


def test_a_convolutional_network_runs_in_fp8():
    model = models.resnet(width=16)
    builds, recipe = decided(model, "fp8", data=networks.data(model), check=False)
    program, batch = only_program(builds, recipe), models.feeds(model, 2, seed=5)
    (exact,), (simulated,) = reference.run(program, [batch["x"]]), builds.simulate(recipe, [batch])
    assert builds.summary(recipe).mac_fraction["fp8"] > 0.9
    assert error(exact, models.run(model, batch)["logits"]) < 0.05
    assert error(simulated["logits"], exact) < 0.02
