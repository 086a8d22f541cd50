"""Any program as standard ONNX: each layer reads real values, computes in float32, and rounds its output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, assert_never

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.non_finite import find_checks
from tensorgraft.backends.onnxruntime import epilogue, movement, recurrent, transformers, windows
from tensorgraft.backends.onnxruntime.encodings import clamped, factors, shifted_bias
from tensorgraft.backends.onnxruntime.indexed import IndexedNodes
from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes, Operand
from tensorgraft.backends.onnxruntime.non_finite import Checks
from tensorgraft.ir.expression import Constant, Count, Expression, Leaf, Load, Result, loads
from tensorgraft.ir.layer import (
    Attention,
    Composite,
    Concat,
    Conv,
    Copy,
    ExtraOutput,
    Indexed,
    Iota,
    Layer,
    Lookup,
    MatMul,
    Normalise,
    Opaque,
    Pointwise,
    Pool,
    Recurrent,
    Reduce,
    Resample,
    Take,
    kind_of,
)
from tensorgraft.ir.operators.table import dims
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, FLOAT8_MAX, FLOAT32, INT8, Tensor
from tensorgraft.shapes.dim import Dims, product

# ONNX Runtime moves a DequantizeLinear past these.
_PASS_SCALES_ON = ("Gather", "MaxPool", "Reshape", "Resize", "Slice", "Tile", "Transpose")


class Writer:
    """Writes one program. Subclasses make it quick, or fit for other tools."""

    checks_non_finite = False

    def __init__(self, emit: Nodes, program: Program, values: Mapping[str, ir.Value]) -> None:
        """`values` are the model's, by name."""
        self.emit = emit
        self.values = values
        self.program = program
        self.tensors = program.tensors
        self.checks = Checks(emit, program, find_checks(program) if self.checks_non_finite else ())
        self.stored = {
            name: Placed(
                emit.reshape(values[name], (1,)) if name in program.scalars else values[name],
                self.tensors[name].shape,
            )
            for name in program.inputs
        }
        self._indexed = IndexedNodes(emit, self.tensors, values)

    def write(self) -> dict[str, ir.Value]:
        """Emit every layer, and return the program's outputs."""
        for layer in self.program.layers:
            self.emit.prefix = layer.nodes[0] if layer.nodes else layer.output
            if isinstance(layer, Opaque):
                self._opaque(layer)
            elif isinstance(layer, Indexed):
                self._indexed.write(layer, self.stored)
            elif not isinstance(layer, ExtraOutput):
                self.stored[layer.output] = self.layer(layer)
        outputs = {name: self.stored[name].to(Layout.NHWC, self.emit) for name in self.program.outputs}
        return {
            name: self.emit("Squeeze", x) if name in self.program.scalars else x
            for name, x in outputs.items()
        }

    def layer(self, layer: Layer) -> Placed:
        output, expression = self.tensors[layer.output], layer.epilogue
        tested = self.checks.tests(layer.output)  # a clamp makes an infinity finite, so it has to stay
        if (
            output.dtype == INT8
            and output.encoding
            and not tested
            and (bounded := clamped(expression, output)).saturates
        ):
            expression = bounded.expression
        if isinstance(layer, Normalise):
            affine, expression = transformers.leading_affine(expression, output.features)
            rows = self.evaluate(layer.operand, None, output.shape)
            result: Placed | None = self.normalise(rows, layer, affine)
        else:
            result = self.result(layer)
        poison = partial(self.checks.poisoned, layer.output)
        result = result and poison(result.reshaped(output.shape, self.emit), None)
        real = self.evaluate(expression, result, output.shape, poison)
        self.checks.test(layer.output, real)
        return self.store(real, output)

    def result(self, layer: Layer) -> Placed | None:
        """What the layer computes before its epilogue."""
        shape = self.tensors[layer.output].shape
        match known := kind_of(layer):
            case Conv():
                return self.conv(known)
            case Pool():
                return self.pool(known)
            case Copy():
                return self.real(known.input).permuted(known.order, self.emit)
            case Resample():
                return movement.resample(
                    self.emit, self.real(known.input), known.axes, np.float32(known.fill), shape
                )
            case Concat():
                return movement.concat(self.emit, [self.real(name) for name in known.inputs], known.axis)
            case Reduce():
                return self._reduce(known)
            case MatMul():
                return self._matmul(known)
            case Attention():
                return self._attention(known)
            case Recurrent():
                real = {name: self.real(name).to(Layout.NHWC, self.emit) for name in known.reads}
                return Placed(recurrent.recur(self.emit, known, real), shape)
            case Lookup():
                indices = [self.stored[name].to(Layout.NHWC, self.emit) for name in known.indices]
                return Placed(transformers.look_up(self.emit, indices, known), shape)
            case Take():
                given = self.real(known.input), self.evaluate(known.places, None, shape)
                data, places = (placed.to(Layout.NHWC, self.emit) for placed in given)
                return Placed(
                    self.emit("GatherElements", data, self.emit.cast(places, np.int64), axis=-1), shape
                )
            case Iota():
                return Placed(self.emit.arange(shape[0], np.float32), shape)
            case Indexed() | Opaque() | ExtraOutput():
                raise AssertionError("they are written whole")
            case Composite():
                return self._composite(known)
            case Pointwise() | Normalise():  # a normalisation takes a part of its epilogue, in `layer`
                return None
            case _:
                assert_never(known)

    def zero_point(self, zero: int) -> np.generic:
        """An int8 value, in the type that holds int8 tensors."""
        return np.uint8(zero + 128)  # ONNX Runtime's quick kernels take unsigned activations

    def real(self, name: str) -> Placed:
        """A tensor's real values, in float32."""
        tensor, stored = self.tensors[name], self.stored[name]
        if tensor.dtype == FLOAT32:
            return stored
        if tensor.encoding is None:
            return replace(stored, value=self.emit.cast(stored.value, FLOAT32))
        parts = factors(tensor.encoding)
        if tensor.dtype == FLOAT8:
            return self.by_channel("Mul", self.from_float8(stored, parts.scale), parts.profile)
        steps = stored.then(self.emit, "DequantizeLinear", parts.scale, self.zero_point(parts.zero))
        return self.by_channel("Mul", self.by_channel("Sub", steps, parts.shift), parts.profile)

    def store(self, real: Placed, tensor: Tensor) -> Placed:
        """Real values, rounded to a tensor's type.

        Scales for each channel are applied apart: few runtimes take them in QuantizeLinear, and none quickly.
        """
        if tensor.dtype == FLOAT32:
            # ONNX Runtime quantizes the weights of a float layer that it finds between DQ and Q: hide the DQ.
            return real.then(self.emit, "Max", np.float32(-np.inf)) if _just_dequantized(real.value) else real
        if tensor.encoding is None:
            return replace(real, value=self.emit.cast(real.value, tensor.dtype))
        parts = factors(tensor.encoding)
        reciprocal = None if parts.profile is None else 1 / parts.profile
        steps = self.by_channel("Add", self.by_channel("Mul", real, reciprocal), parts.shift)
        if tensor.dtype == FLOAT8:
            return self.to_float8(steps, parts.scale)
        return steps.then(self.emit, "QuantizeLinear", parts.scale, self.zero_point(parts.zero))

    def to_float8(self, real: Placed, scale: np.float32) -> Placed:
        """Fp8 values held in float32: ONNX has the type only from opset 19, and casts to it are slow."""
        emit = self.emit
        value = real.value if scale == 1 else emit("Div", real.value, scale)
        size = emit("Min", emit("Abs", value), np.float32(FLOAT8_MAX))
        # Beside a number 2**20 times as large, float32 keeps four bits. Subnormals share one spacing.
        large = emit("Mul", emit("Max", size, np.float32(1.5 * 2**-6)), np.float32(2**20))
        return replace(
            real, value=emit("Mul", emit("Sub", large, emit("Sub", large, size)), emit("Sign", value))
        )

    def from_float8(self, stored: Placed, scale: np.float32) -> Placed:
        return stored.then(self.emit, "Mul", scale)

    def by_channel(self, op: str, placed: Placed, vector: NDArray[Any] | None) -> Placed:
        if vector is None:
            return placed
        return placed.then(self.emit, op, placed.layout.constant(vector, len(placed.shape)))

    def conv(self, layer: Conv) -> Placed:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        weight, bias = np.moveaxis(layer.window.unfolded(layer.weight), -1, 1), layer.bias
        as_matrix = layer.is_product and (len(source.shape) != 4 or source.image[1:3] == (1, 1))
        if as_matrix:
            weight = weight[:, :, 0, 0]
        if layer.window.transposed:
            weight = np.flip(weight, tuple(range(2, weight.ndim)))
        operand: Operand
        if source.encoding is None or layer.scale is None:
            image, operand = self.real(layer.input), weight.astype(np.float32)
        else:
            parts = factors(source.encoding)
            image, operand = self.scaled_operands(
                self.stored[layer.input], parts.scale, parts.zero, weight, layer.scale
            )
            if layer.window.padded:
                image = self.by_channel("Sub", image, parts.shift)
            else:
                bias = shifted_bias(layer, parts.shift).astype(np.float32)
        if as_matrix:
            rows = self.emit.reshape(image.to(Layout.NHWC, self.emit), (source.rows, source.channels))
            return Placed(self.emit("Gemm", rows, operand, bias, transB=1), (source.rows, output.channels))
        pixels = self.image(image, layer.window.over(source))
        if layer.window.transposed:
            value = windows.transposed_conv(self.emit, pixels, operand, bias, layer, source, output)
        else:
            window = windows.attributes(layer.window, layer.window.over(source), output)
            value = self.emit("Conv", pixels, operand, bias, group=layer.groups, **window)
        return Placed(value, layer.window.over(output), Layout.NCHW)

    def scaled_operands(
        self,
        stored: Placed,
        scale: np.float32,
        zero: int,
        weight: NDArray[Any],
        weight_scale: NDArray[np.float32],
    ) -> tuple[Placed, Operand]:
        """Float factors whose product is that of `stored - zero` and `weight * weight_scale`."""
        if weight.dtype == FLOAT8:
            return stored, (weight.T.astype(np.float32) * weight_scale).T
        # Given DequantizeLinear, ONNX Runtime would pick an integer kernel, which may saturate.
        centred = self.emit("Sub", self.emit.cast(stored.value, FLOAT32), np.float32(self.zero_point(zero)))
        return replace(stored, value=centred), (weight.T * weight_scale).T

    def pool(self, layer: Pool) -> Placed:
        source, output = self.tensors[layer.input], self.tensors[layer.output]
        image = self.image(self.real(layer.input), layer.window.over(source))
        value = windows.pool(self.emit, image, layer, source, output)
        return Placed(value, layer.window.over(output), Layout.NCHW)

    def normalise(self, rows: Placed, layer: Normalise, affine: transformers.Affine) -> Placed:
        value = transformers.normalise(self.emit, rows.to(Layout.NHWC, self.emit), layer, affine)
        return Placed(value, rows.shape)

    def attend(self, factors: Sequence[Placed], mask: ir.Value | None, layer: Attention) -> Placed:
        return transformers.attention(self.emit, factors, mask, layer)

    def image(self, placed: Placed, shape: Dims, layout: Layout = Layout.NCHW) -> ir.Value:
        return placed.reshaped(shape, self.emit).to(layout, self.emit)

    def evaluate(
        self,
        expression: Expression,
        result: Placed | None,
        shape: Dims,
        on_load: Callable[[Placed, str], Placed] = lambda placed, name: placed,
    ) -> Placed:
        loaded = {name: on_load(self.real(name), name) for name in loads(expression)}
        whole = [placed for placed in (result, *loaded.values()) if placed and placed.shape == shape]
        layout = whole[0].layout if whole else Layout.NHWC

        def leaf(node: Leaf) -> ir.Value:
            if isinstance(node, Constant):
                return self.emit.table(layout.constant(node.value, len(shape)), layout.shape(shape))
            if isinstance(node, Count):
                return self.emit.number(node.size)
            placed = loaded[node.tensor] if isinstance(node, Load) else result
            assert placed is not None, "a Pointwise layer has no result"
            return placed.to(layout, self.emit)

        value = epilogue.write(self.emit, expression, leaf)
        if not whole:
            value = self.emit("Expand", value, self.emit.sizes(*layout.shape(shape)))
        return Placed(value, shape, layout)

    def _reduce(self, layer: Reduce) -> Placed:
        before, after = layer.shape[: layer.axes.start], layer.shape[layer.axes.stop :]
        length = product(layer.shape[axis] for axis in layer.axes)
        runs = self.evaluate(layer.operand, None, layer.shape).reshaped((*before, length, *after), self.emit)
        axis = runs.axis(len(before))
        if layer.kind.startswith("arg"):
            value = self.emit.cast(self.emit(f"Arg{layer.kind[3:].title()}", runs.value, axis=axis), FLOAT32)
        else:
            value = self.emit.reduce(f"Reduce{layer.kind.title()}", runs.value, axis)
        return Placed(value, (*before, 1, *after), runs.layout)

    def _matmul(self, layer: MatMul) -> Placed:
        shape, right = self.tensors[layer.output].shape, self.real(layer.right)
        if layer.transposed:
            right = right.permuted([*range(len(shape) - 2), len(shape) - 1, len(shape) - 2], self.emit)
        factors = (placed.to(Layout.NHWC, self.emit) for placed in (self.real(layer.left), right))
        return Placed(self.emit("MatMul", *factors), shape)

    def _attention(self, layer: Attention) -> Placed:
        def leaf(node: Leaf) -> ir.Value:
            assert not isinstance(node, Result)
            if isinstance(node, Load):
                return self.real(node.tensor).to(Layout.NHWC, self.emit)
            return (
                self.emit.number(node.size)
                if isinstance(node, Count)
                else self.emit.table(node.value, scores)
            )

        shared = (
            transformers.for_each_head(self.emit, self.real(x), layer) for x in (layer.key, layer.value)
        )
        factors = [self.real(layer.query), *shared]
        scores = factors[0].shape[0], layer.heads, factors[0].shape[1], factors[1].shape[1]
        mask = None if layer.mask is None else epilogue.write(self.emit, layer.mask, leaf)
        return self.attend(factors, mask, layer)

    def _opaque(self, layer: Opaque) -> None:
        """The model's own node."""
        node = layer.node
        operands = [
            self.stored[name].to(Layout.NHWC, self.emit) if name else array
            for name, array in zip(layer.inputs, layer.constants, strict=True)
        ]
        for index, (name, value) in enumerate(zip(layer.inputs, node.inputs, strict=True)):
            if name and value is not None and not dims(value, scalar=True):
                operands[index] = self.emit("Squeeze", operands[index])
        results = self.emit.like(node, operands)
        extras = (x for x in self.program.readers[layer.output] if isinstance(x, ExtraOutput))
        for name, index in ((layer.output, 0), *((x.output, x.index) for x in extras)):
            self.stored[name] = Placed(results[index], self.tensors[name].shape)

    def _composite(self, layer: Composite) -> Placed:
        """The model's own node, on the tensor as the model had it."""
        node, result = self.values[layer.value].producer(), layer.steps.tensors[layer.steps.outputs[0]]
        assert node is not None and node.inputs[0] is not None
        real = self.real(layer.input).permuted(np.argsort(layer.order).tolist(), self.emit)
        shape, given = tuple(result.shape[axis] for axis in np.argsort(layer.order)), dims(node.inputs[0])
        value = real.reshaped(given, self.emit).to(Layout.NHWC, self.emit)
        if result.dtype != FLOAT32:
            value = self.emit.cast(value, result.dtype)
        attributes: dict[str, Any] = dict(node.attributes)
        value = self.emit(node.op_type, value, *node.inputs[1:], **attributes)
        if result.dtype != FLOAT32:
            value = self.emit.cast(value, FLOAT32)
        return (
            Placed(value, dims(node.outputs[0])).reshaped(shape, self.emit).permuted(layer.order, self.emit)
        )


def _just_dequantized(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type in _PASS_SCALES_ON:
        return _just_dequantized(node.inputs[0])
    return node is not None and node.op_type == "DequantizeLinear"
