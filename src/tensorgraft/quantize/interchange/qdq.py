"""Reads the scales of a Q/DQ model, and leaves the float model that they belong to.

- A Q/DQ pair on an activation becomes a Clip to its range. Exporters drop a ReLU that the range implies, and
  quantization-aware training learns to rely on saturation. Stored as int8 again, the Clip changes nothing.
- A quantized constant becomes the real values that it stands for.
- Other forms stay as they are, and so do the weights beside them: types other than 8-bit integers, scales in
  blocks, activations with a scale for each channel, and scales computed at run time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nodes import constant, operand
from tensorgraft.quantize.interchange.fixed import FixedScales, Scale

# Their outputs hold nothing but elements of their first input.
SELECTORS = {"Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def strip(model: ir.Model) -> FixedScales | None:
    """Take Q/DQ out of a clean model, in place. Returns None if that leaves no activation with a scale."""
    editor = Editor(model.graph)
    activations = _strip_activations(editor)
    weights = _strip_constants(editor)
    editor.prune()
    return FixedScales(activations, weights) if activations else None


@dataclass(frozen=True)
class _Grid:
    """The operands of a QuantizeLinear or DequantizeLinear node."""

    scale: NDArray[Any]
    zero: NDArray[Any]
    axis: int

    @property
    def per_tensor(self) -> Scale | None:
        if self.scale.size > 1 or self.zero.dtype.itemsize > 1:
            return None
        return Scale(float(self.scale.item()), self.zero.item() - 128 * (self.zero.dtype == np.uint8))

    def against(self, rank: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The scale and zero point, shaped to broadcast."""
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        return self.scale.astype(np.float32).reshape(shape), self.zero.astype(np.int64).reshape(shape)


def _grid(node: ir.Node | None, op: str) -> _Grid | None:
    """The grid of a node, if it is an `op` on constant scales and a type that is taken out."""
    if not _is(node, op) or node is None or node.attributes.get_int("block_size"):
        return None
    data, scale_input, zero_input = (operand(node, index) for index in range(3))
    stored, real = (node.outputs[0], data) if op == "QuantizeLinear" else (data, node.outputs[0])
    assert stored is not None and real is not None and scale_input is not None
    dtype, scale = (zero_input or stored).dtype, constant(scale_input)
    if (
        dtype is None
        or dtype not in (*BYTES, ir.DataType.INT32)
        or real.dtype not in (None, scale_input.dtype)
    ):
        return None
    zero = np.zeros((), dtype.numpy()) if zero_input is None else constant(zero_input)
    if scale is None or zero is None or not (np.isfinite(scale) & (scale > 0)).all():
        return None
    return _Grid(scale, zero, node.attributes.get_int("axis", 1))


def _strip_activations(editor: Editor) -> dict[str, Scale]:
    scales: dict[ir.Value | None, Scale] = {}
    clipped: dict[tuple[ir.Value, Scale], ir.Value] = {}
    for node in list(editor.graph):
        if _is(node, *SELECTORS) and node.inputs[0] in scales:
            scales[node.outputs[0]] = scales[node.inputs[0]]
        grid = _grid(node, "DequantizeLinear")
        if grid is None or (scale := grid.per_tensor) is None or _is_constant(node):
            continue
        output, source = node.outputs[0], _before_quantizing(node, scale)
        # Some exporters repeat a pair for each reader, or after each operator that only moves elements.
        same = source if scales.get(source) == scale else clipped.get((source, scale))
        if same is not None and not output.is_graph_output():
            output.replace_all_uses_with(same)
            continue
        clipped[source, scale] = _clip_in_place_of(editor, node, source, scale, grid.scale.dtype)
        scales[clipped[source, scale]] = scale
    return {str(value.name): scale for value, scale in scales.items() if value is not None}


def _before_quantizing(dequantize: ir.Node, scale: Scale) -> ir.Value:
    """The real values that were quantized. If the integers came some other way, the node's own output."""
    quantize = _producer(dequantize.inputs[0])
    grid = _grid(quantize, "QuantizeLinear")
    if quantize and quantize.inputs[0] and grid and grid.per_tensor == scale:
        return quantize.inputs[0]
    return dequantize.outputs[0]


