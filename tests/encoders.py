"""Small transformer encoders, spelled in the ways that exporters spell them."""

import math
from dataclasses import dataclass

import numpy as np

from tests import models

TOKENS, WIDTH, HEADS, WORDS = 6, 16, 2, 20
DEPTH = WIDTH // HEADS
LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Style:
    batch: int | str = "batch"
    opset: int = 17
    dtype: type = np.float32
    projections: str = "apart"  # or "packed" as in timm, or "tokens first" as in torch.nn
    attention: str = "eager"  # or "sdpa", "node", or "stacked" with the heads in the batch
    mask: str | None = "additive"  # or "indexed", "coordinates", "filled"
    fill: float = LOWEST
    norm: str = "node"  # or "pieces", "rms"
    gelu: str = "erf"  # or "tanh", "halved first"
    positions: str = "constant"  # or "counted" as in RoBERTa
    head: str | None = None  # or "first token", "mean"


class Encoder(models.Builder):
    def __init__(self, style):
        super().__init__(opset=style.opset)
        self.style = style

    def number(self, value):
        return np.asarray(value, self.style.dtype)

    def matrix(self, *shape, scale=None):
        return self.weight(*shape, scale=scale or shape[0] ** -0.5, dtype=self.style.dtype)

    def linear(self, x, inputs=WIDTH, outputs=WIDTH):
        return self.op(
            "Add", self.matrix(outputs, scale=0.1), self.op("MatMul", x, self.matrix(inputs, outputs))
        )

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def with_batch(self, x, *sizes):
        return self.op("Concat", self.op("Unsqueeze", self.size(x, 0), [0]), list(sizes), axis=0)

    def mean(self, x):
        return (
            self.op("ReduceMean", x, [-1]) if self.style.opset >= 18 else self.op("ReduceMean", x, axes=[-1])
        )

    def norm(self, x):
        gain, bias = self.matrix(WIDTH, scale=1), self.matrix(WIDTH, scale=0.1)
        if self.style.norm == "node":
            return self.op("LayerNormalization", x, gain, bias)
        x = self.op("Sub", x, self.mean(x)) if self.style.norm == "pieces" else x
        root = self.op(
            "Sqrt", self.op("Add", self.mean(self.op("Pow", x, self.number(2))), self.number(1e-5))
        )
        if self.style.norm == "rms":
            return self.op("Mul", gain, self.op("Mul", x, self.op("Reciprocal", root)))
        return self.op("Add", self.op("Mul", self.op("Div", x, root), gain), bias)

    def gelu(self, x):
        if self.style.gelu == "tanh":
            cubic = self.op(
                "Add", x, self.op("Mul", self.op("Pow", x, self.number(3)), self.number(0.044715))
            )
            curve = self.op("Tanh", self.op("Mul", cubic, self.number(math.sqrt(2 / math.pi))))
        else:
            curve = self.op("Erf", self.op("Div", x, self.number(math.sqrt(2))))
        gate, half = self.op("Add", curve, self.number(1)), self.number(0.5)
        if self.style.gelu == "erf":
            return self.op("Mul", self.op("Mul", x, gate), half)
        return self.op("Mul", self.op("Mul", half, x), gate)

    def embeddings(self):
        ids = self.input("ids", (self.style.batch, TOKENS), np.int64)
        words = self.op("Gather", self.matrix(WORDS, WIDTH, scale=1), ids)
        if self.style.positions == "constant":
            return self.norm(self.op("Add", words, self.matrix(1, TOKENS, WIDTH, scale=1)))
        real = self.op("Cast", self.op("Not", self.op("Equal", ids, 1)), to=6)
        places = self.op("Add", self.op("Cast", self.op("Mul", self.op("CumSum", real, 1), real), to=7), 1)
        return self.norm(
            self.op("Add", words, self.op("Gather", self.matrix(TOKENS + 2, WIDTH, scale=1), places))
        )

    def seen(self, x):
        """Which keys each query sees, as Hugging Face works that out."""
        mask = self.op("Cast", "mask", to=9)
        samples = self.op("Unsqueeze", self.op("Range", 0, self.size(x, 0), 1), [1, 2, 3])
        keys = np.arange(TOKENS).reshape(1, 1, 1, -1)
        if self.style.mask == "coordinates":
            shape = self.op("Shape", self.op("Max", samples, keys))
            places = (self.op("Unsqueeze", self.op("Expand", each, shape), [-1]) for each in (samples, keys))
            found = self.op("GatherND", mask, self.op("Concat", *places, axis=-1))
        else:
            places = self.op("Add", keys, self.op("Mul", samples, [TOKENS]))
            found = self.op("Reshape", self.op("Gather", self.op("Flatten", mask, axis=2), places), [-1])
            found = self.op("Reshape", found, self.op("Shape", places))
        found = self.op("And", np.ones((1, 1, TOKENS, 1), bool), found)
        return self.op("Expand", found, self.with_batch(x, 1, TOKENS, TOKENS))

    def masked(self, scores, x):
        fill = self.number(self.style.fill)
        if self.style.mask == "filled":
            hidden = self.op("Reshape", self.op("Equal", "mask", 0), [-1, 1, 1, TOKENS])
            return self.op("Where", self.op("Expand", hidden, self.op("Shape", scores)), fill, scores)
        if self.style.mask == "additive":
            real = self.op(
                "Cast", self.op("Unsqueeze", "mask", [1, 2]), to=1 if self.style.dtype == np.float32 else 10
            )
            return self.op("Add", scores, self.op("Mul", self.op("Sub", self.number(1), real), fill))
        return self.op("Add", scores, self.op("Where", self.seen(x), self.number(0), fill))

    def projections(self, x):
        """Queries, keys and values, each as (batch, heads, tokens, depth)."""
        if self.style.projections == "packed":
            packed = self.op(
                "Reshape", self.linear(x, outputs=3 * WIDTH), self.with_batch(x, TOKENS, 3, HEADS, -1)
            )
            parts = self.op("Split", self.op("Transpose", packed, perm=[2, 0, 3, 1, 4]), [1, 1, 1], outputs=3)
            return [self.op("Squeeze", part, [0]) for part in parts]
        if self.style.projections == "tokens first":
            packed = self.linear(self.op("Transpose", x, perm=[1, 0, 2]), outputs=3 * WIDTH)
            packed = self.op(
                "Transpose", self.op("Reshape", packed, [TOKENS, -1, 3, WIDTH]), perm=[2, 0, 1, 3]
            )
            parts = (self.op("Reshape", self.op("Gather", packed, i), [TOKENS, -1, DEPTH]) for i in range(3))
            stacks = (self.op("Transpose", part, perm=[1, 0, 2]) for part in parts)
            return [self.op("Reshape", stack, [-1, HEADS, TOKENS, DEPTH]) for stack in stacks]
        split = (self.op("Reshape", self.linear(x), self.with_batch(x, TOKENS, -1, DEPTH)) for _ in range(3))
        return [self.op("Transpose", each, perm=[0, 2, 1, 3]) for each in split]

    def mixed(self, x):
        style, (query, key, value) = self.style, self.projections(x)
        if style.attention == "node":
            return self.op("Attention", query, key, value, *([self.seen(x)] if style.mask else []))
        by_head = [-1, HEADS, TOKENS, TOKENS]
        if style.attention == "stacked":
            query, key, value = (
                self.op("Reshape", each, [-1, TOKENS, DEPTH]) for each in (query, key, value)
            )
            scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 2, 1]))
            scores = self.masked(self.op("Reshape", scores, by_head), x)
            weights = self.op("Softmax", self.op("Reshape", scores, [-1, TOKENS, TOKENS]), axis=-1)
            return self.op("Reshape", self.op("MatMul", weights, value), [-1, HEADS, TOKENS, DEPTH])
        if style.attention == "sdpa":
            key = self.op("Transpose", self.op("Reshape", key, [-1, TOKENS, DEPTH]), perm=[0, 2, 1])
            key, root = self.op("Reshape", key, [-1, HEADS, DEPTH, TOKENS]), self.number(DEPTH**-0.25)
            scores = self.op("MatMul", self.op("Mul", query, root), self.op("Mul", key, root))
        else:
            scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 1, 3, 2]))
            scores = self.op("Div", scores, self.number(DEPTH**0.5))
        weights = self.op("Softmax", self.masked(scores, x) if style.mask else scores, axis=-1)
        if style.attention == "sdpa":
            weights = self.op("Where", self.op("IsNaN", weights), self.number(0), weights)
        return self.op("MatMul", weights, value)

    def attention(self, x):
        if self.style.projections != "tokens first":
            mixed = self.op("Transpose", self.mixed(x), perm=[0, 2, 1, 3])
            return self.linear(self.op("Reshape", mixed, self.with_batch(x, TOKENS, -1)))
        rows = self.op("Reshape", self.op("Transpose", self.mixed(x), perm=[2, 0, 1, 3]), [-1, WIDTH])
        rows = self.op("Gemm", rows, self.matrix(WIDTH, WIDTH), self.matrix(WIDTH), transB=1)
        return self.op("Transpose", self.op("Reshape", rows, [TOKENS, -1, WIDTH]), perm=[1, 0, 2])

    def layer(self, x):
        x = self.norm(self.op("Add", self.attention(x), x))
        hidden = self.gelu(self.linear(x, outputs=2 * WIDTH))
        return self.norm(self.op("Add", self.linear(hidden, 2 * WIDTH), x))

    def head(self, x):
        if self.style.head == "first token":
            return self.linear(self.op("Gather", x, 0, axis=1), outputs=3)
        if self.style.head == "mean":
            real = self.op(
                "Cast", self.op("Expand", self.op("Unsqueeze", "mask", [-1]), self.op("Shape", x)), to=1
            )
            total, count = (
                self.op("ReduceSum", each, [1], keepdims=0) for each in (self.op("Mul", x, real), real)
            )
            return self.op("Div", total, self.op("Max", count, 1e-9))
        return x


