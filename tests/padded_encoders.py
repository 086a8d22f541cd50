"""A small encoder with a free batch and length, its usual masks and heads, and awkward batches for it."""

import numpy as np

from tests import models

WORDS, LONGEST, HEADS = 20, 160, 2
LOWEST = float(np.finfo(np.float32).min)


class Encoder(models.Builder):
    """From "ids", or from "features" if `embedded`, and from "mask", which is 1 at real tokens."""

    def __init__(self, width=32, *, shape=("batch", "length"), embedded=False):
        super().__init__()
        self.width = width
        self.input("mask", shape, np.int64)
        self.length = self.op("Gather", self.op("Shape", "mask"), 1)
        self.positions = self.op("Range", 0, self.length, 1)
        self.real = self.op("Unsqueeze", self.op("Cast", "mask", to=1), [2])
        if embedded:
            x = self.input("features", (*shape, width))
        else:
            x = self.op("Gather", self.weight(WORDS, width), self.input("ids", shape, np.int64))
        self.tokens = self.norm(
            self.op("Add", x, self.op("Gather", self.weight(LONGEST, width), self.positions))
        )

    def linear(self, x):
        product = self.op("MatMul", x, self.weight(self.width, self.width, scale=self.width**-0.5))
        return self.op("Add", product, self.weight(self.width, scale=0.1))

    def norm(self, x):
        return self.op("LayerNormalization", x, self.weight(self.width), self.weight(self.width, scale=0.1))

    def additive(self, fill=LOWEST):
        hidden = self.op("Sub", 1.0, self.op("Cast", self.op("Unsqueeze", "mask", [1, 2]), to=1))
        return self.op("Mul", hidden, fill)

    def windowed(self, first, last):
        """A query sees the real keys from `first` to `last` places after it."""
        offset = self.op("Sub", *(self.op("Unsqueeze", self.positions, [axis]) for axis in (0, 1)))
        near = self.op("And", self.op("GreaterOrEqual", offset, first), self.op("LessOrEqual", offset, last))
        real = self.op("Cast", self.op("Unsqueeze", "mask", [1, 2]), to=9)
        return self.op("Where", self.op("And", near, real), 0.0, LOWEST)

    def layer(self, mask):
        x, depth = self.tokens, self.width // HEADS
        query, key, value = (
            self.op("Transpose", self.op("Reshape", self.linear(x), [0, 0, HEADS, depth]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.op("Add", self.op("Mul", self.op("MatMul", query, key), depth**-0.5), mask)
        mixed = self.op("Transpose", self.op("MatMul", self.op("Softmax", scores), value), perm=[0, 2, 1, 3])
        x = self.norm(self.op("Add", self.linear(self.op("Reshape", mixed, [0, 0, self.width])), x))
        self.tokens = self.norm(self.op("Add", self.linear(self.op("Relu", self.linear(x))), x))
        return self

    def mean(self):
        masked = self.op("Mul", self.tokens, self.real)
        total, count = (self.op("ReduceSum", each, [1], keepdims=0) for each in (masked, self.real))
        return self.op("Div", total, self.op("Max", count, 1e-9))

    def largest(self):
        shown = self.op("Where", self.op("Cast", self.real, to=9), self.tokens, -1e9)
        return self.op("ReduceMax", shown, [1], keepdims=0)

    def first(self):
        return self.linear(self.op("Gather", self.tokens, 0, axis=1))

    def unit_tokens(self):
        """Of length 1, which a token of zeros cannot have."""
        x = self.linear(self.tokens)
        return self.op("Mul", self.op("Div", x, self.op("ReduceL2", x, [2])), self.real)


def awkward(length=12):
    """No padding, right padding, left padding, none but padding, holes, and a weight that is not 0 or 1."""
    mask = np.ones((6, length), np.int64)
    mask[1, 3:] = mask[2, : length // 2] = mask[3] = mask[4, 1::3] = mask[4:, -2:] = 0
    mask[5, 1] = 2
    return {"mask": mask, "ids": np.random.default_rng(0).integers(1, WORDS, mask.shape) * (mask != 0)}


def right_padded(count=16, length=12, seed=0):
    random = np.random.default_rng(seed)
    mask = np.int64(np.arange(length) < random.integers(2, length + 1, (count, 1)))
    return {"mask": mask, "ids": random.integers(1, WORDS, mask.shape) * mask}
