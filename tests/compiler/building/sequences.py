"""Small models with a free length, each from "x" of shape (batch, length, 8) or from token ids."""

import numpy as np
from onnx import TensorProto

from tests import models

WIDTH, POSITIONS = 8, 70


class Tokens(models.Builder):
    length = None  # the value that holds it

    def dense(self, x, channels=WIDTH, filters=WIDTH):
        product = self.op("MatMul", x, self.weight(channels, filters, scale=channels**-0.5))
        return self.op("Add", product, self.weight(filters, scale=0.1))

    def float(self, x):
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def positions(self):
        return self.op("Range", 0, self.length, 1)

    def plus_column(self, x, values):
        return self.op("Add", x, self.op("Unsqueeze", self.float(values), [1]))

    def slice(self, x, start, end):
        return self.op("Slice", x, [start], [end], [1])


def tokenwise(change, batch="batch"):
    """A dense layer, the change, and another."""
    b = Tokens()
    x = b.input("x", (batch, "length", WIDTH))
    b.length = b.op("Gather", b.op("Shape", x), 1)
    return b.model(b.op("Tanh", b.dense(change(b, b.op("Relu", b.dense(x))))))


def _embedded(b, x):
    return b.op(
        "Add", x, b.op("Slice", b.weight(POSITIONS, WIDTH), [0], b.op("Unsqueeze", b.length, [0]), [0])
    )


def _indexed(b, x):
    return b.op("Add", x, b.op("Gather", b.weight(40, WIDTH), b.positions()))


def _last_after_step(b, x):
    stepped = b.plus_column(x, b.op("Less", b.positions(), 5))
    return b.op("Gather", b.dense(stepped), -1, axis=1)


def _convolved(b, x):
    filtered = b.conv(b.op("Transpose", x, perm=[0, 2, 1]), WIDTH, WIDTH, (3,), pads=[1, 0])
    return b.op("Transpose", filtered, perm=[0, 2, 1])


def _similarities(b, x):
    scores = b.op("MatMul", x, b.op("Transpose", x, perm=[0, 2, 1]))
    distance = b.op("Abs", b.op("Sub", b.positions(), b.op("Unsqueeze", b.positions(), [1])))
    return b.op("MatMul", b.op("Div", b.op("Tanh", scores), b.float(b.op("Add", distance, 1))), x)


def _branch(b, x):
    return b.op("Where", b.op("Equal", b.length, 13), b.op("Neg", x), x)


ANY, COUNTED = None, 2**20  # no upper bound, and that of a Range

# Each with the lengths that one build serves, if none are declared and the example has 9.
CHANGES = {
    "positions by slice": (_embedded, 1, POSITIONS),
    "positions by index": (_indexed, 1, 40),
    "a step in the positions": (lambda b, x: b.plus_column(x, b.op("Less", b.positions(), 12)), 1, COUNTED),
    "a step, and the last token": (_last_after_step, 1, COUNTED),
    "mean": (lambda b, x: b.op("ReduceMean", x, [1], keepdims=0), 1, 2**23 - 1),
    "sum over length": (lambda b, x: b.op("Div", b.op("ReduceSum", x, [1]), b.float(b.length)), 1, ANY),
    "softmax over tokens": (lambda b, x: b.op("Softmax", x, axis=1), 1, ANY),
    "last token": (lambda b, x: b.op("Gather", x, -1, axis=1), 1, ANY),
    "fifth token": (lambda b, x: b.op("Gather", x, 4, axis=1), 5, ANY),
    "differences": (lambda b, x: b.op("Sub", b.slice(x, 1, 2**62), b.slice(x, 0, -1)), 2, ANY),
    "first twenty": (lambda b, x: b.slice(x, 0, 20), 1, ANY),
    "class token": (lambda b, x: b.op("Concat", b.op("ReduceMax", x, [1]), x, axis=1), 1, 2**23 - 1),
    "convolution": (_convolved, 2, ANY),
    "similarities": (_similarities, 1, COUNTED),
    "host between": (lambda b, x: b.op("Trilu", _embedded(b, x), domain="com.microsoft"), 1, POSITIONS),
    "one special length": (_branch, 1, 12),
    "a remainder": (lambda b, x: b.op("Add", x, b.float(b.op("Div", b.op("Mod", b.length, 14), 13))), 1, ANY),
    "counting from the end": (
        lambda b, x: b.plus_column(x, b.op("Less", b.op("Sub", b.length, b.positions()), 4)), 1, COUNTED
    ),
    "buckets": (
        lambda b, x: b.plus_column(x, b.op("Div", b.op("Sub", b.positions(), 7), 3)), 1, 2**15 + 1
    ),
    "every other token": (lambda b, x: b.op("Slice", x, [0], [2**62], [1], [2]), 1, ANY),
    "reversed": (lambda b, x: b.op("Slice", x, [-1], [-(2**62)], [1], [-1]), 1, ANY),
    "across the batch": (lambda b, x: b.op("Sub", x, b.op("ReduceMean", x, [0])), 1, ANY),
}  # fmt: skip


def encoder(width=32, heads=2):
    """One layer of BERT, with a padding mask, and the mean of its real tokens."""
    b = Tokens()
    ids, mask = (b.input(name, ("batch", "length"), np.int64) for name in ("ids", "mask"))
    shape = b.op("Shape", ids)
    places = b.op("Slice", np.arange(POSITIONS)[None], [0], b.op("Slice", shape, [1], [2]), [1])
    x = b.op(
        "Add", b.op("Gather", b.weight(50, width), ids), b.op("Gather", b.weight(POSITIONS, width), places)
    )

    def normalised(x):
        return b.op("LayerNormalization", x, b.weight(width), b.weight(width))

    def split(x, order):
        by_head = b.op(
            "Reshape", b.dense(x, width, width), b.op("Concat", shape, [heads, width // heads], axis=0)
        )
        return b.op("Transpose", by_head, perm=order)

    x = normalised(x)
    scores = b.op("Mul", b.op("MatMul", split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1])), 0.25)
    hidden = b.op("Mul", b.op("Sub", 1.0, b.float(b.op("Unsqueeze", mask, [1, 2]))), -1e4)
    mixed = b.op("MatMul", b.op("Softmax", b.op("Add", scores, hidden)), split(x, [0, 2, 1, 3]))
    joined = b.op(
        "Reshape", b.op("Transpose", mixed, perm=[0, 2, 1, 3]), b.op("Concat", shape, [width], axis=0)
    )
    x = normalised(b.op("Add", x, b.dense(joined, width, width)))
    x = normalised(b.op("Add", x, b.dense(b.op("Relu", b.dense(x, width, 64)), 64, width)))
    real = b.float(b.op("Unsqueeze", mask, [2]))
    return b.model(x, b.op("Div", b.op("ReduceSum", b.op("Mul", x, real), [1]), b.op("ReduceSum", real, [1])))


def text(batch, length):
    random = np.random.default_rng(length)
    ends = random.integers(1, length + 1, (batch, 1))
    return {
        "ids": random.integers(50, size=(batch, length)),
        "mask": (np.arange(length) < ends).astype(np.int64),
    }


def vectors(batch, length):
    return {"x": np.random.default_rng(length).normal(size=(batch, length, WIDTH)).astype(np.float32)}
