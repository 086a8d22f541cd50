"""`tg.custom_op`."""

import zipfile

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.custom import registry
from tensorgraft.runtime.cpu import isa
from tests import models
from tests.custom.running import DEVICES, ON_THE_CPU, assert_same, compiled

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

OFFSET = tl.constexpr(1.0)


@triton.jit
def shifted(x):
    return x + OFFSET


@triton.jit
def gate_kernel(x, bias, out, signs, size, channels, alpha, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + at, at < size) + tl.load(bias + at % channels)
    tl.store(out + at, shifted(value) * alpha, at < size)
    tl.store(signs + at, (value > 0).to(tl.int32), at < size)


GATE = {
    "shapes": lambda x, bias, alpha: [x, tg.TensorType(x.shape, np.int32)],
    "reference": lambda x, bias, alpha: ((x + bias + 1) * alpha, x + bias > 0),
    "kernel": gate_kernel,
    "launch": lambda x, bias, alpha: (
        triton.cdiv(x.size, 64),
        {"size": x.size, "channels": x.shape[-1], "alpha": alpha, "block": 64, "num_warps": 2},
    ),
}


@pytest.fixture(autouse=True)
def forgotten_afterwards(monkeypatch):
    monkeypatch.setattr(registry, "_OPERATORS", dict(registry._OPERATORS))


def network(custom=True, signs=True):
    """Two convolutions, and between them the operator or its standard form. Its rows are not aligned."""
    b = models.Builder()
    x, bias = b.op("Relu", b.conv(b.input("x", ("batch", 4, 3, 5)), 4, 6)), b.weight(5)
    if custom:
        y, positive = b.op("Gate", x, bias, domain="example", alpha=0.5, outputs=["y", "signs"])
    else:
        y = b.op("Mul", b.op("Add", x := b.op("Add", x, bias), 1.0), 0.5)
        positive = b.op("Cast", b.op("Greater", x, 0.0), to=6, outputs=["signs"])
    return b.model(b.op("Relu", b.conv(y, 6, 3), outputs=["out"]), *[positive] * signs)


def samples(count):
    return {"x": np.random.default_rng(count).normal(size=(count, 4, 3, 5)).astype(np.float32)}


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_one_build_runs_the_operator_at_any_batch(device):
    tg.custom_op("example::Gate", **GATE)
    engine = compiled(network(), device, fallback=False, build_at_runtime=False)
    for count in (1, 3):
        assert_same(engine.run(samples(count)), models.run(network(custom=False), samples(count)), 1e-5)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
@pytest.mark.parametrize("kernel", [True, False])
def test_it_takes_part_in_calibration_and_the_check(device, kernel):
    tg.custom_op("example::Gate", **(GATE if kernel else GATE | {"kernel": None, "launch": None}))
    options = {"precision": "int8", "calibration": samples(32), "min_segment_size": 1}
    engine = tg.compile(network(signs=False), device=device, **options)
    summary = engine.summary()
    assert (summary.check.status, summary.mac_fraction) == ("passed", {"int8": 1.0})
    reasons = ["this custom operator has no kernel"] * (not kernel)
    assert [f.reason for f in summary.fallbacks] == (
        [ON_THE_CPU] if device == "cpu" and isa.chosen() else reasons
    )
    assert_same(engine.run(samples(2)), models.run(network(custom=False, signs=False), samples(2)), 0.1)


@pytest.mark.gpu
def test_a_saved_engine_runs_without_the_operator(tmp_path):
    tg.custom_op("example::Gate", **GATE)
    compiled(network(), "cuda").save(tmp_path / "model.tge")
    del registry._OPERATORS["example", "Gate"]
    found = tg.load(tmp_path / "model.tge").run(samples(2))
    assert_same(found, models.run(network(custom=False), samples(2)), 1e-5)


def test_a_file_holds_the_compiled_kernel_and_none_of_the_python(tmp_path):
    b = models.Builder()
    outputs = b.op("Gate", b.input("x", (2, 5)), b.weight(5), domain="example", alpha=0.5, outputs=2)
    tg.custom_op("example::Gate", **GATE)
    compiled(b.model(*outputs), "cpu", target="sm_90").save(tmp_path / "model.tge")
    with zipfile.ZipFile(tmp_path / "model.tge") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert [data[:4] for name, data in members.items() if name.startswith("kernels/")] == [b"\x7fELF"]
    assert not any(b"program_id" in data for data in members.values())

    del registry._OPERATORS["example", "Gate"]
    with pytest.raises(tg.TensorgraftError, match="custom_op"):
        tg.load(tmp_path / "model.tge", device="cpu")(np.zeros((2, 5), np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": lambda x, bias, alpha: x.shape}, "return a TensorType"),
        ({"shapes": lambda x, bias, alpha: x}, "has 2 outputs"),
        ({"shapes": lambda x: x}, "`shapes` of example::Gate failed"),
        ({"reference": lambda x, bias, alpha: (x, bias)}, "Make the two agree"),
        ({"launch": lambda x, bias, alpha: ((1,), {})}, "the number of blocks"),
        ({"launch": lambda x, bias, alpha: (1, {"size": 1})}, "channels"),
    ],
)
def test_a_faulty_definition_is_named(change, message):
    tg.custom_op("example::Gate", **GATE | change)
    with pytest.raises(tg.TensorgraftError, match=message):
        tg.compile(network(), device="interpreter", precision="fp16", check=samples(4))


def test_an_operator_that_was_not_added_is_named():
    with pytest.raises(tg.ModelError, match=r"example::Gate.*custom_op"):
        tg.compile(network(), device="cpu")


@pytest.mark.parametrize("name", ["Gate", "ai.onnx::Relu", "aten::relu"])
def test_a_standard_operator_cannot_be_replaced(name):
    with pytest.raises(tg.InputError, match="domain of your own"):
        tg.custom_op(name, **GATE)
