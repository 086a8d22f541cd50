import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.runtime.cpu import isa
from tests import models, networks

RESNET = models.resnet()
# Images differ in colour. White noise alone would average out to nearly the same logits for all.
DATA = networks.data(RESNET) + np.random.default_rng(0).standard_normal((64, 3, 1, 1), np.float32)
FREE = networks.chain(depth=2, shape=("batch", 16, "height", "width"))


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "fp32", 1e-5),
        ("cpu", "int8", 0.05),
        ("interpreter", "fp32", 1e-5),
        ("interpreter", "fp16", 5e-3),
        ("interpreter", "bf16", 2e-2),
        ("interpreter", "int8", 0.05),
    ],
)
def test_an_engine_is_close_to_float_and_the_same_once_loaded(tmp_path, device, precision, tolerance):
    engine = tg.compile(RESNET, calibration=DATA, precision=precision, device=device)
    summary = engine.summary()
    assert (summary.precision, summary.fallbacks) == (precision, ())
    assert summary.mac_fraction[precision] > 0.9
    assert networks.error(engine, RESNET, DATA[:2]) < tolerance
    engine.save(tmp_path / "model.tge")
    loaded = tg.load(tmp_path / "model.tge", device)
    assert loaded.summary() == summary
    np.testing.assert_array_equal(loaded(DATA[:1]), engine(DATA[:1]))


def test_the_cpu_says_that_it_has_no_fp16():
    summary = tg.compile(RESNET, precision="fp16", device="cpu").summary()
    assert (summary.precision, summary.mac_fraction) == ("fp32", {"fp32": 1})
    assert "no fp16 kernels" in summary.notes[0]


def test_an_engine_for_an_absent_gpu_is_checked_by_simulation_and_still_runs_on_the_cpu(tmp_path):
    model = networks.chain(depth=2)
    x = networks.data(model)
    tg.compile(model, calibration=x, device="cpu", target="sm_90", shapes=(1, 16, 6, 6)).save(tmp_path / "e")
    engine = tg.load(tmp_path / "e", "cpu")
    assert (engine.summary().device, engine.summary().precision) == ("sm_90", "int8")
    assert engine.summary().check.detail.startswith("a simulation for sm_90")
    assert networks.error(engine, model, x) < 0.05
    assert (engine.summary().device, engine.summary().precision) == (
        "cpu",
        "int8" if isa.chosen() else "fp32",
    )


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_segments_are_grafted_around_what_the_host_runs(device):
    model = networks.segmented()
    engine = tg.compile(model, calibration=networks.data(model), precision="int8", device=device)
    assert [segment.node_count for segment in engine.summary().segments] == [4, 4]
    assert [(f.node, f.op) for f in engine.summary().fallbacks] == [("host", "Trilu")]
    assert networks.error(engine, model, networks.data(model, 3)) < 0.05


@pytest.mark.parametrize(
    ("options", "left"),
    [({"exclude_nodes": "layer2"}, {"Conv"}), ({"exclude_ops": ["Relu"], "min_segment_size": 1}, {"Relu"})],
)
def test_excluded_nodes_stay_with_the_host(options, left):
    fallbacks = tg.compile(networks.chain(), device="cpu", **options).summary().fallbacks
    assert {fallback.op for fallback in fallbacks} == left
    assert all("excluded" in fallback.reason for fallback in fallbacks)


def test_a_model_can_be_cut_at_inner_tensors():
    engine = tg.compile(networks.chain(), inputs="relu1_out0", outputs=["relu5_out0"], device="cpu")
    assert list(engine.run({"relu1_out0": np.ones((1, 16, 6, 6))})) == ["relu5_out0"]
    assert engine.summary().segments[0].node_count == 4


def sized(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "size", "batches"),
    [
        ({"calibration": sized(40, 16, 3, 3)}, 3, (1, 1, 128)),
        ({"calibration": sized(40, 16, 3, 3), "example_inputs": sized(200, 16, 2, 2)}, 2, (1, 200, 200)),
        ({"example_inputs": sized(4, 16, 2, 2), "shapes": {"x": (8, 16, 5, 5)}}, 5, (8, 8, 8)),
        ({"shapes": ((2, 16, 5, 5), (4, 16, 5, 5), (9, 16, 5, 5))}, 5, (2, 4, 9)),
    ],
)
def test_shapes_come_from_the_argument_then_the_example_then_the_data(options, size, batches):
    engine = tg.compile(FREE, device="cpu", precision="fp32", **options)
    summary = engine.summary()
    assert [summary.sizes[d].usual if d in summary.sizes else d for d in summary.shapes["x"][2:]] == [
        size
    ] * 2
    assert engine.recipe.options.batches == batches


def test_a_shape_inside_a_declared_range_compiles_nothing(tmp_path, monkeypatch):
    b = models.Builder()
    x = b.op("Relu", b.conv(b.input("x", ("batch", 4, "height", "width")), 4, 8, 3))
    model = b.model(b.conv(x, 8, 8, 3, 2))
    shapes = (1, 4, 4, 4), (1, 4, 8, 8), (2, 4, 12, 12)
    tg.compile(model, device="interpreter", shapes=shapes).save(tmp_path / "e")
    monkeypatch.setattr("tensorgraft.backends.cuda.build.compile_all", None)
    engine = tg.load(tmp_path / "e", "interpreter", fallback=False)
    assert networks.error(engine, model, sized(2, 4, 7, 10)) < 1e-5


