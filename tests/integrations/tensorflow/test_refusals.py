import pytest

import tensorgraft as tg
from tests.integrations.tensorflow.graphs import (
    Sandwich,
    graph_def,
    keras,
    layers,
    noise,
    tf,
    v1,
    without_onnx_form,
)


def placeholder(name="x"):
    return v1.placeholder(tf.float32, (None, 2, 2, 2), name=name)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "name", ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]
)
def test_a_truncated_saved_model_is_named(name, tmp_path):
    halve(Sandwich().save(tmp_path) / name)
    with pytest.raises(tg.ModelError, match="truncated"):
        tg.compile(tmp_path)


def test_truncated_files_are_named(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Dense(2)]).save(tmp_path / "m.keras")
    (tmp_path / "m.pb").write_bytes(graph_def(lambda: placeholder() + noise(2, 2, 2)).SerializeToString())
    for name in ("m.keras", "m.pb"):
        halve(tmp_path / name)
        with pytest.raises(tg.ModelError, match=f"{name}.*truncated"):
            tg.compile(tmp_path / name)


def test_the_code_in_a_keras_file_is_not_run(tmp_path):
    mark = str(tmp_path / "ran")
    model = keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x, m=mark: open(m, "w").close() or x)])  # noqa: PTH123
    model.save(tmp_path / "m.keras")
    (tmp_path / "ran").unlink()
    with pytest.raises(tg.ModelError, match=r"safe mode.*Lambda"):
        tg.compile(tmp_path / "m.keras")
    assert not (tmp_path / "ran").exists()


def test_a_saved_model_that_changes_a_variable_is_refused(tmp_path):
    module = Sandwich(lambda x: x + module.calls.assign_add(1.0))
    module.calls = tf.Variable(0.0)
    with pytest.raises(tg.ModelError, match=r"AssignAddVariableOp.*stateful"):
        tg.compile(module.save(tmp_path))


def test_a_layer_that_is_held_in_training_mode_is_refused():
    class Training(layers.BatchNormalization):
        def call(self, x):
            return super().call(x, training=True)

    with pytest.raises(tg.ModelError, match="training mode"):
        tg.compile(keras.Sequential([keras.Input((2,)), Training()]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tf.nn.dropout(placeholder(), 0.5), "draws random numbers"),
        (lambda: placeholder() * v1.Variable(2.0, use_resource=False), "not frozen"),
        (lambda: tf.numpy_function(abs, [placeholder()], tf.float32), "Python function"),
        (lambda: v1.FIFOQueue(1, tf.float32).dequeue() + placeholder(), "is stateful"),
    ],
)
def test_a_graph_that_is_not_a_function_of_its_inputs_is_refused(build, message):
    with pytest.raises(tg.ModelError, match=message):
        tg.compile(graph_def(lambda: tf.identity(build(), name="y")), outputs="y")


def test_an_op_that_tensorflow_does_not_know_is_named():
    definition = graph_def(lambda: tf.abs(placeholder()))
    definition.node[-1].op = "FromAPlugin"
    with pytest.raises(tg.ModelError, match="FromAPlugin"):
        tg.compile(definition)


def test_wrong_tensor_names_are_explained():
    definition = graph_def(lambda: tf.add(placeholder("left"), placeholder("right"), name="total"))
    with pytest.raises(tg.InputError, match=r"no tensor named 'totl'. Did you mean 'total:0'"):
        tg.compile(definition, outputs="totl")
    with pytest.raises(tg.InputError, match="also depend on input 'right:0'"):
        tg.compile(definition, inputs="left")


def test_calibrating_apart_names_the_op_with_no_onnx_form():
    with pytest.raises(tg.ModelError, match="BesselI0e has no ONNX form"):
        tg.calibrate(graph_def(lambda: without_onnx_form(placeholder())), noise(40, 2, 2, 2))
