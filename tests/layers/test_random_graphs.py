"""Lowering and fusion on graphs that nobody would write: any mix of operators, orders and shapes."""

import math

import numpy as np
import pytest

from tests import models
from tests.layers.checks import checked, every_value


class RandomGraph:
    def __init__(self, seed):
        self.b = models.Builder(seed, opset=22)
        self.random = self.b.random
        self.batched = seed % 2  # also the number of leading axes that must stay as they are
        shape = tuple(int(size) for size in self.random.choice([1, 2, 3, 4, 6], 4))
        self.b.input("x", ("batch", *shape[1:]) if self.batched else shape)
        self.shapes = {"x": (1, *shape[1:]) if self.batched else shape}

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def grow(self):
        x = self.pick([*self.shapes][-3:])
        steps = [self.unary, self.binary, self.binary, self.transpose, self.reshape, self.product]
        steps += [self.conv, self.conv, self.pool] if len(self.shapes[x]) in (3, 4) else []
        y = self.pick(steps)(x, self.shapes[x])
        model = self.b.model(y)
        self.shapes[y] = every_value(model, models.feeds(model, batch=1))[y].shape

    def unary(self, x, shape):
        return self.b.op(self.pick(["Relu", "Tanh", "Sigmoid", "HardSwish", "Neg", "Identity"]), x)

    def binary(self, x, shape):
        if self.random.random() < 0.4:
            sizes = [self.pick([1, size]) for size in shape[self.batched :]]
            other = self.b.weight(*sizes[self.random.integers(len(sizes) + 1) :])
        else:
            other = self.pick([name for name, its in self.shapes.items() if self.compatible(shape, its)])
        return self.b.op(
            self.pick(["Add", "Sub", "Mul", "Max"]), *self.random.permutation([x, other]).tolist()
        )

    def compatible(self, left, right):
        if self.batched and (len(left), left[0]) != (len(right), right[0]):
            return False
        pairs = list(zip(left[::-1], right[::-1], strict=False))
        return (
            all(a == b or 1 in (a, b) for a, b in pairs)
            and math.prod(np.broadcast_shapes(left, right)) < 5000
        )

    def transpose(self, x, shape):
        rest = self.random.permutation(range(self.batched, len(shape))).tolist()
        return self.b.op("Transpose", x, perm=[0] * self.batched + rest)

    def reshape(self, x, shape):
        sizes, left = [], math.prod(shape)
        for _ in range(self.random.integers(self.batched, 5)):
            sizes.insert(0, self.pick([size for size in (*shape, 1, 2, left) if left % size == 0]))
            left //= sizes[0]
        return self.b.op("Reshape", x, [-1, *sizes])

    def product(self, x, shape):
        return self.b.op("MatMul", x, self.b.weight(shape[-1], self.pick([1, 3, shape[-1]]), scale=0.3))

    def conv(self, x, shape):
        kernel = tuple(self.pick([1, 3]) for _ in shape[2:])
        group, filters = self.pick([(1, 3), (1, shape[1]), (shape[1], shape[1])])
        return self.b.conv(x, shape[1], filters, kernel, self.pick([1, 1, 2]), group=group)

    def pool(self, x, shape):
        rank = len(shape) - 2
        if self.random.random() < 0.5:
            return self.b.op(
                self.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[3] * rank, pads=[1, 1] * rank
            )
        kept = self.pick(range(1, len(shape)))
        axes = [axis for axis in range(1, len(shape)) if axis != kept]
        return self.b.op("ReduceMean", x, axes, keepdims=self.pick([0, 1]))


@pytest.mark.parametrize("seed", range(120))
def test_a_random_graph_computes_what_onnx_runtime_does(seed):
    graph = RandomGraph(seed)
    for _ in range(14):
        graph.grow()
    *inner, last = [*graph.shapes][1:]
    outputs = [name for name in inner if graph.random.random() < 0.2]
    checked(graph.b.model(*outputs, last), side_inputs=seed % 5 > 0, tolerance=2e-4)
