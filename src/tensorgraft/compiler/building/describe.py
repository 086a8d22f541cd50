"""The facts of a summary, read from the layers and nodes that really run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.shapes import known_shape
from tensorgraft.ir.layer import Conv, InputLayer, Layer, MatMul
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.partition.onnx import Part
from tensorgraft.summary import FusedLayer, Segment

_PRECISIONS = {
    "float8_e4m3fn": "fp8",
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "uint8": "int8",
}

# The inputs that hold the two factors of each product.
_FACTORS = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"), (0, 1)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (0, 3)),
}


def segment(part: Part, program: Program) -> Segment:
    layers = tuple(
        FusedLayer(
            name=layer.nodes[0],
            kind=type(layer).__name__,
            nodes=layer.nodes,
            precision=layer_precision(program, layer),
            macs=program.macs(layer),
        )
        for layer in program.layers
        if layer.nodes
    )
    return Segment(len(part.nodes), program.inputs, program.outputs, layers)


def layer_precision(program: Program, layer: Layer) -> str:
    """The narrowest type of the numbers that the layer works on."""
    operands = (layer.input,) if isinstance(layer, InputLayer) else layer.reads
    dtypes = _rounded(program, operands) or _rounded(program, [layer.output]) or [FLOAT32]
    name = min(dtypes, key=lambda dtype: dtype.itemsize).name
    multiplies = isinstance(layer, MatMul) or (isinstance(layer, Conv) and not layer.depthwise)
    if name == "float32" and program.tf32 and multiplies:
        return "tf32"
    return _PRECISIONS.get(name, name)


def _rounded(program: Program, names: Iterable[str]) -> list[np.dtype[Any]]:
    """Pixels, truth values and indices are exact, and so no precision of ours."""
    tensors = (program.tensors[name] for name in names)
    return [tensor.dtype for tensor in tensors if tensor.encoding or tensor.dtype.kind not in "iub"]


def mac_fraction(segments: Sequence[Segment], host_nodes: Iterable[ir.Node]) -> dict[str, float]:
    """The share of multiply-accumulates in each precision, the largest first."""
    macs: Counter[str] = Counter()
    for layer in (layer for segment in segments for layer in segment.layers):
        macs[layer.precision] += layer.macs
    for node in host_nodes:
        if node.op_type in _FACTORS and not node.domain:
            left, right = (node.inputs[index] for index in _FACTORS[node.op_type])
            if left is not None and right is not None and left.dtype is not None:
                name = left.dtype.numpy().name
                macs[_PRECISIONS.get(name, name)] += _product_macs(node, left, right)
    return {precision: count / macs.total() for precision, count in macs.most_common() if count}


def _product_macs(node: ir.Node, left: ir.Value, right: ir.Value) -> int:
    a, b, result = map(_dims, (left, right, node.outputs[0]))
    if node.op_type == "ConvTranspose":
        return math.prod(a) * math.prod(b[1:])
    if "Conv" in node.op_type:
        return math.prod(result) * math.prod(b[1:])
    return math.prod(result) * a[0 if node.attributes.get_int("transA", 0) else -1]


def _dims(value: ir.Value) -> tuple[int, ...]:
    """The shape at batch 1. A size that depends on the data counts as 1."""
    if known := known_shape(value):
        return known.dims
    return tuple(dim if isinstance(dim, int) else 1 for dim in value.shape or (1,))
