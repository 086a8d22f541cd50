"""The CPU backend: each layer on an integer operator of ONNX Runtime where one fits, else in float.

The operators take one scale and one zero point a tensor. Only ratios of scales matter to them, so scales for
each channel cost nothing where a ratio is the same in every channel or can join a convolution's multiplier.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.cpu import windows
from tensorgraft.backends.cpu.layout import Layout, Placed
from tensorgraft.backends.cpu.nodes import CONTRIB
from tensorgraft.backends.cpu.products import ONE, Products
from tensorgraft.backends.cpu.stem import Correlation, aligned
from tensorgraft.backends.cpu.steps import clamped, factors, shifted_bias, uniform
from tensorgraft.backends.cpu.writer import Writer
from tensorgraft.layers import reference
from tensorgraft.layers.expression import Apply, Constant, Expression, Load, Result, walk
from tensorgraft.layers.layer import Conv, Copy, Layer, Pool
from tensorgraft.layers.tensor import Encoding, Tensor

LARGEST_BIAS = 2**30  # leaves the other half of int32 to the sum


class IntegerWriter(Writer):
    def layer(self, layer: Layer) -> Placed:
        output = self.tensors[layer.output]
        if output.encoding is None or any(self.tensors[name].encoding is None for name in layer.reads):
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
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        if source.encoding is None or layer.scale is None or not windows.is_product(layer):
            return super().conv(layer)
        parts = factors(source.encoding)
        rows = self.stored[layer.input].to(Layout.NHWC, self.emit)
        bias = shifted_bias(layer, parts.shift).astype(np.float32)
        value = self._products.matrix(
            rows, self.zero_point(parts.zero), layer.weight[:, 0, 0].T, layer.scale, bias
        )
        return Placed(value, (*source.shape[:-1], output.channels))

    @cached_property
    def _products(self) -> Products:
        return Products(self.emit)

    def _integer(self, layer: Layer, expression: Expression) -> Placed | None:
        """A layer from int8 to int8, with `expression` for its epilogue, if an operator does that."""
        output = self.tensors[layer.output]
        match layer, expression:
            case Conv() as conv, Result():
                return self._integer_conv(conv)
            case Pool(kind="max") as pool, Result():
                return self._max_pool(pool)
            case Pool() as pool, Result():
                return self._global_average(pool)
            case Copy() as copy, Result():
                return self._copy(copy)
            case Conv() | Pool() | Copy(), _:
                return None
            case _, Apply("Add" | "Mul" as op, (Load(first), Load(second))) if first != second:
                return self._binary(op, first, second, output)
        return self._table(layer, expression)

    def _integer_conv(self, layer: Conv) -> Placed | None:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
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
        sums = Correlation(
            self.stored[layer.input].reshaped(source.image, self.emit), layer.weight, layer.window
        )
        if layer.groups == 1:
            sums = aligned(sums, self.emit)
        value = self._products.conv(
            sums.image.to(Layout.NHWC, self.emit),
            self.zero_point(before.zero),
            sums.weight,
            bias.astype(np.int32),
            multiplier,
            self.zero_point(after.zero),
            group=layer.groups,
            **windows.attributes(sums.window, sums.image.shape, output),
        )
        return Placed(value, output.image)

    def _max_pool(self, layer: Pool) -> Placed | None:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        if not _same_encoding(source, output) or not windows.fits_pool_operator(layer, source, output):
            return None
        image = self.image(self.stored[layer.input], source, Layout.NHWC)
        window = windows.attributes(layer.window, source.image, output)
        return Placed(self.emit("NhwcMaxPool", image, domain=CONTRIB, **window), output.image)

    def _global_average(self, layer: Pool) -> Placed | None:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        ratio = _encoding(source).scale / _encoding(output).scale
        zero, output_zero = self._single_zero(source), self._single_zero(output)
        if not windows.is_global(layer.window, source) or not uniform(ratio) or None in (zero, output_zero):
            return None
        # ONNX Runtime refuses images and ratios outside these limits.
        if layer.window.taps >= 2**23 or not 2**-32 <= ratio[0] / layer.window.taps < 256:
            return None
        image = self.image(self.stored[layer.input], source, Layout.NHWC)
        operands = (image, ratio[0], zero, ONE, output_zero)
        value = self.emit("QLinearGlobalAveragePool", *operands, domain=CONTRIB, channels_last=1)
        return Placed(value, output.image)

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
        whole = np.broadcast_shapes(a.shape, b.shape) == output.shape
        if not (whole and uniform(ratio_a) and uniform(ratio_b)) or None in (zero_a, zero_b, zero):
            return None
        x, y = (self.stored[name].to(Layout.NHWC, self.emit) for name in (first, second))
        operands = (x, ratio_a[0], zero_a, y, ratio_b[0], zero_b, ONE, zero)
        return Placed(self.emit(f"QLinear{op}", *operands, domain=CONTRIB), output.shape)

    def _table(self, layer: Layer, expression: Expression) -> Placed | None:
        """Any function of one tensor, as a table of its 256 answers in each channel."""
        output = self.tensors[layer.output]
        by_position = any(isinstance(node, Constant) and node.value.ndim > 1 for node in walk(expression))
        if by_position or [self.tensors[name].shape for name in layer.reads] != [output.shape]:
            return None
        (name,) = layer.reads
        every_value = np.arange(-128, 128).astype(np.int8)[:, None].repeat(output.channels, 1)
        with np.errstate(all="ignore"):
            real = {name: reference.decode(every_value, self.tensors[name])}
            table = reference.encode(reference.evaluate(expression, None, real, batch=1), output)
        if np.array_equal(table, every_value):
            return self.stored[name]
        rows = self.stored[name].reshaped((output.rows, output.channels), self.emit)
        return replace(rows, value=self._look_up(_unsigned(table), rows.value))

    def _look_up(self, table: reference.Array, rows: ir.Value) -> ir.Value:
        return self.emit("GatherElements", table, self.emit.cast(rows, np.int32), axis=0)

    def _single_zero(self, tensor: Tensor) -> np.generic | None:
        parts = factors(_encoding(tensor))
        return self.zero_point(parts.zero) if parts.shift is None else None


def _encoding(tensor: Tensor) -> Encoding:
    assert tensor.encoding is not None
    return tensor.encoding


def _same_encoding(first: Tensor, second: Tensor) -> bool:
    a, b = _encoding(first), _encoding(second)
    channels = max(first.channels, second.channels)
    pairs = ((a.scale, b.scale), (a.zero, b.zero))
    return all(np.array_equal(np.resize(x, channels), np.resize(y, channels)) for x, y in pairs)


def _unsigned(stored: reference.Array) -> reference.Array:
    return stored.view(np.uint8) ^ np.uint8(128)
