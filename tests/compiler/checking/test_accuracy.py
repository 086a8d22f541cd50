from dataclasses import replace

import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tests import models, networks

HOSTILE = networks.hostile()
DATA, UNSEEN = networks.data(HOSTILE), networks.data(HOSTILE, 4, seed=2)
OVERFLOWING = networks.chain(gains={2: 4e4})


def int8(model=HOSTILE, **options):
    return tg.compile(model, **{"calibration": DATA, "precision": "int8", "device": "cpu"} | options)


def precisions(engine):
    return {layer.name: layer.precision for layer in engine.summary().layers if layer.kind == "Conv"}


def test_without_the_check_a_hostile_layer_ruins_the_answers_and_the_summary_says_unchecked():
    engine = int8(check=False)
    assert networks.error(engine, HOSTILE, UNSEEN) > 0.2
    assert engine.summary().check.status == "unchecked"


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_hostile_layer_is_raised_and_named(device):
    engine = int8(device=device, calibration=(batch for batch in np.split(DATA, 4)))
    assert networks.error(engine, HOSTILE, UNSEEN) < 0.05
    assert "layer3" in engine.summary().check.raised
    assert {name for name, precision in precisions(engine).items() if precision != "int8"} == {
        "spread3",
        "layer3",
    }


def test_a_sound_model_is_left_alone():
    check = int8(networks.chain(depth=3)).summary().check
    assert (check.status, check.raised) == ("passed", ())
    assert "16 samples held out" in check.detail


@pytest.mark.parametrize("options", [{"calibration": DATA}, {"example_inputs": DATA[:4]}, {}])
def test_an_overflow_of_fp16_is_repaired_with_whatever_inputs_there_are(options):
    engine = tg.compile(OVERFLOWING, precision="fp16", device="interpreter", **options)
    assert networks.error(engine, OVERFLOWING, UNSEEN) < 0.01
    assert engine.summary().check.status == "passed"
    assert [name for name, precision in precisions(engine).items() if precision != "fp16"] == ["layer3"]


@pytest.mark.parametrize("position", range(3))
def test_one_overflowing_sample_among_more_than_can_be_kept_is_noticed(position):
    model = networks.chain(depth=3, gains={1: 1e3})
    data = networks.data(model, 400)
    data[position] *= 100
    engine = tg.compile(model, calibration=data, precision="fp16", device="interpreter")
    assert networks.error(engine, model, data[:3]) < 0.01


def test_pins_are_obeyed():
    engine = int8(layer_precisions={"layer0": "fp32", "layer3": "fp32", "spread3": "fp32"})
    assert [name for name, precision in precisions(engine).items() if precision == "fp32"] == [
        "layer0",
        "spread3",
        "layer3",
    ]
    assert not engine.summary().check.raised


def test_pins_that_cannot_pass_give_an_error_and_no_engine():
    with pytest.raises(tg.AccuracyError, match=r"'y': relative error.*layer_precisions"):
        int8(layer_precisions={"layer3": "int8"})


def test_raising_most_of_the_model_is_said_loudly():
    with pytest.warns(UserWarning, match="Only 0% of the multiply-accumulates run in int8"):
        engine = int8(networks.chain(depth=2), tolerance=1e-4)
    assert (engine.summary().precision, engine.summary().check.status) == ("fp32", "passed")


def test_a_loose_tolerance_accepts_what_the_default_would_repair():
    assert not int8(tolerance=5).summary().check.raised


def test_a_metric_gets_all_samples_as_the_engine_returns_them():
    def worst(expected, actual):
        assert expected.shape == actual.shape == (16, 16, 6, 6)
        return np.abs(expected - actual).max()

    check = int8(metric=worst, tolerance=0.15).summary().check
    assert "layer3" in check.raised
    assert [(score.metric, score.tolerance) for score in check.scores] == [("worst", 0.15)]


