"""Scoring made-up answers, as if a model with the given last operators had given them."""

import numpy as np

from tensorgraft.compiler.checking.scorer import Scorer, Tolerance
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tests import models


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def scores(expected, actual, ending=(), metric="auto", bits=8, tolerance=None):
    """Each of the two is an array, a tuple of outputs, or a list of such tuples with one for each batch."""
    first = expected[0] if isinstance(expected, tuple) else expected
    samples = (
        [{"x": noise(1, 4)}] * len(expected) if isinstance(expected, list) else [{"x": noise(len(first), 4)}]
    )
    expected, actual = (
        x if isinstance(x, list) else [x if isinstance(x, tuple) else (x,)] for x in (expected, actual)
    )
    b = models.Builder()
    x, names = b.input("x", ("batch", 4)), []
    for _ in expected[0]:
        y = b.gemm(x, 4, 4)
        for op in ending:
            y = b.op(op, y)
        names.append(y)
    wanted, found = ([dict(zip(names, batch, strict=True)) for batch in side] for side in (expected, actual))
    return Scorer(clean(read(b.model(*names))), wanted, Tolerance(metric, tolerance), samples).scores(
        found, bits
    )


def failures(*arguments, **options):
    return "; ".join(score.metric for score in scores(*arguments, **options) if not score.passed)