def test_free_sizes_that_nothing_fixes_are_built_on_the_first_call():
    engine = tg.compile(FREE, device="interpreter")
    assert networks.error(engine, FREE, sized(2, 16, 3, 5)) < 1e-5
    assert engine.summary().shapes == {"x": ("batch", 16, "height", "width")}


def test_inputs_whose_first_dimensions_differ_are_free_of_each_other():
    b = models.Builder()
    queries, keys = (b.gemm(b.input(name, (f"{name}s", 8)), 8, 8) for name in ("query", "key"))
    model = b.model(b.op("MatMul", queries, b.op("Transpose", keys)))
    data = [(sized(3, 8) + shift / 40, sized(5, 8) - shift / 40) for shift in range(48)]
    engine = tg.compile(model, calibration=data, precision="int8", device="cpu", min_segment_size=1)
    assert engine.summary().shapes == {"query": ("batch", 8), "key": ("keys", 8)}
    assert engine.summary().check.status == "passed"


def unreadable():
    raise AssertionError("The data was read before the arguments were checked.")
    yield


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int-8"}, "Did you mean 'int8'"),
        ({"method": "best"}, "minmax"),
        ({"device": "tpu"}, "'tpu'"),
        ({"target": "sm_1"}, "sm_90"),
        ({"min_segment_size": 0}, "min_segment_size"),
        ({"cache_size": 0}, "cache_size"),
        ({"metric": lambda a, b: 0}, "needs a `tolerance`"),
        ({"tolerance": -1}, "tolerance"),
        ({"preprocessing": {"mean": 0}}, "Preprocessing"),
        ({"exclude_nodes": ["conv"]}, "no node named 'conv'"),
        ({"exclude_ops": ["conv"]}, "no operator named 'conv'"),
        ({"layer_precisions": {"nothing": "fp32"}}, "no node named 'nothing'"),
        ({"layer_precisions": {"conv0": "half"}}, "'half'"),
        ({"shapes": {"y": (1, 3, 32, 32)}}, "no input named 'y'"),
        ({"shapes": {"x": (1, 3, 16, 16)}}, r"expects \(batch, 3, 32, 32\)"),
        ({"shapes": {"x": (-1, 3, 32, 32)}}, "1 or more"),
        ({"shapes": [(4, 3, 32, 32), (2, 3, 32, 32), (8, 3, 32, 32)]}, "smallest to the largest"),
        ({"example_inputs": sized(1, 32, 32, 3)}, "channels look to be last"),
    ],
)
def test_a_bad_argument_is_named_before_any_data_is_read(options, message):
    with pytest.raises(tg.TensorgraftError, match=message):
        tg.compile(RESNET, calibration=unreadable(), **{"device": "cpu"} | options)


def test_int8_without_data_is_refused():
    with pytest.raises(tg.CalibrationError, match="int8 needs calibration data"):
        tg.compile(RESNET, DATA, precision="int8", device="cpu")


@pytest.mark.parametrize(("given", "meant"), [("INT8", "int8"), ("float32", "fp32")])
def test_a_choice_may_have_its_other_spellings(given, meant):
    model = networks.chain(depth=2)
    engine = tg.compile(model, calibration=networks.data(model), precision=given, method="KL", device="cpu")
    assert engine.summary().precision == meant


def test_shapes_may_be_given_in_the_order_of_the_inputs():
    b = models.Builder()
    model = b.model(b.op("Concat", b.input("a", (1, "m")), b.input("b", (1, "n")), axis=1))
    engine = tg.compile(model, shapes=[(1, 2), ((1, 1), (1, 3), (1, 4))], device="cpu")
    assert engine.summary().shapes == {"a": (1, 2), "b": (1, "n")}


def test_an_engine_file_is_not_called_a_truncated_model(tmp_path):
    tg.compile(networks.chain(depth=1), device="cpu", check=0, exclude_ops=None).save(tmp_path / "e.tge")
    with pytest.raises(tg.ModelError, match=r"tensorgraft\.load"):
        tg.compile(tmp_path / "e.tge")


def test_zeros_of_either_sign_are_alike():
    model = networks.chain(depth=1)
    with pytest.raises(tg.TensorgraftError, match="all alike"):
        tg.calibrate(model, networks.data(model) * 0)


def test_options_in_other_types_of_number_give_a_file_that_loads(tmp_path):
    model = networks.chain(depth=2)
    data = networks.data(model)
    options = {"cache_size": np.int64(2), "fallback": 0, "build_at_runtime": np.True_}
    engine = tg.compile(
        model, calibration=data, precision="int8", tolerance=np.float32(0.5), device="cpu", **options
    )
    engine.save(tmp_path / "first.tge")
    tg.load(tmp_path / "first.tge", "cpu", **options).save(tmp_path / "second.tge")
    np.testing.assert_array_equal(tg.load(tmp_path / "second.tge", "cpu")(data), engine(data))
