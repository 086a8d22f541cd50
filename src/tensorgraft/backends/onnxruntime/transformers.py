"""Attention, normalisation and look-up as standard ONNX in float32."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes
from tensorgraft.graph.opset import HAS_LAYER_NORMALIZATION
from tensorgraft.ir.expression import RESULT, Apply, Constant, Expression, Result
from tensorgraft.ir.layer import Attention, Lookup, Normalise
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.shapes.dim import fixed

Affine = tuple[NDArray[np.float32], NDArray[np.float32]]  # a gain and a bias for each channel


def leading_affine(epilogue: Expression, channels: int) -> tuple[Affine, Expression]:
    """The gain and bias that make up an epilogue, and what is left: all of it, if it is anything else."""
    gain, bias = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    match epilogue:
        case Apply("Mul", (Result(), Constant(given)) | (Constant(given), Result())) if given.ndim <= 1:
            return (gain * given, bias), RESULT
        case Apply("Add", (inner, Constant(given)) | (Constant(given), inner)) if given.ndim <= 1:
            (found, before), rest = leading_affine(inner, channels)
            if rest is RESULT:
                return (found, before + given), RESULT
    return (gain, bias), epilogue


def normalise(emit: Nodes, x: ir.Value, layer: Normalise, affine: Affine) -> ir.Value:
    if layer.centred and emit.opset >= HAS_LAYER_NORMALIZATION:
        return emit("LayerNormalization", x, *affine, epsilon=layer.epsilon)
    x = emit("Sub", x, emit.reduce("ReduceMean", x, -1)) if layer.centred else x
    variance = emit.reduce("ReduceMean", emit("Pow", x, np.float32(2)), -1)
    x = emit("Mul", emit("Div", x, emit("Sqrt", emit("Add", variance, np.float32(layer.epsilon)))), affine[0])
    return emit("Add", x, affine[1]) if layer.centred or affine[1].any() else x


def for_each_head(emit: Nodes, shared: Placed, layer: Attention) -> Placed:
    """Keys or values, repeated for each head of a group."""
    if layer.group == 1:
        return shared
    heads = np.arange(fixed(shared.shape[2])).reshape(layer.heads // layer.group, -1)
    channels = heads.repeat(layer.group, axis=0).ravel()
    repeated = emit("Gather", shared.to(Layout.NHWC, emit), channels, axis=2)
    return Placed(repeated, (*shared.shape[:2], len(channels)))


def attention(emit: Nodes, factors: Sequence[Placed], mask: ir.Value | None, layer: Attention) -> Placed:
    def by_head(x: Placed, order: tuple[int, ...]) -> ir.Value:
        shape = (*x.shape[:2], layer.heads, x.shape[2] // layer.heads)
        return emit.transpose(emit.reshape(x.to(Layout.NHWC, emit), shape), order)

    query, key, value = factors
    scores = emit("MatMul", by_head(query, (0, 2, 1, 3)), by_head(key, (0, 2, 3, 1)))
    scores = emit("Mul", scores, np.float32(layer.scale))
    scores = scores if mask is None else emit("Add", scores, mask)
    if layer.causal:
        scores = emit("Where", emit.triangle(query.shape[1], key.shape[1]), scores, np.float32(-np.inf))
    weights = emit("Softmax", scores, axis=-1)
    if layer.guarded:
        weights = emit("Where", emit("IsNaN", weights), np.float32(0), weights)
    mixed = emit.transpose(emit("MatMul", weights, by_head(value, (0, 2, 1, 3))), (0, 2, 1, 3))
    shape = (*query.shape[:2], value.shape[2])
    return Placed(emit.reshape(mixed, shape), shape)


def look_up(emit: Nodes, indices: Sequence[ir.Value], layer: Lookup) -> ir.Value:
    """ONNX Runtime refuses an index that is out of range."""
    rows = (emit("Gather", table, each) for table, each in zip(layer.tables, indices, strict=True))
    return functools.reduce(functools.partial(emit, "Add"), (emit.cast(row, FLOAT32) for row in rows))
