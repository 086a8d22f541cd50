import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.runtime.engine import archive
from tests.integrations.tensorflow.graphs import Sandwich, assert_close, noise, tf, without_onnx_form

X = noise(64, 6, 6, 4)
Converter = tg.tensorflow.Converter


def batches():
    yield from ([tf.constant(batch)] for batch in np.split(X, 4))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    module = Sandwich(shape=(None, None, None, 4))
    return module, module.save(tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("middle", [tf.identity, without_onnx_form])
def test_the_function_runs_eagerly_and_in_a_graph_that_knows_its_shapes(middle, tmp_path):
    module = Sandwich(middle, (None, None, None, 4))
    function = Converter(module.save(tmp_path)).convert()
    assert function.structured_outputs["y"].shape.as_list() == [None, None, None, 4]
    assert_close(function(x=tf.constant(X))["y"], module(X)["y"])

    traced = tf.function(lambda x: function(x)["y"] + 1, autograph=False)
    for shape in ([3, 6, 6, 4], [None, 6, None, 4]):
        concrete = traced.get_concrete_function(tf.TensorSpec(shape))
        assert concrete.output_shapes.as_list() == shape
        assert_close(concrete(tf.constant(X[:3])), module(X[:3])["y"] + 1)

    with pytest.raises(tg.InputError, match=r"'x' is float32 of shape .6, 6, 4."):
        function(tf.constant(X[0]))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        y = function(x)["y"] + x
    with pytest.raises(tg.InputError, match="only infers"):
        tape.gradient(y, x)


def test_an_int8_conversion_is_built_summarised_saved_and_loaded(whole, tmp_path):
    module, path = whole
    converter = Converter(
        path, ["serve"], "serving_default", True, "Optimal", 1 << 30, "INT8", allow_build_at_runtime=False,
        fallback=False,
    )  # fmt: skip
    function = converter.convert(batches)
    other = noise(2, 3, 5, 4)
    assert function(other)["y"].shape == other.shape  # one build serves every size
    converter.build(lambda: [{"x": other}])
    lines = []
    assert converter.summary(print_fn=lines.append).mac_fraction == {"int8": 1}
    assert any("passed" in line for line in lines)
    converter.save(tmp_path / "model.tge")
    loaded = tg.tensorflow.load(tmp_path / "model.tge")
    np.testing.assert_array_equal(tf.function(loaded, autograph=False)(other)["y"], function(other)["y"])
    assert_close(loaded(other)["y"], module(other)["y"], 0.1)


def test_a_partly_converted_model_is_saved_with_what_tensorflow_runs(tmp_path):
    def branch(x):
        return tf.cond(x[0, 0, 0, 0] > 0, lambda: without_onnx_form(x), lambda: -x)

    module, path = Sandwich(branch, (None, None, None, 4)), tmp_path / "model.tge"
    converter = Converter(module.save(tmp_path / "source"), precision_mode="INT8")
    function = converter.convert(batches)
    converter.save(path)
    shutil.rmtree(tmp_path / "source")

    loaded = tg.tensorflow.load(path)
    assert loaded.structured_outputs == function.structured_outputs
    for x in (X[:4], X[4:5], noise(2, 3, 5, 4)):
        np.testing.assert_array_equal(tf.function(loaded, autograph=False)(x)["y"], function(x)["y"])
    assert_close(loaded(x=X)["y"], module.serve(X)["y"], 0.1)
    with pytest.raises(tg.FileError, match=r"partly in TensorFlow.*tensorflow\.load"):
        tg.load(path)

    whole = archive.read(path, archive.TENSORFLOW)
    for name in whole.recipe_files:
        members = {**whole.recipe_files, name: whole.recipe_files[name][:-9]}
        archive.write(path, replace(whole, recipe_files=members), archive.TENSORFLOW)
        with pytest.raises(tg.FileError, match="damaged"):
            tg.tensorflow.load(path)


def test_the_steps_have_an_order(whole, tmp_path):
    converter = Converter(whole[1])
    for step in (lambda: converter.build(batches), converter.summary, lambda: converter.save(tmp_path / "m")):
        with pytest.raises(RuntimeError, match=r"Call convert\(\) before"):
            step()
    with pytest.raises(ValueError, match="only INT8"):
        converter.convert(batches)
    with pytest.raises(ValueError, match="needs `calibration_input_fn`"):
        Converter(whole[1], precision_mode="int8").convert()
    converter.convert()
    converter.build(batches)
    for step in (converter.convert, lambda: converter.build(batches)):
        with pytest.raises(tg.TensorgraftError, match="already called"):
            step()
    converter.save(tmp_path)
    assert tg.load(tmp_path).inputs == tg.load(tmp_path / "model.tge").inputs


def test_ranges_come_from_quantize_nodes_without_calibration(tmp_path):
    def fake(x, limit=4.0):
        return tf.quantization.quantize_and_dequantize_v2(
            x, -limit, limit, range_given=True, narrow_range=True
        )

    module = tf.Module()
    module.serve = tf.function(
        lambda x: {"y": fake(tf.nn.relu(tf.nn.conv2d(fake(x), fake(noise(3, 3, 4, 4) / 6, 0.6), 1, "SAME")))},
        [tf.TensorSpec((None, 6, 6, 4), name="x")],
        autograph=False,
    )
    tf.saved_model.save(module, str(tmp_path), signatures=module.serve)
    converter = Converter(tmp_path, precision_mode="INT8", use_calibration=False)
    function = converter.convert()
    assert converter.summary().mac_fraction == {"int8": 1}
    assert_close(function(X)["y"], module.serve(X)["y"], 0.07)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision_mode": "INT4"}, "must be one of"),
        ({"dynamic_shape_profile_strategy": "Best"}, "must be one of"),
        ({"minimum_segment_size": -1}, "main graph"),
        ({"precision": "fp16"}, "as `precision_mode`"),
        ({"devcie": "cpu"}, "Did you mean 'device'"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(arguments, message):
    with pytest.raises(tg.InputError, match=message):
        Converter("model", **arguments)


def test_a_partly_converted_model_of_the_last_release_opens():
    folder = Path(__file__).with_name("format_2")
    with np.load(folder / "partial.npz") as saved:
        assert_close(tg.tensorflow.load(folder / "partial.tge")(saved["x"])["y"], saved["y"], 0.02)
