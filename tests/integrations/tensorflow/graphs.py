"""Small TensorFlow models. Importing this skips the test module if the 'tensorflow' extra is absent."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
pytest.importorskip("tf2onnx")

layers = keras.layers
v1 = tf.compat.v1


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def resnet():
    """The stem and one block of Keras's ResNet, with statistics that are not the identity."""
    keras.utils.set_random_seed(0)
    image = keras.Input((16, 16, 3), name="image")
    x = layers.Conv2D(8, 7, strides=2)(layers.ZeroPadding2D(3)(image))
    x = layers.ReLU()(layers.BatchNormalization()(x))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    x = layers.ReLU()(x + layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
    x = layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(x))
    model = keras.Model(image, layers.Dense(5, name="scores")(x))
    for seed, weight in enumerate(model.weights):
        if len(weight.shape) == 1:
            weight.assign(0.5 + abs(noise(*weight.shape, seed=seed)) / 4)
    return model


class Sandwich(tf.Module):
    """Two convolutions, with `middle` between them."""

    def __init__(self, middle=tf.identity, shape=(None, 6, 6, 4)):
        self.kernels = [tf.Variable(noise(3, 3, 4, 4, seed=seed) / 6) for seed in (1, 2)]
        self.middle = middle
        self.serve = tf.function(self.__call__, [tf.TensorSpec(shape, name="x")], autograph=False)

    def __call__(self, x):
        for kernel, after in zip(self.kernels, (self.middle, tf.identity), strict=True):
            x = after(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + 0.25))
        return {"y": x}

    def save(self, path):
        tf.saved_model.save(self, str(path), signatures=self.serve)
        return path


def without_onnx_form(x):
    return tf.math.bessel_i0e(x)


def graph_def(build):
    """What `build` makes in a graph of its own, as TensorFlow 1 did."""
    with tf.Graph().as_default() as graph:
        build()
    return graph.as_graph_def()
