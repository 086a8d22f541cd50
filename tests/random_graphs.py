"""Graphs that nobody would write: any mix of operators, axis orders and odd sizes."""

import functools
import math

import numpy as np

from tests import models

_MOST_ELEMENTS = 4000
_REDUCTIONS = ["Mean", "Mean", "Max", "Min", "Sum", "L1", "L2", "SumSquare", "LogSumExp"]
_COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


def random_model(seed, steps=12, unsupported=False):
    """A model of about that many nodes, with some inner values as outputs. Odd seeds have a free batch."""
    graph = _Graph(seed, unsupported)
    for _ in range(steps):
        graph.grow()
    *inner, last = [*graph.shapes][1:]
    return graph.b.model(*(name for name in inner if graph.random.random() < 0.2), last)


@functools.cache
def random_free_model(seed, steps=10):
    """A model with a free batch and free sides, and random inputs of three shapes that it takes."""
    graph = _FreeGraph(seed)
    while len(graph.shapes) <= steps:
        graph.grow()
    *inner, last = [*graph.shapes][1:]
    return graph.b.model(*(name for name in inner if graph.random.random() < 0.2), last), graph.samples


def random_sampling_model(seed, free):
    """RoiAlign, DeformConv or STFT among a few other nodes, and inputs for it. Its sides may be `free`."""
    graph = _FreeGraph(seed) if free else _Graph(seed, unsupported=False)
    graph.b.opsets[""] = 21  # the last in which ONNX Runtime has RoiAlign
    for _ in range(2):
        graph.grow()
    step = [graph.roi_align, graph.deformed, graph.spectrogram][seed % 3]
    images = [name for name, shape in graph.shapes.items() if len(shape) == 4]
    for sample in graph.samples if free else ():  # a free side may have become the channels
        images = [x for x in images if models.run(graph.b.model(x), sample)[x].shape[1] == graph.shapes[x][1]]
    image = images[-1] if images else graph.b.op("ReduceMax", "x", [2], keepdims=0)
    graph.record(image)
    sampled = step(image, graph.shapes[image])
    graph.shapes.clear()  # so that the later nodes follow from it
    graph.record(sampled)
    for _ in range(3):
        graph.grow()
    model = graph.b.model(*dict.fromkeys([sampled, [*graph.shapes][-1]]))
    return model, graph.samples if free else [models.feeds(model, batch=3)]


