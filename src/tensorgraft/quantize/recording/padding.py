"""Finds the tokens that only pad a sequence. Nothing attends to them, so their values do not matter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.quantize.data.batches import Batch

Flags = NDArray[np.bool_]

_NO_MASK = frozenset({"Conv", "Gemm", "MatMul", "Einsum", "Shape", "Attention"})  # is among their results


def mask_inputs(model: ir.Model) -> list[str]:
    """The inputs whose values reach attention scores without being multiplied or looked up."""
    sources = {value.name: {str(value.name)} for value in model.graph.inputs}
    masks: set[str] = set()
    for node in model.graph:
        reached = [sources.get(value.name, set()) if value else set() for value in node.inputs]
        if node.op_type in ("Softmax", "Attention"):
            masks.update(*(reached if node.op_type == "Softmax" else reached[3:4]))
        elif node.op_type not in _NO_MASK:
            passed = reached[:1] if node.op_type.startswith("Gather") else reached
            sources |= {output.name: set().union(*passed) for output in node.outputs}
    return sorted(masks)


def real_tokens(masks: Sequence[str], batch: Batch) -> Flags | None:
    """By sample and token, False where there is only padding. None if there is none.

    Models differ in which of a mask's two values hides a token. It is the one under which another input, such
    as the token numbers, is always the same.
    """
    found = [
        _unpadded(mask, [x for x in batch.values() if x is not mask and np.shape(x)[:2] == mask.shape])
        for mask in (batch[name] for name in masks if name in batch)
        if np.ndim(mask) == 2
    ]
    if len({flags.shape for flags in found}) != 1:
        return None
    real: Flags = np.any(found, axis=0)
    return None if real.all() else real


def _unpadded(mask: NDArray[Any], others: Sequence[NDArray[Any]]) -> Flags:
    def alike(values: NDArray[Any]) -> bool:
        return bool((values == values[:1]).all())

    real = np.ones(mask.shape, bool)
    for sample, marked in enumerate(mask != 0):
        for padded in (~marked, marked):
            rows = [other[sample] for other in others]
            fits = any(alike(row[padded]) and not alike(row[~padded]) for row in rows)
            if fits and alike(mask[sample, marked]) and real[sample].all():
                real[sample] = ~padded
    return real
