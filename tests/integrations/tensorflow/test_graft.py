import numpy as np
import onnx_ir
import pytest

import tensorgraft as tg
from tensorgraft.compiler.grafted import GraftedModel
from tests.integrations.tensorflow.graphs import (
    Sandwich,
    assert_close,
    graph_def,
    keras,
    layers,
    noise,
    tf,
    v1,
    without_onnx_form,
)

X = noise(64, 6, 6, 4)


@pytest.fixture(scope="module")
def module():
    return Sandwich(without_onnx_form)


@pytest.fixture(scope="module")
def path(module, tmp_path_factory):
    return module.save(tmp_path_factory.mktemp("sandwich"))


def test_an_op_with_no_onnx_form_runs_in_tensorflow_between_two_engines(module, path, tmp_path):
    engine = tg.compile(path, precision="fp32")
    summary = engine.summary()
    assert len(summary.segments) == 2
    assert [(f.op, f.reason) for f in summary.fallbacks] == [("BesselI0e", "it has no ONNX form")]
    for batch in (1, 5, 0):
        assert_close(engine.run({"x": X[:batch]})["y"], module(X[:batch])["y"])
    assert isinstance(engine(X), np.ndarray) and isinstance(engine(tf.constant(X)), tf.Tensor)
    with pytest.raises(tg.ModelError, match=r"cannot be saved.*BesselI0e"):
        engine.save(tmp_path / "model.tge")


def test_both_engines_are_calibrated_and_checked_as_one_model(module, path):
    engine = tg.compile(path, calibration=X, precision="int8", tolerance=0.4)
    assert engine.summary().mac_fraction == {"int8": 1} and engine.summary().check.status == "passed"
    assert_close(engine(X), module(X)["y"], 0.05)


def test_the_work_that_tensorflow_keeps_is_counted(path):
    summary = tg.compile(path, exclude_ops="Conv2D").summary()
    assert (summary.mac_fraction, summary.compiled_fraction) == ({"fp32": 1}, 0)
    first = next(fallback for fallback in summary.fallbacks if fallback.op == "Conv2D")
    assert tg.compile(path, exclude_nodes=first.node).summary().compiled_fraction == 0.5


@pytest.mark.parametrize("where", [tf.where, tf.compat.v1.where])
def test_a_nan_in_the_choice_that_is_not_taken_stays_out(where):
    given, x = keras.Input((3,)), np.float32([[2, -1, 0]])
    model = keras.Model(given, layers.Lambda(lambda x: where(x > 0, tf.math.log(x), x))(given))
    np.testing.assert_allclose(tg.compile(model, precision="fp32")(x), [[np.log(2), -1, 0]], rtol=1e-5)


def test_ops_that_tf2onnx_gets_wrong_below_zero_or_at_infinity_are_right():
    def work(x):
        whole = tf.cast(x, tf.int32)
        upper = tf.linalg.band_part(tf.reshape(1 / x, (-1, 2, 2)), 0, -1)
        halves = tf.reshape(x, (tf.shape(x)[0] * 4 // 2, 2))
        return [whole // 2, whole // -3, whole % 3, tf.one_hot(whole, 3), upper, tf.exp(halves) * 2 + 1]

    def build():
        for index, result in enumerate(work(v1.placeholder(tf.float32, (None, 4)))):
            tf.identity(result, name=f"y{index}")

    x = np.float32([[-7, -1, 0, 5], [-3, 2, 4, -4]])
    engine = tg.compile(graph_def(build), precision="fp32", min_segment_size=1)
    assert "Exp" not in [fallback.op for fallback in engine.summary().fallbacks]
    assert not isinstance(engine, GraftedModel)
    for actual, expected in zip(engine(x), work(tf.constant(x)), strict=True):
        assert_close(actual, expected)


def test_an_op_that_is_wrong_only_below_zero_stays_in_tensorflow():
    def build():
        x, ids = v1.placeholder(tf.float32, (4, 2), name="x"), v1.placeholder(tf.int32, (4,), name="ids")
        tf.math.unsorted_segment_sum(x, ids, 4)

    engine = tg.compile(graph_def(build), precision="fp32")
    x, ids = noise(4, 2), np.int32([-1, 0, 3, 0])
    assert_close(engine(x, **{"ids:0": ids}), tf.math.unsorted_segment_sum(x, ids, 4))


def test_a_masked_keras_encoder_is_one_segment_at_any_length():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True)(ids)
    model = keras.Model(ids, layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x)))
    given = np.int32([[1, -2, 3, 0, 0], [4, 5, 6, 7, 8], [0] * 5])
    engine = tg.compile(model, given[:2], precision="fp32")
    (segment,) = engine.summary().segments
    assert engine.summary().fallbacks == ()
    assert "Attention" in [layer.kind for layer in segment.layers]
    for part in (given, given[:, :2]):
        assert_close(engine(part), model(part))


