"""Attention on ONNX Runtime's fused operator, which is quickest with no mask."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.onnxruntime.layout import Layout, Placed
from tensorgraft.backends.onnxruntime.nodes import Nodes, integers
from tensorgraft.graph.opset import CONTRIB
from tensorgraft.ir.layer import Attention
from tensorgraft.ir.tensor import FLOAT32

_HIDING = np.float32(-9000)  # so far below the best of its row, a key has no weight
_NEVER = np.float32(-np.inf)
_ZERO = np.float32(0)


def fused(emit: Nodes, factors: Sequence[Placed], mask: ir.Value | None, layer: Attention) -> Placed:
    query, key, value = (placed.to(Layout.NHWC, emit) for placed in factors)
    (sequences, queries, _), (_, keys, channels) = factors[0].shape, factors[2].shape
    shape = sequences, queries, channels
    if mask is None and (queries == keys or not layer.causal):
        return Placed(_operator(emit, layer, [query, key, value]), shape)
    if layer.causal:
        mask = emit("Where", emit.triangle(queries, keys), mask or _ZERO, _NEVER)
    whole = emit("Expand", mask, emit.sizes(1, 1, 1, keys))

    def masked() -> ir.Value:
        # Keys at the end that no query sees, as in a padded batch, are cut off.
        best = emit.reduce("ReduceMax", whole, 3)
        hidden = emit("Less", emit("Sub", whole, best), _HIDING)
        counts = emit("Where", hidden, np.int32(0), emit("Add", emit.arange(keys, np.int32), np.int32(1)))
        end = emit.cast(emit.reshape(emit("ReduceMax", counts), (1,)), np.int64)
        cut = [(key, 1), (value, 1), (whole, 3)]
        *seen, bias = (emit("Slice", x, integers(0), end, integers(axis)) for x, axis in cut)
        sees = emit("Greater", best, _NEVER)
        bias = emit("Where", sees, bias, _ZERO) if layer.guarded else bias
        mixed = _operator(emit, layer, [query, *seen], emit("Expand", bias, emit.sizes(queries, 1)))
        if not layer.guarded:
            return mixed
        by_head = emit.reshape(mixed, (*shape[:2], layer.heads, channels // layer.heads))
        kept = emit.transpose(emit.cast(sees, FLOAT32), (0, 2, 1, 3))
        return emit.reshape(emit("Mul", by_head, kept), shape)

    mixed = emit(
        "If",
        emit.cast(emit("ReduceL1", whole, keepdims=0), np.bool_),
        then_branch=emit.subgraph(masked),
        else_branch=emit.subgraph(lambda: _operator(emit, layer, [query, key, value])),
    )
    return Placed(mixed, shape)


def _operator(
    emit: Nodes, layer: Attention, factors: Sequence[ir.Value], bias: ir.Value | None = None
) -> ir.Value:
    """A bias holds the causal mask as well."""
    return emit(
        "MultiHeadAttention", *factors, None, None, bias, domain=CONTRIB,
        num_heads=layer.heads, scale=layer.scale, unidirectional=int(layer.causal and bias is None),
    )  # fmt: skip
