import numpy as np
import pytest

import tensorgraft as tg
from tests.integrations.tensorflow.graphs import Sandwich, keras, layers, noise, resnet, tf, without_onnx_form

X = noise(64, 6, 6, 4)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def tune(variables):
    for seed, variable in enumerate(variables):
        variable.assign(variable * (1 + 0.2 * noise(*variable.shape, seed=seed + 10)))


@pytest.mark.parametrize("middle", [tf.identity, without_onnx_form])
def test_a_saved_model_takes_new_weights_whether_or_not_tensorflow_runs_a_part(middle, tmp_path):
    module = Sandwich(middle)
    engine = tg.compile(module.save(tmp_path / "first"), calibration=X, precision="int8", tolerance=0.4)
    before = module(X)["y"]
    tune(module.kernels)
    engine.refit(module.save(tmp_path / "tuned"), check=X, tolerance=0.4)
    assert error(engine(X), module(X)["y"]) < 0.03 < error(engine(X), before)
    assert engine.summary().mac_fraction == {"int8": 1} and engine.summary().check.status == "passed"

    with pytest.raises(tg.ModelError, match="architecture"):
        engine.refit(Sandwich(tf.tanh).save(tmp_path / "other"), check=X)
    assert error(engine(X), module(X)["y"]) < 0.03


def test_a_loaded_engine_takes_a_keras_model_that_was_built_anew(tmp_path):
    images, tuned = noise(8, 16, 16, 3), resnet()
    tg.compile(resnet(), precision="fp32").save(tmp_path / "model.tge")
    tune(weight for weight in tuned.weights if len(weight.shape) > 1)
    engine = tg.load(tmp_path / "model.tge")
    engine.refit(tuned)
    assert error(engine(images), tuned(images)) < 1e-4


def test_a_model_that_tensorflow_partly_runs_must_keep_its_names():
    def network():
        convolutions = [layers.Conv2D(4, 1, activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input(X.shape[1:]), *convolutions, layers.Lambda(without_onnx_form)])

    first, tuned = network(), network()
    engine = tg.compile(first, precision="fp32")
    with pytest.raises(tg.ModelError, match=r"same names.*set_weights"):
        engine.refit(tuned)
    first.set_weights(tuned.get_weights())
    engine.refit(first)
    assert error(engine(X), tuned(X)) < 1e-4
