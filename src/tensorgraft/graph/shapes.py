"""Shapes in terms of the batch: a dimension is a number, "batch", "4*batch", or unknown."""

import re
from dataclasses import dataclass

import onnx_ir as ir

from tensorgraft.runtime.variant import BATCH

_MULTIPLE = re.compile(rf"(?:(\d+)\*)?{BATCH}")


@dataclass(frozen=True)
class KnownShape:
    dims: tuple[int, ...]  # at batch 1
    batched: bool  # whether the first axis is `dims[0] * batch`


def known_shape(value: ir.Value) -> KnownShape | None:
    """A specialised value's shape, if it is fixed apart from a first axis of whole batches."""
    if value.shape is None:
        return None
    fixed = tuple(dim for dim in value.shape if isinstance(dim, int))
    if len(fixed) == len(value.shape):
        return KnownShape(fixed, batched=False)
    multiple = batch_multiple(value.shape[0])
    if multiple and len(fixed) == len(value.shape) - 1:
        return KnownShape((multiple, *fixed), batched=True)
    return None


def batch_multiple(dim: int | ir.SymbolicDim) -> int:
    """How many batches long a dimension is; 0 if it is fixed or unknown."""
    match = None if isinstance(dim, int) else _MULTIPLE.fullmatch(dim.value or "")
    return int(match[1] or 1) if match else 0


def batch_dim(multiple: int) -> str:
    return BATCH if multiple == 1 else f"{multiple}*{BATCH}"