class _Graph:
    """Each step takes a value and its shape at batch 1, and returns a new value. All are continuous."""

    def __init__(self, seed, unsupported):
        self.b = models.Builder(seed, opset=22)
        self.random, self.unsupported = self.b.random, unsupported
        self.batched = seed % 2  # also the number of leading axes that must stay as they are
        shape = (
            self.pick([1, 2]),
            self.pick([1, 3, 4, 16]),
            *self.random.choice([1, 2, 4, 5, 6], 2).tolist(),
            *[3] * (seed % 6 == 5),  # a volume
        )
        self.b.input("x", ("batch", *shape[1:]) if self.batched else shape)
        self.shapes = {"x": (1, *shape[1:]) if self.batched else shape}
        self.weights = {}

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def axis(self, shape):
        return self.pick(range(self.batched, len(shape)))

    def weight(self, *shape):
        """Nodes that need the same shape share one."""
        if shape not in self.weights:
            self.weights[shape] = self.b.weight(*shape, scale=max(math.prod(shape[1:]), 4) ** -0.5)
        return self.weights[shape]

    def grow(self):
        x = self.pick([*self.shapes][-3:])
        self.record(self.pick(self.steps(self.shapes[x]))(x, self.shapes[x]))

    def record(self, y):
        model = self.b.model(y)
        self.shapes[y] = models.run(model, models.feeds(model, batch=1))[y].shape

    def steps(self, shape):
        steps = [self.unary, self.binary, self.binary, self.transpose, self.reshape, self.product]
        steps += [self.slice, self.split, self.reduce, self.normalize, self.top_k, self.general, self.general]
        steps += [self.host] if self.unsupported else []
        steps += [self.conv, self.conv, self.conv, self.pool] if len(shape) in (3, 4, 5) else []
        if math.prod(shape) < _MOST_ELEMENTS / 4:
            steps += [self.concat, self.concat, self.pad, self.gather]
            steps += [self.attend] if len(shape) > 1 + self.batched and shape[-2] < 30 else []
            steps += [self.transposed_conv, self.resize] if len(shape) in (4, 5) else []
            steps += [self.grid_sample, self.given_weights] if len(shape) == 4 else []
            steps += [self.transform] if 2 <= len(shape) < 5 else []
        return steps + ([self.recurrent] * 2 if len(shape) == 3 and shape[1] < 30 else [])

    def host(self, x, shape):
        return self.b.op("Dropout", x, 0.0, True)

    def general(self, x, shape):
        """Operators of the general kernel. No index depends on how a float was rounded."""
        b, axis, last = self.b, self.axis(shape), len(shape) - 1
        ones = b.op("Cast", b.op("Equal", x, x), to=7)
        large = b.op("Mul", b.op("CumSum", ones, axis), 2**40 + 7)
        places = b.op("Sub", b.op("Mod", large, 2 * shape[axis]), shape[axis])
        match self.pick(range(7)):
            case 0:
                return b.op("CumSum", x, axis, reverse=self.pick([0, 1]), exclusive=self.pick([0, 1]))
            case 1:
                return b.op("GatherElements", x, places, axis=axis)
            case 2:
                return b.op("ScatterElements", x, places, b.op("Tanh", x), axis=axis, reduction="max")
            case 3 if last > self.batched:
                return b.op("Trilu", x, self.pick([-1, 0, 1]), upper=self.pick([0, 1]))
            case 4:
                return b.op("Cast", b.op("Tanh", b.op("Cast", x, to=11)), to=1)
            case 5:
                return b.op("Mul", x, b.op("Cast", b.op("Sign", b.op("Cast", large, to=3)), to=1))
        return b.op("Sub", x, b.op("ReduceMax", x, keepdims=0))

    def unary(self, x, shape):
        op = self.pick(["Relu", "Relu", "Tanh", "Sigmoid", "HardSwish", "Neg", "Identity", "Atan", "Where"])
        if op == "Where":
            return self.b.op(op, self.b.op("Greater", x, 0.0), x, self.b.op("Tanh", x))
        return self.b.op(op, x)

    def binary(self, x, shape):
        if self.random.random() < 0.4:
            sizes = [self.pick([1, size]) for size in shape[self.batched :]]
            other = self.weight(*sizes[self.random.integers(len(sizes) + 1) :])
        else:
            other = self.pick([name for name, its in self.shapes.items() if self.compatible(shape, its)])
        return self.b.op(
            self.pick(["Add", "Sub", "Mul", "Max"]), *self.random.permutation([x, other]).tolist()
        )

    def compatible(self, left, right):
        if self.batched and (len(left), left[0]) != (len(right), right[0]):
            return False
        fits = all(a == b or 1 in (a, b) for a, b in zip(left[::-1], right[::-1], strict=False))
        return left == right or (fits and math.prod(np.broadcast_shapes(left, right)) < _MOST_ELEMENTS)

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
        if len(shape) > 1 + self.batched and self.random.random() < 0.3:
            return self.b.op("MatMul", self.weight(3, shape[-2]), x)
        return self.b.op("MatMul", x, self.weight(shape[-1], self.pick([1, 3, min(shape[-1], 16)])))

    def attend(self, x, shape):
        x, last = self.b.op("Tanh", x), len(shape) - 1
        keys = self.b.op("Transpose", x, perm=[*range(last - 1), last, last - 1])
        return self.b.op("MatMul", self.b.op("Softmax", self.b.op("MatMul", x, keys)), x)

    def recurrent(self, x, shape):
        (op, gates), units = self.pick([("LSTM", 4), ("GRU", 3), ("RNN", 1)]), self.pick([1, 3, 16])
        direction, count = self.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
        weights = (self.weight(count, gates * units, size) for size in (shape[2], units))
        x = self.b.op("Transpose", x, perm=[1, 0, 2])
        y = self.b.op(op, x, *weights, hidden_size=units, direction=direction)
        return self.b.op("Transpose", y, perm=[2, 0, 1, 3])

    def grid_sample(self, x, shape):
        pairs = self.b.op("Conv", self.b.op("Tanh", x), self.weight(2, shape[1], 1, 1))
        grid = self.b.op("Transpose", self.b.op("Mul", pairs, 0.3), perm=[0, 2, 3, 1])
        padding = self.pick(["zeros", "border", "reflection"])
        return self.b.op("GridSample", x, grid, padding_mode=padding, align_corners=self.pick([0, 1]))

    def roi_align(self, x, shape):
        """A box in each sample, which moves with the data."""
        b, side = self.b, min(shape[2:])
        means = b.op("ReduceMean", b.op("Tanh", x), [2, 3], keepdims=0)
        shifts = b.op("Tanh", b.op("MatMul", means, self.weight(shape[1], 4)))
        boxes = b.op("Add", b.op("Mul", shifts, side / 5), [side / 4, side / 4, side * 0.75, side * 0.75])
        first = b.op("ReduceMax", means, [1], keepdims=0)
        samples = b.op("CumSum", b.op("Cast", b.op("Equal", first, first), to=7), 0, exclusive=1)
        bins = {"output_height": self.pick([1, 3]), "output_width": 2, "sampling_ratio": self.pick([1, 2])}
        return b.op("RoiAlign", x, boxes, samples, mode=self.pick(["avg", "max"]), **bins)

    def deformed(self, x, shape):
        b, size, bounded = self.b, self.pick([1, 3]), self.b.op("Tanh", x)
        offsets, gates = (b.op("Conv", bounded, self.weight(n * size**2, shape[1], 1, 1)) for n in (2, 1))
        mask = [b.op("Sigmoid", gates)] * self.pick([0, 1])
        weights = self.weight(3, shape[1], size, size), offsets, self.weight(3)
        return b.op("DeformConv", x, *weights, *mask, pads=[size // 2] * 4)

    def spectrogram(self, x, shape):
        length, signal = min(self.pick([2, 5, 6]), math.prod(shape[1:])), self.b.op("Reshape", x, [0, -1, 1])
        frames = self.pick([length // 2 + 1, length]), self.weight(length), length
        return self.b.op("Add", self.b.op("STFT", signal, *frames, onesided=self.pick([0, 1])), 0.37)

    def given_weights(self, x, shape):
        gain = self.b.op("Sigmoid", self.b.op("ReduceMean", x, [0, 2, 3]))
        weight = self.b.op("Mul", self.weight(self.pick([3, 8]), shape[1], 3, 3), gain)
        return self.b.op("Conv", x, weight, pads=[1] * 4)

    def transform(self, x, shape):
        spectrum = self.b.op("DFT", self.b.op("Unsqueeze", x, [-1]), "", self.axis(shape))
        return self.b.op("Add", spectrum, 0.37)  # or a comparison would see the sign of a rounding error

    def conv(self, x, shape):
        kernel = [self.pick([1, 3]) for _ in shape[2:]]
        group, filters = self.pick([(1, 3), (1, 16), (1, min(shape[1], 32)), (shape[1], shape[1])])
        weights = self.weight(filters, shape[1] // group, *kernel), self.weight(filters)
        strides, pads = [self.pick([1, 1, 2])] * len(kernel), [size // 2 for size in kernel] * 2
        return self.b.op("Conv", x, *weights, group=group, strides=strides, pads=pads)

    def transposed_conv(self, x, shape):
        size, pad = self.pick([(2, 0), (3, 1), (4, 1)])
        weight = self.weight(shape[1], self.pick([3, 16]), *[size] * (len(shape) - 2))
        strides = [2, *(self.pick([1, 2]) for _ in shape[3:])]
        return self.b.op("ConvTranspose", x, weight, strides=strides, pads=[pad] * 2 * len(strides))

    def pool(self, x, shape):
        rank, op = len(shape) - 2, self.pick(["MaxPool", "AveragePool", "GlobalAveragePool"])
        window = {} if "Global" in op else {"kernel_shape": [3] * rank, "pads": [1, 1] * rank}
        return self.b.op(op, x, **window)

    def reduce(self, x, shape):
        axes = sorted({self.axis(shape), self.axis(shape)})
        keep = self.pick([0, 1]) if len(shape) - len(axes) > self.batched else 1
        return self.b.op(f"Reduce{self.pick(_REDUCTIONS)}", x, axes, keepdims=keep)

    def top_k(self, x, shape):
        axis = self.axis(shape)
        k = self.pick(range(1, min(shape[axis], 4) + 1))
        few_rows = math.prod(shape) <= 12 * shape[axis]  # the interpreter takes long over each
        return self.b.op("TopK", x, [k], axis=axis, outputs=2)[0] if few_rows else self.unary(x, shape)

    def normalize(self, x, shape):
        # The large epsilon keeps equal values from becoming amplified rounding errors.
        op, axis = self.pick(["Softmax", "LogSoftmax", "Layer", "Instance"]), self.axis(shape)
        if op == "Instance" and len(shape) > 2:
            return self.b.op("InstanceNormalization", x, *[self.weight(shape[1])] * 2, epsilon=0.1)
        if op == "Layer":
            return self.b.op(
                "LayerNormalization", x, *[self.weight(*shape[axis:])] * 2, axis=axis, epsilon=0.1
            )
        return self.b.op("Softmax" if op == "Instance" else op, x, axis=axis)

    def concat(self, x, shape):
        axis = self.pick([min(1, len(shape) - 1), self.axis(shape)])

        def rest(its):
            return len(its), its[:axis], its[axis + 1 :]

        others = [name for name, its in self.shapes.items() if rest(its) == rest(shape)]
        others += [] if self.batched else [self.weight(*shape)]
        return self.b.op("Concat", self.pick(others), x, *[self.pick(others)] * self.pick([0, 1]), axis=axis)

    def split(self, x, shape):
        axis = self.pick([min(1, len(shape) - 1), self.axis(shape)])
        if shape[axis] == 1:
            return self.unary(x, shape)
        half = shape[axis] // 2
        return self.pick(self.b.op("Split", x, [half, shape[axis] - half], axis=axis, outputs=2))

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 2, -1, -2])
        return self.b.op("Slice", x, [self.pick(range(shape[axis]))], [step * 10**6], [axis], [step])

    def pad(self, x, shape):
        axis = self.axis(shape)
        mode = self.pick(["constant", "edge", "reflect"] if shape[axis] > 2 else ["constant", "edge"])
        return self.b.op("Pad", x, [self.pick([0, 1]), 2], self.pick([0.0, 0.5]), [axis], mode=mode)

    def gather(self, x, shape):
        axis = self.axis(shape)
        sizes = self.pick([(3,), (2, 2) if len(shape) < 5 else (2,), () if len(shape) > 2 else (1,)])
        return self.b.op("Gather", x, self.random.integers(-shape[axis], shape[axis], sizes), axis=axis)

    def resize(self, x, shape):
        mode, coordinates = self.pick(["nearest", "linear", "cubic"]), self.pick(_COORDINATES)
        scales = [1.0, 1.0, 2.0, self.pick([1.0, 1.5, 2.0]), 2.0][: len(shape)]
        mode = "linear" if mode == "cubic" and len(shape) == 5 else mode
        return self.b.op("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=coordinates)


class _FreeGraph(_Graph):
    """Shapes are those for the first sample. A step is undone unless it works for all samples."""

    def __init__(self, seed):
        super().__init__(2 * seed + 1, unsupported=False)
        channels = self.shapes["x"][1]
        self.b.inputs.clear()
        sides, end = (("depth", "height", "width"), 7) if seed % 6 == 5 else (("height", "width"), 12)
        self.b.input("x", ("batch", channels, *sides))
        shapes = [(n, channels, *self.random.choice(range(3, end), len(sides), False)) for n in (1, 3, 2)]
        self.samples = [{"x": self.random.normal(size=shape).astype(np.float32)} for shape in shapes]
        self.shapes = {"x": self.samples[0]["x"].shape}

    def grow(self):
        count, x = len(self.b.nodes), self.pick([*self.shapes][-3:])
        y = self.pick(self.steps(self.shapes[x]))(x, self.shapes[x])
        try:
            results = [models.run(self.b.model(y), sample, log_level=4)[y] for sample in self.samples]
        except Exception:  # ONNX Runtime's errors have no base of their own
            results = []
        if results and all(0 < result.size < 4 * _MOST_ELEMENTS for result in results):
            self.shapes[y] = results[0].shape
        else:
            del self.b.nodes[count:]

    def record(self, y):
        self.shapes[y] = models.run(self.b.model(y), self.samples[0])[y].shape

    def steps(self, shape):
        images = [self.strided, self.strided, self.resize_like] if len(shape) == 4 else []
        return [*super().steps(shape), *images, self.add_positions]

    def reshape(self, x, shape):
        kept = self.pick(range(1, len(shape) + 1))
        return self.b.op("Reshape", x, [0] * min(kept, 3) + [-1])

    def strided(self, x, shape):
        size, stride = self.pick([(2, 2), (3, 2), (3, 3)])
        if self.random.random() < 0.5:
            padding = self.pick(["VALID", "SAME_UPPER", "SAME_LOWER"])
            return self.b.conv(x, shape[1], 4, size, stride, auto_pad=padding)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "ceil_mode": self.pick([0, 1])}
        return self.b.op(self.pick(["MaxPool", "AveragePool"]), x, pads=[size // 3] * 4, **window)

    def resize_like(self, x, shape):
        sizes = self.b.op("Concat", self.b.op("Shape", x, end=2), self.b.op("Shape", "x", start=2), axis=0)
        return self.b.op("Resize", x, "", "", sizes, mode="linear")

    def add_positions(self, x, shape):
        size = self.b.op("Gather", self.b.op("Shape", x), len(shape) - 1)
        positions = self.b.op("Cast", self.b.op("Range", 0, size, 1), to=1)
        return self.b.op("Add", x, self.b.op("Sin", positions))
