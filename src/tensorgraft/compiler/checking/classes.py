"""Telling class scores and embeddings from other outputs, by where they come from and how they behave.

In doubt the answer is no: relative error is the stricter test.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Rows = NDArray[np.float64]

# With constant parameters, these leave scores as scores.
_NEUTRAL = {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize", "Clip"),
    *("GlobalAveragePool", "ReduceMean", "Add", "Sub", "Mul", "Div", "BatchNormalization"),
}
_SIZED = {"Reshape", "Resize"}  # their other inputs may be computed from shapes
# With any other operands, these leave an embedding one: they pick, pool or scale its vectors.
_POOLING = {*_NEUTRAL, "Gather", "Slice", "ReduceSum", "ReduceMax"} - {"Resize"}
_NORMALISING = {"LayerNormalization", "RMSNormalization", "LpNormalization", "ReduceL2", "Sqrt"}


@dataclass(frozen=True)
class ClassScores:
    axis: int
    probabilities: bool

    def logits(self, arrays: Sequence[NDArray[Any]]) -> Rows:
        """A row of scores for each decision."""
        rows = _rows(arrays, self.axis)
        # Smaller probabilities underflow in 16 bits, and masked logits would swamp every mean.
        return np.log(rows.clip(min=1e-7)) if self.probabilities else np.nan_to_num(rows).clip(min=-1e4)


def recognise(output: ir.Value, expected: Sequence[NDArray[Any]]) -> ClassScores | None:
    """How to read the output as class scores, if the float model's answers show it to be that."""
    head = _head(output)
    for axis in _class_axes(expected):
        rows = _rows(expected, axis)
        if len(np.unique(rows.argmax(1))) < 2:
            continue  # agreeing on an answer that never changes proves nothing
        if head in ("Softmax", "LogSoftmax", "Log"):
            if _sums_to_one(rows if head == "Softmax" else np.exp(rows.clip(max=1))):
                return ClassScores(axis, probabilities=head == "Softmax")
        elif head in ("Gemm", "MatMul", "Conv") and np.isfinite(rows).all():
            # A detector's map peaks too, and has boxes among its channels.
            is_map = head == "Conv" and len(rows) > sum(map(len, expected))
            if _balanced(rows) or (not is_map and _peaked(rows)):
                return ClassScores(axis, probabilities=False)
    return None


def assume(expected: Sequence[NDArray[Any]]) -> ClassScores | None:
    """How to read an output that the caller says is class scores, if it has an axis that could be."""
    axes = _class_axes(expected)
    for axis in axes:
        if _sums_to_one(_rows(expected, axis)):
            return ClassScores(axis, probabilities=True)
    return ClassScores(axes[0], probabilities=False) if axes else None


def is_embedding(output: ir.Value) -> bool:
    """Whether the output is normalised vectors, pooled or not. What counts in those is the direction."""
    pending, seen = [output], set()
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or node in seen:
            continue
        seen.add(node)
        # A root is a norm only as a divisor.
        if node.op_type in _NORMALISING and ("Normalization" in node.op_type or _divides(value)):
            return True
        if node.op_type in _POOLING or node.op_type in ("Expand", "Max", "Reciprocal"):
            pending += filter(None, node.inputs[:1] if node.op_type in _SIZED else node.inputs)
    return False


def _divides(value: ir.Value) -> bool:
    return any(
        node.op_type == "Reciprocal"
        or (node.op_type, index) == ("Div", 1)
        or (node.op_type in ("Clip", "Expand", "Max") and _divides(node.outputs[0]))
        for node, index in value.uses()
    )


def softmax(logits: Rows) -> Rows:
    powers: Rows = np.exp(logits - logits.max(1, keepdims=True))
    powers /= powers.sum(1, keepdims=True)
    return powers


def _head(value: ir.Value) -> str | None:
    """The operator that gives the value its meaning."""
    while (node := value.producer()) is not None:
        sources = [v for v in node.inputs if v is not None and v.const_value is None]
        if node.op_type not in _NEUTRAL or not sources or (len(sources) > 1 and node.op_type not in _SIZED):
            return node.op_type
        value = sources[0]
    return None


def _class_axes(arrays: Sequence[NDArray[Any]]) -> list[int]:
    rank = arrays[0].ndim
    if rank == 0 or any(array.ndim != rank or array.size == 0 for array in arrays):
        return []
    likely = [1, rank - 1] if rank > 3 else [rank - 1, 1][: 1 + (rank == 3)]
    return [axis for axis in likely if min(sizes := {a.shape[axis] for a in arrays}) == max(sizes) > 1]


def _rows(arrays: Sequence[NDArray[Any]], axis: int) -> Rows:
    return np.concatenate([np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis]) for a in arrays], dtype=float)


def _sums_to_one(rows: Rows) -> bool:
    return bool((rows >= 0).all() and np.allclose(rows.sum(1), 1, atol=0.02))


def _peaked(rows: Rows) -> bool:
    """Whether rows stand out upwards only, as logits do. Embeddings and residuals are symmetric."""
    if len(rows) < 3:
        return False
    departures = rows - np.median(rows, axis=0)
    low, middle, high = np.quantile(departures, [0, 0.5, 1], axis=1)
    tiny = 1e-3 * departures.std()
    lean = np.log((high - middle + tiny) / (middle - low + tiny)).mean()
    by_chance = 1.3 / (math.log(rows.shape[1]) * math.sqrt(len(rows)))  # its deviation for normal noise
    return bool(lean > max(math.log(1.3), 4 * by_chance))


def _balanced(rows: Rows) -> bool:
    """Whether rows are decisive and have a steady sum: cross-entropy's gradients add up to zero."""
    steady = rows.sum(1).var() < 0.05 * rows.var(0).sum()
    return bool(len(rows) >= 8 and steady and softmax(rows).max(1).mean() > 0.75)
