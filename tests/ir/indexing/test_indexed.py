"""The general kernel against unoptimised ONNX Runtime: in NumPy, in Triton, and written back as ONNX."""

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.backends.onnxruntime.graft import simulate
from tensorgraft.ir import reference
from tensorgraft.runtime import host
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir.checks import outlined

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
RANDOM = np.random.default_rng(0)
AWKWARD = np.array([[0, 1, -1, 7], [2**24 + 1, -(2**24) - 1, 2**40 + 1, 2**62], [-9, 5, 2**53 + 1, -3]])


def floats(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def large_integers(b, x):
    yield b.op("Div", x, [3, -2, 7, -5])
    yield b.op("Mod", x, [3, -2, 7, -5])
    yield b.op("Equal", x, 2**24)
    yield b.op("ArgMax", x, axis=1)
    yield b.op("CumSum", x, 1, reverse=1, exclusive=1)
    yield b.op("Concat", b.op("Neg", x), b.op("Pad", x, [0, 1, 0, 2], mode="reflect"), axis=1)
    yield b.op("Pow", b.op("Mod", x, 4), 31)


def narrow_types(b, x):
    signed = b.op("Cast", b.op("Mul", x, 40.0), to=3)
    unsigned = b.op("Cast", signed, to=2)
    yield b.op("Mul", signed, signed)
    yield b.op("BitShift", b.op("BitwiseNot", unsigned), np.uint8([1, 3, 7]), direction="RIGHT")
    yield b.op("Div", b.op("Cast", signed, to=13), np.uint64(3))
    yield b.op("Cast", b.op("Cast", unsigned, to=16), to=5)
    yield b.op("Cast", signed, to=10)
    yield b.op("QuantizeLinear", x, [0.01, 0.02, 0.03], np.uint8([0, 128, 200]), axis=1)


def doubles(b, x):
    yield b.op("Tanh", b.op("Add", b.op("Mul", x, np.float64(1 / 3)), np.float64(1e-12)))
    yield b.op("MatMul", x, floats(3, 2, dtype=np.float64))
    yield b.op("Softmax", x)


def scalars(b, x, s):
    yield b.op("Div", x, b.op("Sqrt", s))
    yield b.op("Add", b.op("ReduceMean", x, keepdims=0), s)
    yield b.op("Shape", x)


def gathers(b, x, i):
    yield b.op("Gather", x, i, axis=2)
    yield b.op("GatherElements", x, b.op("Unsqueeze", i, [1]), axis=2)
    yield b.op("GatherND", x, i, batch_dims=1)
    yield b.op("OneHot", i, 4, [0.5, 2.0])
    yield b.op("Trilu", b.op("Gather", x, 0, axis=0), b.op("Gather", b.op("Reshape", i, [-1]), 0))


def scatters(b, x, i):
    places, updates = b.op("Unsqueeze", i, [1]), b.op("Slice", x, [0, 1], [1, 3], [1, 2])
    yield b.op("ScatterElements", x, places, updates, axis=2)
    yield b.op("ScatterElements", x, places, updates, axis=2, reduction="add")
    rows = b.op("Neg", b.op("Gather", x, 1, axis=1))
    yield b.op("ScatterND", x, b.op("Mod", i, 2), rows, reduction="max")
    yield b.op("ScatterND", x, b.op("Mod", i, 3), rows)
    yield b.op("ScatterND", x, [[1, -1], [0, 2]], b.op("Slice", rows, [0], [2]))


def wide_scatters(b, x, i):
    """Many elements share each index, so the updates are sorted first. Several name one row."""
    updates = b.op("Tanh", b.op("Concat", x, x, axis=1))
    places = b.op("Expand", b.op("Unsqueeze", i, [2]), b.op("Shape", updates))
    yield b.op("ScatterElements", x, places, updates, axis=1, reduction="add")
    yield b.op("ScatterElements", x, places, updates, axis=1)
    yield b.op("ScatterND", x, b.op("Slice", i, [0], [1], [1]), b.op("Neg", x), reduction="min")


def sorted_integers(b, x):
    yield from b.op("TopK", x := b.op("Neg", x), [3], outputs=2)
    yield b.op("TopK", b.op("Mod", x, 2), b.op("Shape", x, end=1), axis=0, largest=0, outputs=2)[1]


def long_folds(b, x):
    yield b.op("CumSum", x, 1)
    yield b.op("ReduceLogSumExp", x, keepdims=0)


def einsums(b, x):
    yield b.op("Einsum", x, floats(3, 5, 4), equation="bhc,hkc->bhk")
    yield b.op("Einsum", x, equation="bhc->cb")
    yield b.op("Einsum", x, x, floats(3), equation="...ij,...kj,k")
    yield b.op("Einsum", b.op("Slice", x, [0], [3], [2]), equation="bii->bi")


PLACES = np.array([[2, -1], [0, 0], [1, 2]])
CASES = {
    large_integers: [AWKWARD],
    narrow_types: [np.clip(floats(3, 3), -3, 3)],
    doubles: [floats(3, 3, dtype=np.float64)],
    scalars: [floats(3, 5), np.array(2.5, np.float32)],
    gathers: [floats(3, 3, 4), PLACES],
    scatters: [floats(3, 3, 4), PLACES],
    wide_scatters: [floats(3, 2, 32), np.array([[1, -1, 0, 1], [0, 0, -2, 0], [1, 0, 1, 0]])],
    sorted_integers: [AWKWARD],
    long_folds: [floats(3, 200)],
    einsums: [floats(3, 3, 4)],
}


def built(case):
    b, arrays = models.Builder(), CASES[case]
    names = [b.input(f"x{n}", ("batch", *x.shape[1:])[: x.ndim], x.dtype) for n, x in enumerate(arrays)]
    return b.model(*case(b, *names)), dict(zip(names, arrays, strict=True))


def assert_same(found, model, feeds):
    for name, expected in models.run(model, feeds).items():
        if expected.dtype.kind == "f":
            tolerance = 200 * np.finfo(np.promote_types(expected.dtype, np.float32)).eps
            np.testing.assert_allclose(found[name], expected, tolerance, tolerance, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found[name], expected, name, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_and_the_onnx_form_give_the_model_s_answers(case):
    model, feeds = built(case)
    cut = outlined(model, feeds)
    assert cut.partition.fallbacks == ()
    ((_, program),) = cut.segments
    results = reference.run(program, [feeds[name] for name in program.inputs])
    assert_same(dict(zip(program.outputs, results, strict=True)), model, feeds)
    results = host.run(host.session(simulate(cut.model, cut.segments)), feeds)
    assert_same({x.name: y for x, y in zip(model.graph.output, results, strict=True)}, model, feeds)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_kernels_give_the_model_s_answers_at_any_batch_size(case, device):
    model, feeds = built(case)
    options = {"precision": "fp32", "device": device, "target": resolve(device).target, "check": False}
    with tg.compile(model, feeds, **options) as engine:
        assert not engine.summary().fallbacks
        assert "batch" in engine.summary().sizes
        for given in (
            feeds,
            {name: np.concatenate([x, x[:1]]) if x.ndim else x for name, x in feeds.items()},
        ):
            assert_same(engine.run(given), model, given)


@pytest.mark.parametrize("device", DEVICES)
def test_an_index_that_is_out_of_range_spoils_its_sample_and_no_other(device):
    b = models.Builder()
    x, pairs = b.input("x", ("batch", 2, 3)), b.input("i", ("batch", 2), np.int64)
    model = b.model(b.op("Cast", b.op("GatherND", x, pairs, batch_dims=1), to=6))
    feeds = {"x": np.arange(24, dtype=np.float32).reshape(4, 2, 3), "i": np.zeros((4, 2), np.int64)}
    with tg.compile(model, feeds, device=device, target=resolve(device).target, check=False) as engine:
        (found,) = engine.run(feeds | {"i": np.array([[-2, 2], [2, 0], [0, 2**32 + 1], [1, -3]])}).values()
    np.testing.assert_array_equal(found, [2, -(2**31), -(2**31), 21])


@pytest.mark.parametrize("computed", [False, True])
def test_on_the_cpu_it_is_an_error_even_where_layers_are_merged(computed):
    b = models.Builder()
    x, rows = b.input("x", (4, 3)), b.input("i", (3, 1), np.int64)
    found = b.op("GatherND", x, b.op("BitwiseXor", rows, np.int64(1)) if computed else rows)
    model = b.model(b.op("Trilu", found))
    feeds = {"x": np.arange(12, dtype=np.float32).reshape(4, 3), "i": np.array([[3], [0], [-2]])}
    with tg.compile(model, feeds, precision="fp32", device="cpu", min_segment_size=1) as engine:
        assert not engine.summary().fallbacks
        np.testing.assert_equal(engine.run(feeds), models.run(model, feeds))
        with pytest.raises(tg.InputError):
            engine.run(feeds | {"i": np.array([[3], [4], [0]])})


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_it_stands_between_layers_of_reduced_precision(device, precision):
    b = models.Builder()
    image = b.op("Relu", b.conv(b.input("x", ("batch", 8, 4, 4)), 8, 16, kernel=3))
    signs = b.op("Cast", b.op("Sign", b.input("y", ("batch", 1, 4, 4))), to=3)
    model = b.model(b.conv(b.op("Trilu", b.op("CumSum", image, 3)), 16, 8), b.op("Add", signs, signs))
    data = [models.feeds(model, batch=2, seed=seed) for seed in range(16)]
    options = {"precision": precision, "device": device, "target": resolve(device).target, "check": False}
    with tg.compile(model, data[0], calibration=data, **options) as engine:
        assert not engine.summary().fallbacks
        assert precision == "fp16" or engine.summary().mac_fraction == {"int8": 1}
        found = engine.run(data[0])
    for name, expected in models.run(model, data[0]).items():
        np.testing.assert_allclose(found[name], expected, atol=0.05 * abs(expected).max(), strict=True)
