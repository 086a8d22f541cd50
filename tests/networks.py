"""Small models with a weakness, for tests of the whole pipeline."""

import numpy as np

from tests import models


def chain(depth=6, width=16, shape=("batch", 16, 6, 6), gains=None):
    """Convolutions `layer0`, `layer1`... from "x" to "y". `gains` scales the outputs of some, by channel.

    The next layer undoes each gain, so the float model is the same whatever they are.
    """
    b = models.Builder()
    x, undo = b.input("x", shape), 1.0
    for index in range(depth):
        gain = np.broadcast_to((gains or {}).get(index, 1.0), width)
        weight = np.linalg.qr(b.random.normal(size=(width, width)))[0] * 1.4 * gain[:, None] / undo
        x = b.op("Conv", x, weight[:, :, None, None].astype(np.float32), name=f"layer{index}")
        x, undo = b.op("Relu", x, outputs=["y"] if index == depth - 1 else 1), gain
    return b.model("y")


def hostile(depth=6, at=(3,)):
    """A chain in which the layers `at` take small differences of large numbers, which int8 wipes out."""
    b = models.Builder()
    x = b.input("x", ("batch", 16, 6, 6))
    for index in range(depth):
        weight = np.linalg.qr(b.random.normal(size=(16, 16)))[0]
        if index in at:
            common = 30 * b.random.normal(size=(16, 16))
            spread = np.concatenate([common + weight, common])[:, :, None, None].astype(np.float32)
            x = b.op("Conv", x, spread, name=f"spread{index}")
            weight = np.concatenate([np.eye(16), -np.eye(16)], axis=1)
        x = b.op("Conv", x, weight[:, :, None, None].astype(np.float32), name=f"layer{index}")
        x = b.op("LeakyRelu", x, alpha=0.5, outputs=["y"] if index == depth - 1 else 1)
    return b.model("y")


def segmented():
    """Two convolution blocks with an operator between them that only the host has."""
    b = models.Builder()
    x = b.op("Relu", b.conv(b.op("Relu", b.conv(b.input("x", ("batch", 4, 6, 6)), 4, 8, 3)), 8, 8))
    x = b.op("Trilu", x, -3, name="host", domain="com.microsoft")
    return b.model(b.op("Relu", b.conv(b.op("Relu", b.conv(x, 8, 8, 3)), 8, 8), outputs=["y"]))


def data(model, samples=64, seed=1):
    return models.feeds(model, samples, seed)["x"]


def error(engine, model, x):
    """The relative error of the engine's only output."""
    (expected,) = models.run(model, {"x": x}).values()
    return np.linalg.norm(engine(x) - expected) / np.linalg.norm(expected)
