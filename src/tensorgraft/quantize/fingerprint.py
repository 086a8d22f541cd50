"""A name for a model that changes with what it computes, and not with the libraries that cleaned it.

Releases of the graph optimiser differ in the names of constants, in shape arithmetic, in the order of nodes
and in the last bit of folded weights. None of these counts; retraining and other operators do.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.signature import signature

_ARRANGING = frozenset(
    {"Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
)


def fingerprint(model: ir.Model) -> str:
    inputs, _ = signature(model)
    parts = [spec.name for spec in inputs] + [repr(list(_describe(n))) for n in model.graph if _computes(n)]
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()[:16]


def _computes(node: ir.Node) -> bool:
    # A release may fail to infer a type that another infers, so only integers and booleans are left out.
    integral = any(value.dtype is not None and not value.dtype.is_floating_point() for value in node.outputs)
    return node.op_type not in _ARRANGING and not integral


def _describe(node: ir.Node) -> Iterator[object]:
    yield node.op_type
    yield [value.name for value in node.outputs]
    for name in ("strides", "dilations"):
        yield [step for step in node.attributes.get_ints(name, ()) if step != 1]
    for value in node.inputs:
        if (
            value is not None
            and value.const_value is not None
            and value.const_value.dtype.is_floating_point()
        ):
            weight = value.const_value.numpy().astype(np.float32, copy=False)
            yield hashlib.sha256(np.packbits(weight < 0).tobytes()).hexdigest()
            yield f"{np.abs(weight).sum(dtype=np.float64):.3g}"
