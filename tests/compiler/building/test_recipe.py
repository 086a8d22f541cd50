from dataclasses import replace

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.quantize.precision import Precisions
from tensorgraft.runtime.variant import Spec
from tensorgraft.shapes.dim import BATCH
from tests import models, networks
from tests.backends.cpu.running import needs_kernels

SHAPES = {"x": (1, 16, 6, 6)}


def compiled(device="cpu", **options):
    model = networks.hostile()
    return tg.compile(
        model, calibration=networks.data(model), precision="int8", device=device, **options
    ).recipe


@pytest.fixture(scope="module")
def recipe():
    return compiled()


def test_a_stored_recipe_builds_the_same_engine(recipe):
    assert Recipe.from_files(recipe.to_files()).build("cpu", None, SHAPES) == recipe.build(
        "cpu", None, SHAPES
    )


def test_a_build_with_other_scales_is_in_float_rather_than_unchecked(without_kernels):
    recipe = compiled()
    _, summary = recipe.build("interpreter", None, SHAPES)
    assert (recipe.check.status, summary.mac_fraction) == ("passed", {"fp32": 1})
    assert "other scales" in summary.check.detail


@pytest.mark.parametrize(("check", "status"), [(True, "passed"), (False, "unchecked")])
def test_it_is_in_int8_if_the_calibration_has_a_verdict_or_the_check_was_off(check, status):
    model = networks.hostile()
    scales = tg.calibrate(model, networks.data(model))
    recipe = tg.compile(model, calibration=scales, precision="int8", device="cpu", check=check).recipe
    _, summary = Recipe.from_files(recipe.to_files()).build("interpreter", None, SHAPES)
    assert (summary.check.status, "layer3" in summary.check.raised) == (status, check)
    assert summary.mac_fraction["int8"] > 0.5


def precisions(summary):
    return {node: layer.precision for layer in summary.layers for node in layer.nodes if "layer" in node}


@needs_kernels
def test_the_cpus_verdict_holds_on_a_gpu_with_the_same_types(recipe):
    stored = Recipe.from_files(recipe.to_files())
    ours, theirs = (stored.build(target, None, SHAPES)[1] for target in ("cpu", "interpreter"))
    assert theirs.check == recipe.check and recipe.check.status == "passed"
    assert precisions(theirs) == precisions(ours) and set(precisions(ours).values()) == {"int8", "fp32"}
    assert "fp16" not in {layer.precision for layer in theirs.layers}


@needs_kernels
def test_a_gpus_verdict_holds_on_the_cpu_with_fp32_for_its_fp16():
    recipe = Recipe.from_files(compiled("interpreter", layer_precisions={"layer0": "fp16"}).to_files())
    ours, theirs = (recipe.build(target, None, SHAPES)[1] for target in ("interpreter", "cpu"))
    assert theirs.check == recipe.check and recipe.check.status == "passed"
    assert set(precisions(ours).values()) >= {"int8", "fp16"}
    assert precisions(theirs) == {n: p.replace("fp16", "fp32") for n, p in precisions(ours).items()}


def test_a_gpu_does_not_go_by_a_race_on_the_cpu(recipe):
    beaten = replace(recipe, host_only=True, precisions=Precisions(None))
    assert [bool(beaten.build(target, None, SHAPES)[1].segments) for target in ("cpu", "interpreter")] == [
        False,
        True,
    ]


def test_when_the_host_alone_was_faster_every_node_says_so(recipe):
    variant, summary = replace(recipe, host_only=True, target="sm_90").build("sm_90", None, SHAPES)
    assert len(variant.steps) == 1
    assert not summary.segments
    assert {fallback.reason for fallback in summary.fallbacks} == {"the host alone is faster"}


def test_the_hosts_products_count_among_the_macs():
    b = models.Builder()
    x = b.conv(b.input("x", ("batch", 4, 8, 8)), 4, 8, 3)
    x = b.op("ConvTranspose", x, b.weight(8, 2, 2, 2), strides=[2, 2])
    x = b.op("MatMul", x, x)
    model = b.model(b.gemm(b.op("Flatten", x), 512, 5, name="head"))
    options = {"min_segment_size": 1, "exclude_ops": ["ConvTranspose", "MatMul", "Gemm"], "check": False}
    summary = tg.compile(model, precision="fp16", device="interpreter", **options).summary()
    compiled, host = 64 * 8 * 4 * 9, 64 * 8 * 2 * 4 + 2 * 16**3 + 512 * 5
    assert summary.mac_fraction == pytest.approx(
        {"fp16": compiled / (compiled + host), "fp32": host / (compiled + host)}
    )


@pytest.mark.parametrize(
    ("declared", "given", "named"),
    [
        ([("n", "h"), ("n", 2)], [(4, 7), (4, 2)], [(BATCH, "h"), (BATCH, 2)]),
        ([("n", 2), ("m", 2)], [(4, 2), (5, 2)], [(BATCH, 2), ("m", 2)]),
        ([("n", "n"), (3,)], [(4, 4), (3,)], [("n", "n_2"), (3,)]),
        ([(), None], [(), (2, 2)], [(), ("b_0", "b_1")]),
        ([(1, "a b"), (1, "a b")], [(1, 2), (1, 2)], [(1, "a_b"), (1, "a_b")]),
        ([(1, "max"), (1, "max")], [(1, 2), (1, 3)], [(1, "max_2"), (1, "max_3")]),
    ],
)
def test_each_free_size_gets_a_symbol(declared, given, named):
    specs = [Spec(name, shape, np.dtype("f4").name) for name, shape in zip("ab", declared, strict=True)]
    served = SymbolicInputs.of(specs, dict(zip("ab", given, strict=True))).served()
    assert [spec.shape for spec in served.inputs] == named