def text(layers=1, **style):
    """A model from "ids" and "mask"."""
    b = Encoder(Style(**style))
    x = b.embeddings()
    b.input("mask", (b.style.batch, TOKENS), np.int64)
    for _ in range(layers):
        x = b.layer(x)
    return b.model(b.head(x))


def vision(**style):
    """A model from "pixels", cut into patches and given a class token."""
    b = Encoder(Style(mask=None, **style))
    patches = b.conv(b.input("pixels", (b.style.batch, 3, 4, 20)), 3, WIDTH, 4, 4, pads=[0] * 4)
    patches = b.op("Transpose", b.op("Reshape", patches, [0, WIDTH, -1]), perm=[0, 2, 1])
    token = b.op("Expand", b.matrix(1, 1, WIDTH), b.with_batch(patches, 1, 1))
    x = b.op("Add", b.op("Concat", token, patches, axis=1), b.matrix(1, TOKENS, WIDTH))
    return b.model(b.head(b.layer(x)))


def sentences(count=3, seed=0):
    """The first is padded, and the second is nothing but padding."""
    ids = np.random.default_rng(seed).integers(-WORDS, WORDS, (count, TOKENS))
    mask = np.ones_like(ids)
    mask[0, 4:] = mask[1:2] = 0
    return {"ids": np.where(mask, ids, 1), "mask": mask}


def padded(count, seed=0):
    """Sentences of three tokens or more, padded with token 1."""
    random = np.random.default_rng(seed)
    mask = np.arange(TOKENS) < random.integers(3, TOKENS + 1, (count, 1))
    ids = random.permuted(np.tile(np.arange(3, WORDS), (count, 1)), axis=1)[:, :TOKENS]
    return {"ids": np.where(mask, ids, 1), "mask": np.int64(mask)}
