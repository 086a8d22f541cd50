import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import tensorgraft as tg
from tensorgraft.cli.main import app
from tensorgraft.compiler.build_cache import BuildCache
from tensorgraft.ir.layer import Copy
from tests.integrations.tensorflow.graphs import (
    Sandwich,
    assert_close,
    graph_def,
    keras,
    layers,
    noise,
    resnet,
    tf,
    v1,
)

IMAGES = noise(64, 16, 16, 3)


@pytest.fixture(scope="module")
def model():
    return resnet()


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    model.export(path := tmp_path_factory.mktemp("resnet"), verbose=False)
    return path


def test_a_keras_model_keeps_its_names_and_answers_tensors_with_tensors(model, capfd):
    engine = tg.compile(model, precision="fp32")
    assert capfd.readouterr() == ("", "")
    assert_close(engine.run({"image": IMAGES[:3]})["scores"], model(IMAGES[:3]))
    assert isinstance(engine(tf.constant(IMAGES[:1])), tf.Tensor)


def test_channels_last_costs_no_copy(exported):
    engine = tg.compile(exported, precision="fp32")
    assert not engine.summary().fallbacks
    ((_, program),) = BuildCache("sm_90", {"image": (1, 16, 16, 3)}).outline(engine.recipe).segments
    moves = [layer for layer in program.layers if isinstance(layer, Copy)]
    assert not isinstance(program.tensors[program.inputs[0]].shape[0], int)  # the batch is free
    assert all(list(move.order) == sorted(move.order) for move in moves)


def test_a_calibration_of_a_file_serves_a_later_build(model, tmp_path):
    model.save(path := tmp_path / "model.keras")
    engine = tg.compile(path, calibration=tg.calibrate(path, IMAGES), precision="int8")
    assert engine.summary().mac_fraction["int8"] > 0.9
    assert_close(engine(IMAGES), model(IMAGES), 0.1)


def test_the_command_line_builds_a_file_that_runs_without_tensorflow(model, exported, tmp_path):
    line = ["build", str(exported), "--tag", "serve", "--signature", "serve", "-o", str(tmp_path / "m.tge")]
    result = CliRunner().invoke(app, [*line, "--precision", "fp32"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    np.save(tmp_path / "x.npy", IMAGES[:2])
    script = (
        "import sys; sys.modules.update(tensorflow=None, keras=None, tf2onnx=None)\n"
        "import numpy, tensorgraft as tg; print(tg.load('m.tge')(numpy.load('x.npy')).tolist())"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert_close(json.loads(printed), model(IMAGES[:2]))


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_dicts_of_inputs_and_outputs_keep_their_keys():
    tokens, extra = keras.Input((3,), dtype="int32"), keras.Input((4,))
    joined = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4)(tokens)) + extra
    model = keras.Model({"word ids": tokens, "extra": extra}, {"z": joined, "a": layers.Dense(2)(joined)})
    batch = {"word ids": np.int32([[1, 8, 3], [0, 2, 2]]), "extra": noise(2, 4)}
    results, expected = tg.compile(model).run(batch), model(batch)
    assert list(results) == ["z", "a"]
    for name, result in results.items():
        assert_close(result, expected[name])


def test_a_subclassed_model_takes_its_inputs_from_the_example():
    class Scaled(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x) * 2

    model = Scaled()
    with pytest.raises(tg.InputError, match="example_inputs"):
        tg.compile(model)
    assert_close(tg.compile(model, noise(1, 3))(noise(5, 3)), model(noise(5, 3)))


def test_dense_layers_on_a_sequence_and_the_exact_gelu_are_compiled():
    model = keras.Sequential([keras.Input((6, 3)), layers.Dense(4, "gelu"), layers.Dense(2)])
    engine = tg.compile(model, precision="fp32")
    assert not engine.summary().fallbacks
    assert_close(engine(noise(5, 6, 3)), model(noise(5, 6, 3)))


def test_a_recurrent_layer_is_frozen_with_its_loop(tmp_path):
    model = keras.Sequential([keras.Input((4, 3)), layers.GRU(2), layers.Dense(2)])
    model.export(tmp_path, verbose=False)
    for source in (tmp_path, model):
        assert_close(tg.compile(source)(noise(3, 4, 3)), model(noise(3, 4, 3)))


def test_a_tensorflow_1_saved_model_is_chosen_by_tags_and_signature(tmp_path):
    builder = v1.saved_model.Builder(str(tmp_path / "m"))
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 2))
        y = x * v1.Variable([2.0, 3.0], use_resource=False) + v1.Variable(1.0, use_resource=True)
        session.run(v1.global_variables_initializer())
        signatures = {
            name: v1.saved_model.predict_signature_def({"in": x}, {"out": out})
            for name, out in (("plain", y), ("negated", -y))
        }
        builder.add_meta_graph_and_variables(session, ["serve", "gpu"], signatures)
        builder.add_meta_graph(["eval"], signatures)
    builder.save()
    path = tmp_path / "m"
    with pytest.raises(tg.InputError, match=r"\['serve'\]; it has \['gpu', 'serve'\] and \['eval'\]"):
        tg.compile(path)
    with pytest.raises(tg.InputError, match="'serving_default'; it has 'negated', 'plain'"):
        tg.compile(tg.tensorflow.SavedModel(path, "eval"))
    engine = tg.compile(tg.tensorflow.SavedModel(path, ["gpu", "serve"], "negated"))
    assert_close(engine.run({"in": np.float32([[1, 1]])})["out"], [[-3, -4]])


