"""The CPU backend: each layer on an integer operator of ONNX Runtime where one fits, else in float.

The operators take one scale and one zero point a tensor. Only ratios of scales matter to them, so scales for
each channel cost nothing where a ratio is the same in every channel or can join a convolution's multiplier.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime import movement, windows
from tensorgraft.backends.onnxruntime.encodings import clamped, factors, shifted_bias, uniform
from tensorgraft.backends.onnxruntime.integer_gemm import ONE
from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.simulator import Simulator
from tensorgraft.backends.onnxruntime.stem import Correlation, aligned
from tensorgraft.graph.opset import CONTRIB
from tensorgraft.ir import phases
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Apply, Expression, Load, Result
from tensorgraft.ir.layer import MOST_SUMMED, Concat, Conv, Copy, Layer, Pointwise, Pool, Resample, Window
from tensorgraft.ir.reference import encode
from tensorgraft.ir.tensor import Encoding, Tensor
from tensorgraft.shapes.dim import at_most, ceil_divide, maximum, per_sample

LARGEST_BIAS = 2**30  # leaves the other half of int32 to the sum


class IntegerWriter(Simulator):
    checks_non_finite = True

    def layer(self, layer: Layer) -> Placed:
        output = self.tensors[layer.output]
        if output.encoding is None or self.checks.tests(layer.output):
            return super().layer(layer)
        bounded = clamped(layer.epilogue, output)
        stored = self._integer(layer, bounded.expression)
        if stored is None:
            return super().layer(layer)
        stored = stored.reshaped(output.shape, self.emit)
        for op, bound, limit in (("Max", bounded.low, -128), ("Min", bounded.high, 127)):
            if (bound != limit).any():
                stored = self.by_channel(op, stored, _unsigned(bound))
        return stored

    def conv(self, layer: Conv) -> Placed:
        return self.integer_gemm(layer) or super().conv(layer)

    def pool(self, layer: Pool) -> Placed:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        zero, pixels = self._single_zero(source), source.image[1] * source.image[2]
        if (
            zero is None
            or layer.kind == "max"
            or not windows.is_global(layer, source)
            or not at_most(pixels, MOST_SUMMED)
        ):
            return super().pool(layer)
        rows = self.stored[layer.input].reshaped((source.image[0], pixels, source.channels), self.emit)
        sums = self.gemm.column_sums(rows.to(Layout.NHWC, self.emit), pixels, zero)
        mean = self.emit("Div", self.emit("Mul", sums, _encoding(source).scale), self.emit.number(pixels))
        return Placed(mean, (source.image[0], 1, output.channels))

    def by_channel(self, op: str, placed: Placed, vector: NDArray[Any] | None) -> Placed:
        if vector is not None and _short_runs(placed):
            row = self.emit("Expand", vector, self.emit.sizes(*placed.shape[2:]))
            return placed.then(self.emit, op, row)
        return super().by_channel(op, placed, vector)

    def _integer(self, layer: Layer, expression: Expression) -> Placed | None:
        """A layer that stores int8, with `expression` for its epilogue, if there is a quick way."""
        output = self.tensors[layer.output]
        from_int8 = all(self.tensors[name].encoding for name in layer.reads)
        match layer, expression:
            case Conv(window=Window(transposed=False)) as conv, Result() if from_int8:
                return self._integer_conv(conv, output)
            case Conv(groups=1) as conv, Result() if from_int8:
                return self._transposed_conv(conv)
            case Concat() as concat, _ if from_int8:
                return self._concat(concat)
            case Resample(selects=True) as resample, Result() if from_int8:
                return self._resample(resample)
            case Pool(kind="max") as pool, Result() if from_int8:
                return self._max_pool(pool)
            case Copy() as copy, Result() if from_int8:
                return self._copy(copy)
            case Pointwise(), Apply("Add" | "Mul" as op, (Load(first), Load(second))) if from_int8:
                stored = self._binary(op, first, second, output)
                return stored or (self._gated(first, second, output) if op == "Mul" else None)
            case Pointwise(), Apply("Mul", (Load(first), Load(second))):
                return self._gated(first, second, output)
            case Pointwise(), Load(name) if from_int8 and self.tensors[name].shape == output.shape:
                return self.stored[name] if _same_encoding(self.tensors[name], output) else None
        return None

    def _integer_conv(self, layer: Conv, output: Tensor) -> Placed | None:
        source = self.tensors[layer.input]
        before, after = factors(_encoding(source)), factors(_encoding(output))
        if layer.scale is None or (layer.window.padded and before.shift is not None):
            return None
        multiplier = layer.scale / _encoding(output).scale
        steps = (
            shifted_bias(layer, before.shift) / _encoding(output).scale + _encoding(output).zero - after.zero
        )
        with np.errstate(all="ignore"):
            bias = np.rint(steps / multiplier)
        # The bias is a whole number of products, which must be fine enough to express it.
        if not ((abs(bias) <= LARGEST_BIAS) & (abs(bias * multiplier - steps) <= 0.5)).all():
            return None
        window = layer.window
        image = self.stored[layer.input].reshaped(window.over(source), self.emit)
        sums = Correlation(image, window.unfolded(layer.weight), window)
        *lines, width, channels = window.over(output)
        if layer.groups == 1:
            sums = aligned(sums, width, self.emit)
        cells = replace(output, shape=(*lines, width // sums.pixels, channels * sums.pixels))
        value = self.gemm.conv(
            sums.image.to(Layout.NHWC, self.emit),
            self.zero_point(before.zero),
            sums.weight,
            np.tile(bias.astype(np.int32), sums.pixels),
            np.tile(multiplier, sums.pixels),
            self.zero_point(after.zero),
            group=layer.groups,
            **windows.attributes(sums.window, sums.image.shape, cells),
        )
        return Placed(value, cells.shape).reshaped(window.over(output), self.emit)

    def _transposed_conv(self, layer: Conv) -> Placed | None:
        """A plain convolution gives the pixels of a cell as channels, which are then spread out."""
        output, split, spread = self.tensors[layer.output], phases.split(layer), layer.window.spread
        if layer.scale is None or min(split.window.before) < 0:
            return None
        source, axes = self.tensors[layer.input], range(len(spread))
        old, new = layer.window.over(source), layer.window.over(output)
        # At least the steps that fit in the image, since Conv cannot stop short of those.
        fitting = [old[1 + a] + split.window.before[a] - split.window.size[a] + 1 for a in axes]
        needed = [ceil_divide(split.shift[a] + new[1 + a], spread[a]) for a in axes]
        vectors: list[NDArray[Any]] = [
            layer.bias,
            layer.scale,
            _encoding(output).scale,
            _encoding(output).zero,
        ]
        bias, scale, steps, zero = (np.tile(vector, math.prod(spread)) for vector in vectors)
        weight = split.weight.reshape(-1, *split.weight.shape[2:])
        plain = replace(layer, weight=weight, bias=bias, scale=scale, window=split.window)
        grid = replace(
            output,
            shape=(new[0], *map(maximum, fitting, needed), len(bias)),
            encoding=Encoding(steps, zero),
        )
        if self._single_zero(source) is None or not (cells := self._integer_conv(plain, grid)):
            return None
        return movement.from_cells(self.emit, cells, spread, split.shift, new)

    def _concat(self, layer: Concat) -> Placed | None:
        output, parts = self.tensors[layer.output], [_encoding(self.tensors[name]) for name in layer.inputs]
        if layer.axis == len(output.shape) - 1:
            parts = [
                Encoding(np.concatenate([p.scale for p in parts]), np.concatenate([p.zero for p in parts]))
            ]
        if not all(_same(part, _encoding(output)) for part in parts):
            return None
        return movement.concat(self.emit, [self.stored[name] for name in layer.inputs], layer.axis)

    def _resample(self, layer: Resample) -> Placed | None:
        source, output, last = (
            _encoding(self.tensors[layer.input]),
            self.tensors[layer.output],
            layer.axes[-1],
        )
        if not isinstance(last, Taps | None):
            return None
        channels = slice(None) if last is None else last.index[:, 0]
        fill = _unsigned(encode(np.array([layer.fill]), output))
        if not _same(Encoding(source.scale[channels], source.zero[channels]), _encoding(output)) or (
            layer.fills and not uniform(fill)
        ):
            return None
        return movement.resample(self.emit, self.stored[layer.input], layer.axes, fill[0], output.shape)

    def _max_pool(self, layer: Pool) -> Placed | None:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        fits = windows.is_global(layer, source) or windows.fits_pool_operator(layer, source, output)
        if not _same_encoding(source, output) or not fits:
            return None
        image = self.image(self.stored[layer.input], layer.window.over(source), Layout.NHWC)
        if windows.is_global(layer, source):
            highest = self.emit.reduce("ReduceMax", self.emit.reduce("ReduceMax", image, 1), 2)
            return Placed(highest, output.image)
        window = windows.attributes(layer.window, layer.window.over(source), output)
        return Placed(self.emit("NhwcMaxPool", image, domain=CONTRIB, **window), layer.window.over(output))

    def _copy(self, layer: Copy) -> Placed | None:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        keeps_channels = layer.order[-1] == len(layer.order) - 1 and source.channels == output.channels
        parts = factors(_encoding(source))
        if not _same_encoding(source, output) or not (keeps_channels or parts.profile is None):
            return None
        return self.stored[layer.input].permuted(layer.order, self.emit)

    def _binary(self, op: str, first: str, second: str, output: Tensor) -> Placed | None:
        a, b = self.tensors[first], self.tensors[second]
        ratio_a, ratio_b = (_encoding(tensor).scale / _encoding(output).scale for tensor in (a, b))
        if op == "Mul":
            ratio_a, ratio_b = ratio_a * _encoding(b).scale, np.ones(1, np.float32)
        zero_a, zero_b, zero = map(self._single_zero, (a, b, output))
        whole = all(size in pair for size, *pair in zip(output.shape, a.shape, b.shape, strict=True))
        if not (whole and uniform(ratio_a) and uniform(ratio_b)) or None in (zero_a, zero_b, zero):
            return None
        x, y = (self.stored[name].to(Layout.NHWC, self.emit) for name in (first, second))
        operands = (x, ratio_a[0], zero_a, y, ratio_b[0], zero_b, ONE, zero)
        return Placed(self.emit(f"QLinear{op}", *operands, domain=CONTRIB), output.shape)

    def _gated(self, first: str, second: str, output: Tensor) -> Placed | None:
        """An int8 tensor times a small one. The scales go into the small one, which saves two passes."""
        gate, name = sorted((first, second), key=lambda name: per_sample(self.tensors[name].rows))
        source = self.tensors[name]
        zero, output_zero = self._single_zero(source), self._single_zero(output)
        if source.shape != output.shape or zero is None or output_zero is None:
            return None
        small = self.real(gate)
        ratio = self.emit(
            "Mul", small.to(Layout.NHWC, self.emit), _encoding(source).scale / _encoding(output).scale
        )
        steps = Placed(self.stored[name].to(Layout.NHWC, self.emit), source.shape)
        if _short_runs(steps):
            ratio = self.emit("Expand", ratio, self.emit.sizes(*output.shape[2:]))
        steps = steps.then(self.emit, "DequantizeLinear", ONE, zero).then(self.emit, "Mul", ratio)
        return steps.then(self.emit, "QuantizeLinear", ONE, output_zero)

    def _single_zero(self, tensor: Tensor) -> np.generic | None:
        parts = tensor.encoding and factors(tensor.encoding)
        return self.zero_point(parts.zero) if parts and parts.shift is None else None


def _short_runs(placed: Placed) -> bool:
    """ONNX Runtime broadcasts slowly over a short last axis, and quickly over a whole row of an image."""
    return placed.layout is Layout.NHWC and len(placed.shape) == 4 and at_most(placed.shape[3], 1023)


def _encoding(tensor: Tensor) -> Encoding:
    assert tensor.encoding is not None
    return tensor.encoding


def _same_encoding(first: Tensor, second: Tensor) -> bool:
    return _same(_encoding(first), _encoding(second))


def _same(a: Encoding, b: Encoding) -> bool:
    channels = max(len(a.scale), len(b.scale))
    pairs = ((a.scale, b.scale), (a.zero, b.zero))
    return all(np.array_equal(np.resize(x, channels), np.resize(y, channels)) for x, y in pairs)


def _unsigned(stored: NDArray[np.int8]) -> NDArray[np.uint8]:
    return stored.view(np.uint8) ^ np.uint8(128)