def _clip_in_place_of(
    editor: Editor, dequantize: ir.Node, source: ir.Value, scale: Scale, dtype: np.dtype[Any]
) -> ir.Value:
    old = dequantize.outputs[0]
    new = ir.val(old.name, type=old.type, shape=old.shape)
    old.name = editor.names.fresh(f"{old.name}/dequantized")
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    name = editor.names.fresh(f"{dequantize.name}/Clip")
    bounds = (np.array((step - scale.zero) * scale.scale, dtype) for step in (-128, 127))
    inputs = [source, *(editor.constant(f"{name}/bound", bound) for bound in bounds)]
    dequantize.append(ir.node("Clip", inputs, outputs=[new], name=name))
    return new


def _strip_constants(editor: Editor) -> dict[str, NDArray[np.float32]]:
    weights = {}
    for node in list(editor.graph):
        grid = _grid(node, "DequantizeLinear")
        if grid is None or (stored := _stored_constant(node)) is None:
            continue
        scale, zero = grid.against(stored.ndim)
        steps, output = stored - zero, node.outputs[0]
        scale = np.broadcast_to(scale, steps.shape)
        # PyTorch exports a linear layer's weight before the Transpose that turns it for MatMul.
        if len(readers := output.consumers()) == 1 and _is(readers[0], "Transpose"):
            order, output = readers[0].attributes.get_ints("perm"), readers[0].outputs[0]
            steps, scale = steps.transpose(order), scale.transpose(order)
        if output.is_graph_output() or any(map(_reads_quantized_activation, output.consumers())):
            continue
        for reader, index in output.uses():
            if index == 1 and (found := _weight_scale(reader, steps, scale)) is not None:
                weights[str(reader.name)] = found
        real = (steps.astype(np.float32) * scale).astype(grid.scale.dtype)
        output.replace_all_uses_with(editor.constant(f"{output.name}/real", real))
    return weights


def _stored_constant(dequantize: ir.Node) -> NDArray[Any] | None:
    """The integers that a node dequantizes, if they are constant or are a constant quantized."""
    quantize = _producer(dequantize.inputs[0])
    grid = _grid(quantize, "QuantizeLinear")
    if quantize is None or grid is None or (real := constant(quantize.inputs[0])) is None:
        return constant(dequantize.inputs[0])
    scale, zero = grid.against(real.ndim)
    limits = np.iinfo(grid.zero.dtype)
    return np.asarray(np.clip(np.rint(real / scale) + zero, limits.min, limits.max), grid.zero.dtype)


def _weight_scale(
    reader: ir.Node, steps: NDArray[Any], scale: NDArray[np.float32]
) -> NDArray[np.float32] | None:
    """The scale of each output channel, if the reader is a product and int8 holds its weights exactly."""
    if not _is(reader, "Conv", "Gemm", "MatMul") or steps.ndim < 2 or steps.size == 0:
        return None
    axis = 0 if _is(reader, "Conv") or reader.attributes.get_int("transB") else -1
    rows = np.moveaxis(scale, axis, 0).reshape(steps.shape[axis], -1)
    exact = steps.min() >= -128 and steps.max() <= 127 and (rows == rows[:, :1]).all()
    return rows[:, 0].copy() if exact else None


def _reads_quantized_activation(node: ir.Node) -> bool:
    """ONNX Runtime would round such a node's float weights afresh, with one scale for them all."""
    producers = filter(None, map(_producer, node.inputs))
    return any(_is(producer, "DequantizeLinear") and not _is_constant(producer) for producer in producers)


def _is_constant(dequantize: ir.Node) -> bool:
    quantize = _producer(dequantize.inputs[0])
    source = (quantize if quantize and _is(quantize, "QuantizeLinear") else dequantize).inputs[0]
    return source is not None and source.const_value is not None


def _is(node: ir.Node | None, *ops: str) -> bool:
    return node is not None and node.op_type in ops and node.domain in ("", "com.microsoft")


def _producer(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()
