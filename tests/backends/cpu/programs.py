"""Programs of integer layers with int8 ports, so that each layer is one kernel and its every bit is seen."""

from dataclasses import replace

import numpy as np

from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT
from tensorgraft.ir.layer import Conv, Window
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, INT8
from tensorgraft.shapes.dim import shape_at
from tests.backends.cuda import programs
from tests.sizes import batched


class Builder(programs.Builder):
    """With `bell`, most weights are small, as trained ones are, and x86 multiplies bytes without VNNI."""

    def __init__(self, *, bell=True, seed=0):
        super().__init__(INT8)
        self.bell, self.random = bell, np.random.default_rng(seed)

    def input(self, *shape, zero_points=True):
        self.inputs.append(self.tensor((1, *shape), zero_points=zero_points))
        return self.inputs[-1]

    def conv(self, x, channels, window=Window(), groups=1, epilogue=RESULT, **output):  # noqa: B008
        name = super().conv(x, channels, window, groups, epilogue, **output)
        layer = self.layers[-1]
        weight = layer.weight.reshape(channels, -1, *layer.weight.shape[-2:])
        if self.bell:
            rare = self.random.random(weight.shape) < 0.01
            weight = np.where(rare, self.random.choice(np.int8([-128, -127, 127]), weight.shape), weight // 4)
        self.layers[-1] = replace(layer, weight=weight, scale=layer.scale * (60 if self.bell else 20))
        return name

    def sums(self, x, weight, window=Window(), groups=1):  # noqa: B008
        """A convolution that stores its accumulators as they are, in float32."""
        count = len(weight)
        fields = {"weight": weight, "bias": np.zeros(count, np.float32), "scale": np.ones(count, np.float32)}
        return self.add(
            Conv, self.slid(x, window, count), FLOAT32, input=x, window=window, groups=groups, **fields
        )

    def slid(self, x, w, channels, overhang=0):
        sizes = []
        for axis, size in enumerate(w.over(self.tensors[x])[1:-1]):
            padded = (size - 1) * w.spread[axis] + 1 + w.before[axis] + w.after[axis] + overhang
            sizes.append((padded - (w.size[axis] - 1) * w.dilation[axis] - 1) // w.stride[axis] + 1)
        return 1, *sizes, channels

    def program(self, *results):
        return batched(Program(self.tensors, tuple(self.layers), tuple(self.inputs), results))


def make(case, **options):
    builder = Builder(**options)
    results = case(builder)
    return builder.program(*(results if isinstance(results, list) else [results]))


def inputs(program, sizes):
    random, tensors = np.random.default_rng(1), [program.tensors[name] for name in program.inputs]
    return [
        reference.encode(random.normal(0, 2, shape_at(tensor.shape, sizes)), tensor) for tensor in tensors
    ]
