"""A text encoder with a free length, and requests for it."""

import numpy as np

from tests import models

WORDS = 20


def encoder(*, masked_mean=True, hidden=0):
    """One attention layer from "ids" and "mask" to "tokens" and their mean, "pooled"."""
    b = models.Builder()
    ids, mask = (b.input(name, ("batch", "length"), np.int64) for name in ("ids", "mask"))
    real = b.op("Cast", b.op("Equal", mask, 1 - hidden), to=1)
    x = b.op("Gather", b.weight(WORDS, 16), ids)
    query, key, value = (b.op("MatMul", x, b.weight(16, 16, scale=0.25)) for _ in range(3))
    scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 2, 1]))
    bias = b.op("Mul", b.op("Sub", b.op("Unsqueeze", real, [1]), 1.0), 1e9)
    tokens = b.op("MatMul", b.op("Softmax", b.op("Add", scores, bias)), value, outputs=["tokens"])
    if not masked_mean:
        return b.model(tokens, b.op("ReduceMean", tokens, [1], keepdims=0, outputs=["pooled"]))
    total = b.op("ReduceSum", b.op("Mul", tokens, b.op("Unsqueeze", real, [2])), [1], keepdims=0)
    return b.model(tokens, b.op("Div", total, b.op("ReduceSum", real, [1]), outputs=["pooled"]))


def text(length, rows=1, hidden=0):
    ids = np.random.default_rng(length).integers(0, WORDS, (rows, length))
    return {"ids": ids, "mask": np.full_like(ids, 1 - hidden)}