def frozen():
    x = v1.placeholder(tf.float32, name="x")
    hidden = tf.nn.relu(tf.nn.conv2d(x, np.ones((1, 1, 2, 1), np.float32), 1, "SAME"), name="hidden")
    tf.negative(hidden, name="y")


@pytest.mark.parametrize(
    ("inputs", "outputs", "given", "expected"),
    [(None, None, {"x:0": 2}, {"y:0": -2}), ("x", "hidden:0", {"x": 2}, {"hidden:0": 2}),
     ("hidden:0", "y", {"hidden:0": 1}, {"y": -1})],
)  # fmt: skip
def test_a_frozen_graph_has_the_names_that_were_given(inputs, outputs, given, expected, tmp_path):
    (path := tmp_path / "graph.pb").write_bytes(graph_def(frozen).SerializeToString())
    engine = tg.compile(path, inputs=inputs, outputs=outputs)
    results = engine.run({name: np.ones((1, 1, 1, size), np.float32) for name, size in given.items()})
    assert {name: result.item() for name, result in results.items()} == expected


def test_a_training_branch_that_is_off_by_default_is_dropped():
    def build():
        x = v1.placeholder(tf.float32, (None, 2), name="x")
        off, on = tf.raw_ops.Switch(data=x, pred=v1.placeholder_with_default(False, ()))
        tf.identity(tf.raw_ops.Merge(inputs=[off * 2, tf.nn.dropout(on, 0.5)]).output, name="y")

    assert_close(tg.compile(graph_def(build))(noise(3, 2)), noise(3, 2) * 2)


def test_free_image_sizes_stay_free(tmp_path):
    module = Sandwich(shape=(None, None, None, 4))
    engine = tg.compile(module.save(tmp_path))
    for x in (noise(1, 5, 7, 4), noise(2, 3, 3, 4)):
        assert_close(engine(x), module(x)["y"])


@pytest.mark.parametrize("case", ["fsrcnn-x2/FSRCNN_x2.pb", "keyword-spotting"])
def test_real_files_give_their_stored_outputs_and_build_in_int8(case, shared):
    folder = shared / "cases" / "tensorflow"
    stored = np.load(folder / case.partition("/")[0] / "io.npz")
    ((name, x),) = ((key[3:], array) for key, array in stored.items() if key.startswith("in:"))
    (expected,) = (array for key, array in stored.items() if key.startswith("out:"))
    (result,) = tg.compile(folder / case, precision="fp32").run({name: x}).values()
    np.testing.assert_allclose(result, expected, atol=1e-4)
    data = np.concatenate([np.roll(x, shift, axis=1) for shift in range(48)])[:48]
    assert tg.compile(folder / case, calibration=data, precision="int8").summary().mac_fraction["int8"] > 0.5