def test_a_metric_must_return_a_number():
    with pytest.raises(tg.InputError, match="less is better"):
        int8(metric=np.allclose, tolerance=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tg.calibrate(HOSTILE, DATA).save(path := tmp_path_factory.mktemp("scales") / "model.tgc")
    return path


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_saved_calibration_brings_its_verdict_and_repair_but_no_sample(saved, device):
    engine = int8(calibration=saved, device=device)
    assert (engine.summary().check.status, engine.summary().precision) == ("passed", "int8")
    assert networks.error(engine, HOSTILE, UNSEEN) < 0.05
    assert not tg.Calibration.load(saved).kept


@pytest.mark.parametrize(
    "options", [{"method": "mse"}, {"tolerance": 0.01}, {"layer_precisions": {"layer0": "fp32"}}]
)
def test_another_build_from_a_saved_calibration_needs_data_or_no_check(saved, options):
    with pytest.raises(tg.CalibrationError, match="check=False"):
        int8(calibration=saved, example_inputs=UNSEEN, **options)
    assert int8(calibration=saved, check=False, **options).summary().check.status == "unchecked"


def test_merged_scales_keep_no_verdict(saved):
    scales = tg.Calibration.load(saved)
    with pytest.raises(tg.CalibrationError, match="no accuracy check"):
        int8(calibration=scales.merge(scales))
    assert "layer3" in int8(calibration=scales.merge(scales), check=DATA).summary().check.raised


def test_a_calibration_in_memory_checks_any_build():
    assert "layer3" in int8(calibration=tg.calibrate(HOSTILE, DATA), method="mse").summary().check.raised


@pytest.mark.parametrize(
    "options", [{}, {"example_inputs": DATA[:1]}, {"calibration": DATA, "precision": "fp32"}]
)
def test_a_fault_of_the_compilers_is_caught_in_fp32(monkeypatch, options):
    from tensorgraft.compiler.building import outline

    def faulty(*arguments, **named):
        program = fuse(*arguments, **named)
        layers = (replace(x, bias=x.bias + 0.05) if "layer1" in x.nodes else x for x in program.layers)
        return replace(program, layers=tuple(layers))

    fuse, model = outline.fuse, networks.chain(depth=3)
    assert tg.compile(model, device="interpreter", **options).summary().check.status == "passed"
    monkeypatch.setattr(outline, "fuse", faulty)
    with pytest.raises(tg.AccuracyError, match="even in fp32"):
        tg.compile(model, device="interpreter", **options)


def test_a_model_that_does_not_repeat_itself_builds_in_float_and_is_refused_in_8_bits():
    model = networks.chain(depth=3)
    model.graph.node.append(onnx.helper.make_node("Mul", ["y", "huge"], ["angle"]))
    model.graph.node.append(onnx.helper.make_node("Sin", ["angle"], ["z"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e7), "huge"))
    model.graph.output[0].name = "z"
    assert (
        "does not repeat" in tg.compile(model, precision="fp16", device="interpreter").summary().check.detail
    )
    with pytest.raises(tg.AccuracyError, match="check=False"):
        int8(model)


def test_int8_with_no_int8_says_why():
    with pytest.warns(UserWarning, match="Only 0% .* the host runs all"):
        engine = int8(networks.chain(depth=2), exclude_ops=["Conv"])
    assert "the host runs all" in str(engine.summary())


def test_samples_of_many_shapes_are_judged():
    model = networks.chain(depth=2, shape=("batch", 16, "height", "width"))
    data = [models.feeds(model, 4, seed, free=3 + seed % 6)["x"] for seed in range(24)]
    assert int8(model, calibration=data).summary().check.status == "passed"


def test_labels_are_judged_by_how_many_change():
    b = models.Builder()
    b.nodes, b.initializers, b.inputs = map(
        list, (HOSTILE.graph.node, HOSTILE.graph.initializer, HOSTILE.graph.input)
    )
    check = int8(b.model(b.op("ArgMax", "y", axis=1))).summary().check
    assert "layer3" in check.raised
    assert check.scores[0].metric == "changed labels"


def test_no_held_out_sample_reaches_the_engine_file(tmp_path):
    int8().save(tmp_path / "e")
    stored = (tmp_path / "e").read_bytes()
    assert not any(sample.tobytes()[:32] in stored for sample in DATA)


def test_a_float_model_that_gives_only_nan_is_refused_as_a_reference():
    model = networks.chain(depth=3)
    (output,), node = model.graph.output, onnx.helper.make_node
    model.graph.node.append(node("LogSoftmax", [output.name], ["log"], axis=1))
    model.graph.node.append(node("Sqrt", ["log"], ["root"]))
    output.name = "root"
    options = {"precision": "fp16", "device": "interpreter"}
    data = networks.data(model, 2)
    with pytest.raises(tg.InputError, match="only NaN or infinities for 'root'"):
        tg.compile(model, data, **options)
    engine = tg.compile(model, data, check=False, **options)
    with pytest.raises(tg.InputError, match="only NaN"):
        tg.compare(engine, data)


def test_an_engine_that_builds_at_its_first_call_is_checked_and_repaired_before():
    model = networks.chain(depth=3, shape=("batch", 16, "height", "width"), gains={1: 4e4})
    engine = tg.compile(model, precision="fp16", device="interpreter")
    assert networks.error(engine, model, UNSEEN) < 0.01
    assert engine.summary().check.status == "passed"
