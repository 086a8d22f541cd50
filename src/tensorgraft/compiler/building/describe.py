"""The facts of a summary, read from the layers and nodes that really run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.macs import count_macs
from tensorgraft.graph.nodes import reads
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.ir.layer import Conv, InputLayer, Layer, MatMul
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.partition.onnx import Part, Partition
from tensorgraft.shapes.dim import UNBOUNDED, product, usual
from tensorgraft.summary import Fallback, FreeSize, FusedLayer, Segment

_PRECISIONS = {
    "float8_e4m3fn": "fp8",
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "uint8": "int8",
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


def free_sizes(inputs: SymbolicInputs, *, unguarded: bool) -> dict[str, Any]:
    """The fields of a summary that say which shapes a build serves."""
    symbols = inputs.scope.symbols
    if unguarded:
        shapes = {
            name: tuple(d if isinstance(d, int) else str(d) for d in s) for name, s in inputs.shapes.items()
        }
        return {
            "shapes": shapes,
            "sizes": {s.name: FreeSize(min(s.usual, 1), s.usual, None) for s in symbols},
        }
    served = inputs.served()
    return {
        "shapes": {spec.name: spec.shape for spec in served.inputs if spec.shape is not None},
        "sizes": {
            s.name: FreeSize(s.low, s.usual, None if s.high >= UNBOUNDED else s.high) for s in inputs.free
        },
        "guards": served.guards,
        "fixed": inputs.reasons_fixed(),
    }


def layer_precision(program: Program, layer: Layer) -> str:
    """The narrowest type of the numbers that the layer works on."""
    operands = (layer.input,) if isinstance(layer, InputLayer) else layer.reads
    dtypes = _rounded(program, operands) or _rounded(program, [layer.output]) or [FLOAT32]
    name = min(dtypes, key=lambda dtype: dtype.itemsize).name
    multiplies = isinstance(layer, MatMul) or (isinstance(layer, Conv) and not layer.depthwise)
    if name == "float32" and program.tf32 and multiplies:
        return "tf32"
    return precision_name(name)


def precision_name(dtype: str) -> str:
    """The summary's name for a NumPy type."""
    return _PRECISIONS.get(dtype, dtype)


def _rounded(program: Program, names: Iterable[str]) -> list[np.dtype[Any]]:
    """Pixels, truth values and indices are exact, and so no precision of ours."""
    tensors = (program.tensors[name] for name in names)
    return [tensor.dtype for tensor in tensors if tensor.encoding or tensor.dtype.kind not in "iub"]


def host_macs(nodes: Iterable[ir.Node]) -> Counter[str]:
    """The multiply-accumulates of nodes that are left to the host, by precision."""
    macs: Counter[str] = Counter()
    for dtype, count in count_macs(nodes).items():
        macs[precision_name(dtype.numpy().name)] += count
    return macs


def with_copies(partition: Partition) -> tuple[Fallback, ...]:
    """The fallbacks of a GPU build, each with the bytes that cross to the host and back because of it."""
    segments = [part for part in partition.parts if part.compiled]
    on_device = {value for part in segments for value in part.outputs}
    wanted = {value for part in segments for value in part.inputs}
    copies = {}
    for node in (node for part in partition.parts if not part.compiled for node in part.nodes):
        fetched = on_device.intersection(reads(node))
        on_device -= fetched
        copies[node.name] = {
            "bytes_to_host": sum(map(_usual_bytes, fetched)),
            "bytes_to_device": sum(map(_usual_bytes, wanted.intersection(node.outputs))),
        }
    return tuple(
        Fallback(each.node, each.op, each.reason, **copies.get(each.node, {})) for each in partition.fallbacks
    )


def _usual_bytes(value: ir.Value) -> int:
    shape = known_shape(value)
    assert shape is not None and value.dtype is not None, "a segment's ports have known shapes"
    return usual(product(shape)) * value.dtype.numpy().itemsize


def mac_fraction(segments: Sequence[Segment], host: Mapping[str, int]) -> dict[str, float]:
    """The share of multiply-accumulates in each precision, the largest first."""
    macs = Counter(host)
    for layer in (layer for segment in segments for layer in segment.layers):
        macs[layer.precision] += layer.macs
    return {precision: count / macs.total() for precision, count in macs.most_common() if count}


def compiled_fraction(
    segments: Sequence[Segment], host: Mapping[str, int], fallbacks: Sequence[Fallback]
) -> float:
    """The share of multiply-accumulates that run in segments, or of nodes if the model multiplies nothing."""
    compiled, left = sum(layer.macs for segment in segments for layer in segment.layers), sum(host.values())
    if not compiled + left:
        compiled, left = sum(segment.node_count for segment in segments), len(fallbacks)
    return compiled / (compiled + left) if left else 1.0