def test_the_gpu_plans_run_between_tensorflows_ops(module, path):
    pytest.importorskip("triton")
    assert_close(tg.compile(path, precision="fp32", device="interpreter")(X[:1]), module(X[:1])["y"])


def test_a_python_function_of_unknown_shape_runs_in_a_keras_model():
    middle = layers.Lambda(lambda x: tf.numpy_function(np.cbrt, [x], tf.float32), output_shape=(4,))
    after = layers.Lambda(lambda x: tf.nn.relu(tf.matmul(x, noise(4, 2)) + 1), output_shape=(2,))
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(4, "relu", bias_initializer="ones"), middle, after]
    )
    engine = tg.compile(model, precision="fp32")
    assert len(engine.summary().segments) == 2
    assert_close(engine(noise(7, 3)), model(noise(7, 3)))


def test_a_branch_runs_in_tensorflow_beside_the_function_that_it_was_saved_from(tmp_path):
    module = Sandwich(lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: without_onnx_form(x), lambda: -x))
    module.serve(X)
    engine = tg.compile(module.save(tmp_path), precision="fp32")
    for index in range(6):
        assert_close(engine(X[index:]), module.serve(X[index:])["y"])


def test_an_op_that_tf2onnx_converts_wrongly_stays_in_tensorflow(tmp_path, monkeypatch):
    from tf2onnx.handler import tf_op

    def as_sigmoid(graph, node, **_):
        node.type = "Sigmoid"

    right = tf_op.create_mapping
    monkeypatch.setattr(tf_op, "create_mapping", lambda *given: right(*given) | {"Tanh": (as_sigmoid, {})})
    module = Sandwich(tf.tanh)
    engine = tg.compile(module.save(tmp_path), precision="fp32")
    assert [(f.op, "other answers" in f.reason) for f in engine.summary().fallbacks] == [("Tanh", True)]
    assert_close(engine(X), module(X)["y"])


def test_strings_constants_and_repeated_outputs_come_out_right():
    def build():
        text = v1.placeholder(tf.string, (None, 2), name="text")
        y = tf.nn.relu(tf.matmul(tf.strings.to_number(text), np.eye(2, dtype=np.float32) * 2) - 3, name="y")
        tf.identity(y, name="again")
        tf.constant([7], name="seven")

    engine = tg.compile(graph_def(build), outputs=["y", "y:0", "again", "seven", "text"])
    results = engine(np.array([["1", "2.5"]], object))
    assert [result.tolist() for result in results] == [*[[[0, 2]]] * 3, [7], [[b"1", b"2.5"]]]
    with pytest.raises(tg.InputError, match=r"TensorFlow cannot run its part.*convert"):
        engine(np.array([["1", "two"]], object))


def test_a_conversion_that_is_wrong_only_on_the_data_fails_the_check(monkeypatch):
    from tensorgraft.frontends.tensorflow import read

    def translate(frozen, original=read.translate):
        model, owners = original(frozen)
        (limit,) = (v for v in model.graph.initializers.values() if v.const_value.numpy().max() == 100)
        limit.const_value = onnx_ir.tensor(limit.const_value.numpy() / 5, name=limit.name)
        return model, owners

    monkeypatch.setattr(read, "translate", translate)
    given = keras.Input((6, 6, 4))
    model = keras.Model(given, layers.Lambda(lambda x: tf.abs(tf.minimum(x * 2, 100.0)) + 1)(given))
    with pytest.raises(tg.AccuracyError, match="or the export"):
        tg.compile(model, check=X * 30)
